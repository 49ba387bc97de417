"""The default collation: examples of any plain shape, padded into arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError

_INT32 = np.iinfo(np.int32)


class RowError(LmbucketError):
    """A fault in one example; the caller knows where that example came from."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(f"{fault}; mend the record, or pass a collate_fn")
        self.row = row


@dataclass(frozen=True)
class Padding:
    """Dicts and tuples are collated field by field, text stays a list, and numbers become arrays.

    `value` fills short rows: one number, or one for each field (others get 0), but "mlm_labels"
    always gets -1, since any id there is a target. `with_lengths` adds "FIELD_length" beside each
    padded field of a dict.
    """

    value: float | Mapping[str, float] = 0
    with_lengths: bool = False

    def collate(self, examples: Sequence[Any], real: int, rows: int, field: str = "") -> Any:
        """Returns a batch of `rows` rows: the first `real` examples, and then filler.

        Any further examples only lend their shape.
        """
        first = examples[0]
        if isinstance(first, Mapping):
            return self._collate_fields(examples, real, rows)
        if isinstance(first, tuple):
            _require_all(
                examples, lambda example: isinstance(example, tuple) and len(example) == len(first)
            )
            columns = zip(*examples, strict=True)
            return _tuple_like(
                first, [self.collate(column, real, rows, field) for column in columns]
            )
        kinds = set(map(_first_kind, examples))
        if str in kinds and list not in kinds:
            return list(examples[:real]) + [None] * (rows - real)
        values = self.value if isinstance(self.value, Mapping) else {field: self.value}
        fill = -1 if field == "mlm_labels" else values.get(field, 0)
        return _pad(examples, real, rows, fill, f"field {field!r}" if field else "the example")

    def _collate_fields(self, examples: Sequence[Any], real: int, rows: int) -> dict[str, Any]:
        _require_all(examples, lambda example: isinstance(example, Mapping))
        batch = {}
        for name in dict.fromkeys(name for example in examples for name in example):
            _require_all(
                examples, lambda example, name=name: name in example, f"it lacks field {name!r}"
            )
            column = [example[name] for example in examples]
            padded = batch[name] = self.collate(column, real, rows, name)
            if self.with_lengths and isinstance(padded, np.ndarray) and padded.ndim > 1:
                batch[f"{name}_length"] = true_lengths(column[:real], padded)
        return batch


def true_lengths(examples: Sequence[Any], batch: Any) -> Any:
    """Returns the length of each row of each padded field, nested as the collated `batch` is.

    A filler row's is 0. Numbers and text are not padded, and have None.
    """
    if isinstance(batch, dict):
        # The fields that `with_lengths` adds are in no example.
        return {
            name: true_lengths([example.get(name) for example in examples], field)
            for name, field in batch.items()
        }
    if isinstance(batch, tuple):
        fields = [
            true_lengths([example[number] for example in examples], field)
            for number, field in enumerate(batch)
        ]
        return _tuple_like(batch, fields)
    if not isinstance(batch, np.ndarray) or batch.ndim < 2:
        return None
    lengths = np.zeros(len(batch), np.int32)
    lengths[: len(examples)] = [len(example) for example in examples]
    return lengths


def _tuple_like(model: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    """Returns `fields` as a tuple, of the class of `model` if that is a named tuple."""
    return type(model)(*fields) if hasattr(model, "_fields") else tuple(fields)


def _require_all(
    examples: Sequence[Any],
    test: Callable[..., bool],
    fault: str = "it is not built like the first example of its batch",
) -> None:
    for row, example in enumerate(examples):
        if not test(example):
            raise RowError(row, fault)


def _first_kind(value: Any) -> type | None:
    """Returns str for text or lists of it, list for lists of anything else, and otherwise None.

    An empty list could be either, and gives None.
    """
    listed = isinstance(value, list)
    while isinstance(value, list):
        if not value:
            return None
        value = value[0]
    if isinstance(value, str | bytes):
        return str
    return list if listed else None


def _runs(value: Any, at: tuple[int, ...]) -> list[tuple[tuple[int, ...], np.ndarray]]:
    """Returns the rectangular parts of nested lists, each with its index, which begins with
    `at`."""
    if (
        isinstance(value, list | tuple)
        and value
        and isinstance(value[0], list | tuple | np.ndarray)
    ):
        return [run for n, member in enumerate(value) for run in _runs(member, (*at, n))]
    if isinstance(value, list) and not {list, tuple}.isdisjoint(map(type, value)):
        return [(at, np.array(None))]  # numbers and lists side by side
    return [(at, np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value))]


def _pad(examples: Sequence[Any], real: int, rows: int, fill: float, what: str) -> np.ndarray:
    runs = [run for row, example in enumerate(examples) for run in _runs(example, (row,))]
    for at, array in runs:
        if array.dtype.kind not in "biuf":
            raise RowError(at[0], f"{what} holds something other than numbers")
    depth = max(len(at) + array.ndim for at, array in runs)
    shape = np.ones(depth, np.int64)  # never 0, which MXNet takes for an unknown size
    for at, array in runs:
        extent = [*(n + 1 for n in at), *array.shape]
        if array.size and len(extent) != depth:
            raise RowError(at[0], f"{what} is nested less deeply than in other examples")
        shape[: len(extent)] = np.maximum(shape[: len(extent)], extent)
    runs = [(at, array) for at, array in runs if array.size]
    is_integral = all(array.dtype.kind != "f" for _, array in runs) and float(fill).is_integer()
    padded = np.full((rows, *shape[1:]), fill, np.int64 if is_integral else np.float32)
    for at, array in runs:
        if at[0] < real:
            place: tuple[Any, ...] = (*at, *map(slice, array.shape))
            padded[place] = array
    if is_integral and _INT32.min <= padded.min() and padded.max() <= _INT32.max:
        return padded.astype(np.int32)
    return padded


def map_arrays(function: Callable[[np.ndarray], Any], batch: Any) -> Any:
    """Returns a collated batch with `function` applied to each of its arrays."""
    if isinstance(batch, dict):
        return {name: map_arrays(function, field) for name, field in batch.items()}
    if isinstance(batch, tuple):
        return _tuple_like(batch, [map_arrays(function, field) for field in batch])
    return function(batch) if isinstance(batch, np.ndarray) else batch
