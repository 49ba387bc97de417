"""The rows of a Parquet file, a few at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lmbucket.errors import LmbucketError
from lmbucket.extras import require_extra
from lmbucket.text import limits
from lmbucket.text.json_arrays import RecordLine, as_json_line
from lmbucket.text.json_lines import missing_field
from lmbucket.text.lines import Record

_ROWS_AT_A_TIME = 256


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe would lose what is read here
        return False
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False  # reading it as text says why


def parquet_records(path: Path, names: Sequence[str]) -> Iterator[Record]:
    """Numbered from 1."""
    parquet, number = require_extra("pyarrow.parquet", f"reading {path}"), 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for name in names:
                if name not in file.schema_arrow.names:
                    raise missing_field(str(path), name, file.schema_arrow.names, len(names) == 1)
            for batch in file.iter_batches(_ROWS_AT_A_TIME, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    source = RecordLine(as_json_line(row), path, number)
                    if len(source.text) > limits.MAX_LINE_CHARACTERS:
                        raise LmbucketError(
                            f"{source.place}: longer than the limit of "
                            f"{limits.MAX_LINE_CHARACTERS:,} characters; split it"
                        )
                    yield Record([row[name] for name in names], source)
    except LmbucketError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise LmbucketError(
            f"{path}, record {number + 1}: not whole Parquet ({error}); copy or download it again"
        ) from error
