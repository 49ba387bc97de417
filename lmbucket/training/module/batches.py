"""Any DataIter's batch as the bucketing module needs it: masked and split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.iterators.dummy import DummyIter
from lmbucket.iterators.multitask import MultiTaskIter
from lmbucket.randomness import keyed_generator


class Bucket(NamedTuple):
    """All that a block's graph may depend on, beside the block."""

    task: str  # "" where there is only one
    key: Any
    states: int  # how many of the last data arrays are states


@dataclass(frozen=True)
class Part:
    """One context's rows of a batch. `labels` and `real` are in the iterator's layout."""

    bucket: Bucket
    ctx: mx.Context
    data: list[NDArray]
    labels: np.ndarray
    real: np.ndarray
    axis: int  # of the labels' rows
    rows: int  # 0 for a context with none of its own, which runs a weightless copy of the first
    padding: int | None = None
    continues: bool | None = None  # whether it goes on from the last window; None for a sentence
    served: NDArray | None = None  # the first data array where the iterator put it, to be read


def tasks_of(data: Any) -> Mapping[str, Any]:
    if isinstance(data, MultiTaskIter):
        return data.iterators
    return data if isinstance(data, Mapping) else {"": data}


def _bucket(task: str, key: Any, iterator: Any, arrays: int) -> Bucket:
    states = getattr(iterator, "init_states", None)
    return Bucket(task, key, arrays - 1 if states is None else len(states))


def example(task: str, iterator: Any, ctx: mx.Context) -> tuple[Bucket, list[NDArray]]:
    """Data with the shapes of the default bucket: ids of 0 and 1, and lengths of 1."""
    data, generator = [], keyed_generator(0, "example")
    for each in getattr(iterator, "provide_data", None) or ():
        values = generator.integers(len(each[1]) == 1, 2, each[1])
        data.append(mx.nd.array(values, ctx, getattr(each, "dtype", "float32")))
    return _bucket(task, getattr(iterator, "default_bucket_key", None), iterator, len(data)), data


def batch_axes(descriptions: Any) -> list[int]:
    """Which axis of each array is the row."""
    return [mx.io.DataDesc.get_batch_axis(getattr(d, "layout", None)) for d in descriptions]


def split_batch(
    batch: Any, task: str, iterator: Any, contexts: list[mx.Context], invalid_label: int | None
) -> list[Part]:
    padding = getattr(iterator, "invalid_label", None) if invalid_label is None else invalid_label
    axes = batch_axes(batch.provide_data or iterator.provide_data)
    labels = (batch.label or batch.data)[0].asnumpy()
    by_token = labels.ndim == batch.data[0].ndim or hasattr(batch, "lengths")
    axis = axes[0] if by_token and labels.ndim > 1 else 0
    if labels.shape[axis] != batch.data[0].shape[axes[0]]:
        raise LmbucketError(
            f"data has shape {batch.data[0].shape} and labels {labels.shape}; give a label for "
            "each row or for each id, in the data's layout"
        )
    real = _real_labels(batch, labels.swapaxes(0, axis), padding).swapaxes(0, axis)
    bucket = _bucket(task, getattr(batch, "bucket_key", None), iterator, len(batch.data))
    continues = bool(np.any(batch.continues)) if hasattr(batch, "continues") else None
    parts = []
    shares = np.array_split(np.arange(labels.shape[axis]), len(contexts))
    for ctx, share in zip(contexts, shares, strict=True):
        rows = share if len(share) else shares[0][:1]
        served = [
            array.slice_axis(own, int(rows[0]), int(rows[-1]) + 1)
            if own >= 0 and len(contexts) > 1
            else array
            for array, own in zip(batch.data, axes, strict=True)
        ]
        data = [array.as_in_context(ctx) for array in served]
        own_labels = labels.take(rows, axis), real.take(rows, axis) & bool(len(share))
        parts.append(
            Part(bucket, ctx, data, *own_labels, axis, len(share), padding, continues, served[0])
        )
    return parts


def _real_labels(batch: Any, labels: np.ndarray, invalid_label: int | None) -> np.ndarray:
    """With the rows first: true where a label counts."""
    if hasattr(batch, "lengths"):
        places = np.arange(labels[0].size)
        return (places < batch.lengths[:, None]).reshape(labels.shape)
    real = np.ones(labels.shape, bool) if invalid_label is None else labels != invalid_label
    real[len(real) - (batch.pad or 0) :] = False
    return real


def is_endless(data: Any) -> bool:
    return isinstance(data, DummyIter) and data.length is None


def epoch_batches(data: Any, limit: int | None, served: int = 0) -> Iterator[Any]:
    """The rest of the iterator's epoch; if nothing is left and none was `served`, the next."""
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
