"""Any DataIter's batch as the bucketing module needs it: masked and split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.iterators.dummy import DummyIter
from lmbucket.iterators.multitask import MultiTaskIter
from lmbucket.models.graphs.graph import input_names
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_generator


class Bucket(NamedTuple):
    """All that a block's graph may depend on, beside the block."""

    task: str  # "" where there is only one
    key: Any
    states: int  # how many of the last data arrays are states
    nesting: tuple[Any, ...] = ()  # of the states, if the iterator nests them


@dataclass(frozen=True)
class Part:
    """One context's rows of a batch. `labels` and `real` are in the iterator's layout."""

    bucket: Bucket
    ctx: mx.Context
    data: list[NDArray]
    axes: list[int]  # of each data array's rows; -1 for one that has none
    served: list[NDArray]  # the data where the iterator put it, to be read
    labels: np.ndarray
    real: np.ndarray  # true where a label counts
    axis: int  # of the labels' rows
    rows: int  # 0 for a context with none of its own, which runs a weightless copy of the first
    padding: tuple[float, ...] = ()  # the ids that stand for none
    continues: bool | None = None  # whether it goes on from the last window; None for a sentence

    @property
    def width(self) -> int:
        """The size of its arrays along their batch axis."""
        return self.labels.shape[self.axis]

    @property
    def lengths(self) -> set[int]:
        """The number of steps in each input that has any."""
        inputs = zip(self.data[: self._input_count], self.axes, strict=False)
        return {
            array.shape[1 - axis] for array, axis in inputs if array.ndim > 1 and axis in (0, 1)
        }

    @property
    def carried_states(self) -> int:
        """How many of the block's further outputs the next window will need."""
        return 0 if self.continues is None else self.bucket.states

    @property
    def _input_count(self) -> int:
        return len(self.data) - self.carried_states

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """Its data on the host, without carried states, by the names of a graph's variables."""
        names = input_names(self._input_count)
        return {name: array.asnumpy() for name, array in zip(names, self.served, strict=False)}

    def take(self, rows: np.ndarray) -> "Part":
        """Returns a part with these rows alone."""

        def take_rows(array: NDArray, axis: int) -> NDArray:
            if axis < 0:
                return array
            slices = [array.slice_axis(axis, row, row + 1) for row in rows.tolist()]
            return mx.nd.concat(*slices, dim=axis)

        return replace(
            self,
            data=[take_rows(array, axis) for array, axis in zip(self.data, self.axes, strict=True)],
            served=[
                take_rows(array, axis) for array, axis in zip(self.served, self.axes, strict=True)
            ],
            labels=self.labels.take(rows, self.axis),
            real=self.real.take(rows, self.axis),
            rows=len(rows),
        )


def real_labels(parts: Sequence[Part]) -> int:
    """Returns how many labels count in a batch's parts."""
    return sum(int(part.real.sum()) for part in parts)


def tasks_of(data: Any) -> Mapping[str, Any]:
    """Returns the iterators by task. A lone iterator's task is ""."""
    if isinstance(data, MultiTaskIter):
        return data.iterators
    return data if isinstance(data, Mapping) else {"": data}


def _as_tuples(nest: Any) -> Any:
    return tuple(map(_as_tuples, nest)) if isinstance(nest, list | tuple) else nest


def _bucket(task: str, key: Any, iterator: Any, arrays: int) -> Bucket:
    states = getattr(iterator, "init_states", None)
    nesting = _as_tuples(getattr(iterator, "state_nesting", None) or ())
    if not any(isinstance(entry, tuple) for entry in nesting):
        nesting = ()
    return Bucket(task, key, arrays - 1 if states is None else len(states), nesting)


def batch_axes(descriptions: Any) -> list[int]:
    """Returns the batch axis of each described array."""
    return [
        mx.io.DataDesc.get_batch_axis(getattr(description, "layout", None))
        for description in descriptions
    ]


def row_axes(batch: Any, iterator: Any) -> list[int]:
    """Returns the batch axis of each data array. Undescribed ones have it first, as in MXNet."""
    described = batch.provide_data or getattr(iterator, "provide_data", None)
    return batch_axes(described or [None] * len(batch.data))


@dataclass(frozen=True)
class Splitter:
    """Marks a batch's real labels, and splits its rows over the contexts.

    `invalid_label` stands in for the iterator's own. A label that equals `ignore_label` never
    counts.
    """

    contexts: Sequence[mx.Context]
    invalid_label: int | None = None
    ignore_label: int | None = None

    def __call__(self, batch: Any, task: str, iterator: Any) -> list[Part]:
        """Returns a part for each context. Without labels, the first array takes their place."""
        data = [as_classic(array) for array in batch.data]
        axes = row_axes(batch, iterator)
        labels = (batch.label or data)[0].asnumpy()
        axis = _label_axis(batch, labels, data[0].ndim, axes[0])
        if labels.shape[axis] != data[0].shape[axes[0]]:
            raise LmbucketError(
                f"data has shape {data[0].shape} and labels {labels.shape}; give a label for "
                "each row or for each id, in the data's layout"
            )
        real = self.unpadded(batch, iterator, labels.swapaxes(0, axis)).swapaxes(0, axis)
        if self.ignore_label is not None:
            real = real & (labels != self.ignore_label)
        bucket = _bucket(task, getattr(batch, "bucket_key", None), iterator, len(data))
        padding = tuple(
            label for label in (self.padding_of(iterator), self.ignore_label) if label is not None
        )
        continues = bool(np.any(batch.continues)) if hasattr(batch, "continues") else None
        parts = []
        shares = np.array_split(np.arange(labels.shape[axis]), len(self.contexts))
        for ctx, share in zip(self.contexts, shares, strict=True):
            rows = share if len(share) else shares[0][:1]
            served = [
                array.slice_axis(row_axis, int(rows[0]), int(rows[-1]) + 1)
                if row_axis >= 0 and len(self.contexts) > 1
                else array
                for array, row_axis in zip(data, axes, strict=True)
            ]
            counted = real.take(rows, axis)
            if not len(share):
                counted = np.zeros_like(counted)
            parts.append(
                Part(
                    bucket=bucket,
                    ctx=ctx,
                    data=[array.as_in_context(ctx) for array in served],
                    axes=axes,
                    served=served,
                    labels=labels.take(rows, axis),
                    real=counted,
                    axis=axis,
                    rows=len(share),
                    padding=padding,
                    continues=continues,
                )
            )
        return parts

    def padding_of(self, iterator: Any) -> Any:
        if self.invalid_label is None:
            return getattr(iterator, "invalid_label", None)
        return self.invalid_label

    def unpadded(self, batch: Any, iterator: Any, labels: np.ndarray) -> np.ndarray:
        """Returns a mask that is true where a batch-major label is neither padding nor filler."""
        if hasattr(batch, "lengths"):
            places = np.arange(labels[0].size)
            return (places < batch.lengths[:, None]).reshape(labels.shape)
        padding = self.padding_of(iterator)
        real = np.ones(labels.shape, bool)
        if labels.ndim == 1:
            one_a_row = any(array.ndim > 1 for array in batch.data)
        else:
            one_a_row = labels.size == len(labels) != math.prod(batch.data[0].shape)
        # A sentence's class is never padded, so class 0 counts even if the ids are padded with 0.
        if padding is not None and not (one_a_row and padding >= 0):
            real = labels != padding
        real[len(real) - (batch.pad or 0) :] = False
        return real

    def example(self, task: str, iterator: Any) -> Part | None:
        """Returns a part to try the block on, or None if the iterator does not describe its data.

        That is the first batch of an iterable. For a DataIter it is made up, with the shapes of the
        default bucket: ids of 0 and 1, and lengths of 1.
        """
        if hasattr(iterator, "first_batch"):
            return self(iterator.first_batch(), task, iterator)[0]
        descriptions = getattr(iterator, "provide_data", None)
        if not descriptions:
            return None
        generator = keyed_generator(0, "example")
        data = []
        for description in descriptions:
            shape = description[1]
            holds_lengths = len(shape) == 1
            values = generator.integers(1 if holds_lengths else 0, 2, shape)
            data.append(mx.nd.array(values, dtype=_array_dtype(description)))
        key = getattr(iterator, "default_bucket_key", None)
        batch = mx.io.DataBatch(data, bucket_key=key, provide_data=descriptions)
        on_first_context = replace(self, contexts=self.contexts[:1])
        return on_first_context(batch, task, iterator)[0]


def _array_dtype(description: Any) -> Any:
    """Returns the type of the served array. Our iterators describe int32 ids as float32."""
    described = getattr(description, "dtype", "float32")  # a (name, shape) pair has none
    return getattr(description, "array_dtype", described)


def _label_axis(batch: Any, labels: np.ndarray, data_axes: int, data_axis: int) -> int:
    """Returns the labels' batch axis: the data's for labels of tokens, and otherwise 0."""
    description = batch.provide_label[0] if batch.provide_label else None
    if labels.ndim == 1 or getattr(description, "layout", None) == "NC":
        return 0
    return data_axis if labels.ndim == data_axes or hasattr(batch, "lengths") else 0


def require_one_label(batch: Any) -> None:
    if len(batch.label or ()) != 1:
        raise LmbucketError(
            f"a batch has {len(batch.label or ())} arrays of labels, and fit and score need one; "
            "for several labels a row, serve them as one array of (rows, labels)"
        )


def is_endless(data: Any) -> bool:
    return isinstance(data, DummyIter) and data.length is None


def epoch_batches(data: Any, limit: int | None, served: int = 0) -> Iterator[Any]:
    """Yields the rest of the epoch, or the next epoch if nothing is left and none was `served`.

    `limit` is the most batches in an epoch, with those already served.
    """
    if limit is not None:
        limit = require_integer("num_batch", limit) - served
    elif is_endless(data):
        raise LmbucketError("this DummyIter is endless; give it a length, or set num_batch")
    batch = None
    for batch in islice(data, limit):
        yield batch
    if batch is None and not served:
        data.reset()
        yield from islice(data, limit)
