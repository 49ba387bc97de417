"""A DataLoader, or any iterable of `(*inputs, label)`, as a DataIter."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from numbers import Real
from operator import length_hint
from typing import Any

import numpy as np

from lmbucket.adapters.modelscope.data_loader import DataLoader
from lmbucket.backend import NDArray, mx
from lmbucket.batching.replay import has_state, runs_only_once
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.python_state import RngState


def is_data_iter(data: Any) -> bool:
    return isinstance(data, mx.io.DataIter) or hasattr(data, "provide_data")


def as_data_iter(data: Any, seed: int) -> Any:
    """Returns the data as a DataIter, or a dict of data as a dict of DataIters."""
    if isinstance(data, Mapping):
        return {task: as_data_iter(batches, seed) for task, batches in data.items()}
    if is_data_iter(data):
        return data
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | mx.nd.NDArray | np.ndarray):
        raise LmbucketError(
            "the data must be a DataIter, a DataLoader or an iterable of (*inputs, label) "
            f"batches, not a {type(data).__name__}"
        )
    return _ResumableIter(data, seed) if has_state(data) else IterableIter(data, seed)


def require_epochs(name: str, data: Any, epochs: int) -> None:
    """Raises if the argument `name` holds data that cannot be read `epochs` times."""
    for batches in data.values() if isinstance(data, Mapping) else [data]:
        if epochs > 1 and isinstance(batches, IterableIter) and batches.serves_once:
            raise LmbucketError(
                f"{name} serves its batches only once, and is needed {epochs} times; give a list, "
                "or an object whose __iter__ begins again"
            )


class IterableIter:
    """Serves an iterable's batch-major batches as DataBatches.

    While it reads, the global generators of Python and NumPy are its own, seeded for each epoch, so
    that a loader shuffles alike in a resumed run.
    """

    def __init__(self, source: Any, seed: int) -> None:
        self.source = source
        self._seed = seed
        self._has_labels = True
        self.serves_once = runs_only_once(source)
        self.init_states = getattr(source, "init_states", ())
        self.invalid_label = getattr(source, "invalid_label", None)
        self.fingerprint = getattr(source, "fingerprint", None)
        if isinstance(source, DataLoader) and source.collate_fn is None:
            padding = source._padding.value
            self.invalid_label = padding if isinstance(padding, Real) else 0
        self._epoch = 0
        self._served = 0
        self._batches: Iterator[Any] | None = None
        self._peeked: Any = None  # read ahead, and not yet served
        self._generators: RngState | None = None

    def __iter__(self) -> "IterableIter":
        return self

    def __length_hint__(self) -> int:
        return 0 if self.serves_once else length_hint(self.source)

    def __next__(self) -> mx.io.DataBatch:
        batch = self._read() if self._peeked is None else self._peeked
        self._peeked = None
        self._served += 1
        return batch

    def first_batch(self) -> mx.io.DataBatch:
        """Returns the next batch, and keeps it to be served."""
        if self._peeked is None:
            try:
                self._peeked = self._read()
            except StopIteration:
                raise LmbucketError("the data has no batch; a generator serves only once") from None
        return self._peeked

    def resolve_labels(self, has_labels: bool | None, block_takes: Callable[[int], bool]) -> None:
        """Decides, for prediction, whether a batch's last array is a label or one more input."""
        batch = self.first_batch()
        if has_labels is None and batch.label:
            arrays = len(batch.data) + len(batch.label)
            if block_takes(arrays) and block_takes(len(batch.data)):
                raise LmbucketError(
                    f"the last of a batch's {arrays} arrays may be a label or one more input, "
                    "since the block takes either number; pass has_labels=True or has_labels=False"
                )
            has_labels = not block_takes(arrays)
        if has_labels is False and hasattr(batch, "item"):
            self._has_labels = False
            self._peeked = self._batch(batch.item, batch.index)

    def reset(self) -> None:
        """Goes to the next epoch, unless the current one has not begun."""
        if self._served:
            if hasattr(self.source, "reset"):
                self.source.reset()
            self._epoch += 1
            self._served = 0
            self._batches = self._peeked = self._generators = None

    @contextmanager
    def _seeded_generators(self) -> Iterator[None]:
        outer = RngState()
        if self._generators is None:
            seed = keyed_seed(self._seed, "loader", index=self._epoch)
            random.seed(seed)
            np.random.seed(seed)
        else:
            self._generators.restore()
        try:
            yield
        finally:
            self._generators = RngState()
            outer.restore()

    def _read(self) -> mx.io.DataBatch:
        with self._seeded_generators():
            if self._batches is None:
                self._batches = self._open()
            index, item = next(self._batches)
        return item if isinstance(item, mx.io.DataBatch) else self._batch(item, index)

    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Returns an iterator of (index, batch). The index numbers the examples, or is None."""
        source = self.source
        if isinstance(source, DataLoader):
            return ((source.index, item) for item in source)
        if hasattr(source, "_batch_sampler"):  # Gluon's loader, or GluonNLP's sharded one
            return _numbered(source)
        return ((None, item) for item in source)

    def _batch(self, item: Any, index: Any) -> mx.io.DataBatch:
        fields = list(item) if isinstance(item, list | tuple) else [item]
        label = _arrays(fields.pop()) if self._has_labels and len(fields) > 1 else []
        data = [_as_input(array) for array in _arrays(fields)]
        if len({len(array) for array in data + label}) != 1:
            raise LmbucketError(
                f"a batch has arrays of shapes {[array.shape for array in data + label]}; each "
                "must have the rows first. Serve time-major batches from a DataIter"
            )
        descriptions = [mx.io.DataDesc("data", array.shape, array.dtype, "NT") for array in data]
        key = data[0].shape[1] if data[0].ndim > 1 else None
        batch = mx.io.DataBatch(data, label, 0, index, key, descriptions)
        batch.item = item
        lengths = self.source.lengths if isinstance(self.source, DataLoader) else None
        if lengths is not None:  # its own collation knows what is padding and what is filler
            batch.pad = self.source.pad
            if isinstance(lengths, tuple):
                lengths = lengths[-1] if label else lengths[0]
            batch.lengths = (index >= 0).astype(int) if lengths is None else lengths
        return batch

    def examples(self) -> int | None:
        """Returns the size of a loader's dataset, or None if the source has none."""
        dataset = getattr(self.source, "dataset", getattr(self.source, "_dataset", None))
        return len(dataset) if isinstance(dataset, Sized) else None


class _ResumableIter(IterableIter):
    """Serves a loader that saves its own place."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "served": self._served, "loader": self.source.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = self._peeked = self._generators = None
        self.source.load_state_dict(state["loader"])
        self._epoch = state["epoch"]
        self._served = state["served"]


def _numbered(loader: Any) -> Iterator[tuple[np.ndarray, Any]]:
    """Yields (index, batch) from a Gluon loader, by noting what its sampler hands it."""
    sampler = loader._batch_sampler
    numbers = []

    def recording_sampler() -> Iterator[Any]:
        for batch in sampler:
            numbers.append(np.array(batch))
            yield batch

    loader._batch_sampler = recording_sampler()
    try:
        if hasattr(loader, "refresh"):  # which drops what it read ahead, in an unseeded order
            loader.refresh()
        items = iter(loader)
        first = next(items, None)
    finally:
        loader._batch_sampler = sampler
    if first is not None:
        yield numbers[0], first
        for place, item in enumerate(items, 1):
            yield numbers[place], item


def _arrays(field: Any) -> list[NDArray]:
    """Returns a field's arrays. A tuple is opened, such as GluonNLP's padded (ids, lengths)."""
    if isinstance(field, mx.nd.NDArray):
        return [as_classic(field)]
    if isinstance(field, np.ndarray) and field.ndim and field.dtype.kind in "biuf":
        return [to_ndarray(field.astype(np.float32) if field.dtype == np.float64 else field)]
    if isinstance(field, list | tuple):
        return [array for part in field for array in _arrays(part)]
    if field is None:
        return []
    raise LmbucketError(
        f"a batch holds a {type(field).__name__}; each must be a tuple of arrays, "
        "(*inputs, label), with the rows first"
    )


def _as_input(array: NDArray) -> NDArray:
    """Returns lengths as float32, as MXNet's masks want them and our own iterators serve them."""
    if array.ndim == 1 and np.dtype(array.dtype).kind in "iu" and array.asnumpy().max() <= 2**24:
        return array.astype("float32")
    return array
