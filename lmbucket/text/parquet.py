"""The rows of a Parquet file, a few at a time."""

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.extras import require_extra
from lmbucket.text import limits
from lmbucket.text.headers import distinct_names
from lmbucket.text.json_arrays import RecordLine
from lmbucket.text.json_lines import missing_field
from lmbucket.text.lines import Record

_ROWS_AT_A_TIME = 32  # few, since one may hold a book


def _encodable(value: Any) -> Any:
    """Returns a value that JSON can hold.

    Where pandas is installed, pyarrow gives its Timestamps. They are written as Python's times are.
    """
    if hasattr(value, "to_pydatetime") and not value.nanosecond:
        return value.to_pydatetime()
    return str(value)


_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=_encodable)


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe would lose what is read here
        return False
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False  # reading it as text says why


def _with_times_as_text(arrow: Any, kind: Any) -> Any:
    """Returns the Arrow type `kind`, with strings in place of its dates, times and durations."""
    if arrow.types.is_temporal(kind):
        return arrow.string()
    if arrow.types.is_struct(kind):
        return arrow.struct([(part.name, _with_times_as_text(arrow, part.type)) for part in kind])
    if arrow.types.is_map(kind):
        return arrow.map_(kind.key_type, _with_times_as_text(arrow, kind.item_type))
    if hasattr(kind, "value_type"):
        return arrow.large_list(_with_times_as_text(arrow, kind.value_type))
    return kind


def _values(arrow: Any, column: Any) -> list[Any]:
    """Returns a column's values. Times that Python cannot hold, as with nanoseconds, are text."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        if len(column) == 1:
            return column.cast(_with_times_as_text(arrow, column.type)).to_pylist()
        return [_values(arrow, column.slice(row, 1))[0] for row in range(len(column))]


def _require_columns(path: Path, names: Sequence[str], present: list[str]) -> None:
    for name in names:
        if name not in present:
            raise missing_field(str(path), name, present, len(names) == 1)
        if present.count(name) > 1:
            raise LmbucketError(f"{path}: two columns are named {name!r}; rename one")


def parquet_records(
    path: Path, names: Sequence[str], whole_records: bool = False, optional: Collection[str] = ()
) -> Iterator[Record]:
    """Yields the rows, numbered from 1. Without `whole_records`, only named columns are read."""
    parquet = require_extra("pyarrow.parquet", f"reading {path}")
    number = 0
    arrow = import_module("pyarrow")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            present = file.schema_arrow.names
            needed = [name for name in names if name in present or name not in optional]
            _require_columns(path, needed or names[:1], present)
            wanted = None if whole_records else list(dict.fromkeys(needed))
            for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=wanted, use_threads=False):
                keys = distinct_names(batch.schema.names)
                columns = [_values(arrow, column) for column in batch.columns]
                for cells in zip(*columns, strict=True):
                    number += 1
                    row = dict(zip(keys, cells, strict=True))
                    source = RecordLine(_ENCODER.encode(row).decode(), path, number)
                    if len(source.text) > limits.MAX_LINE_CHARACTERS:
                        raise LmbucketError(
                            f"{source.place}: longer than the limit of "
                            f"{limits.MAX_LINE_CHARACTERS:,} characters; split it"
                        )
                    yield Record([row.get(name) for name in names], source)
    except LmbucketError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise LmbucketError(
            f"{path}, record {number + 1}: not whole Parquet ({error}); copy or download it again"
        ) from error
