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
from lmbucket.training.module.python_state import Generators


def is_data_iter(data: Any) -> bool:
    return isinstance(data, mx.io.DataIter) or hasattr(data, "provide_data")


def as_data_iter(data: Any, seed: int) -> Any:
    """A DataIter as it is, and a dict of data by task with each one converted."""
    if isinstance(data, Mapping):
        return {task: as_data_iter(batches, seed) for task, batches in data.items()}
    if is_data_iter(data):
        return data
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | mx.nd.NDArray | np.ndarray):
        raise LmbucketError(
            "the data must be a DataIter, a DataLoader or an iterable of (*inputs, label) "
            f"batches, not a {type(data).__name__}"
        )
    return (_ResumableIter if has_state(data) else IterableIter)(data, seed)


def require_epochs(name: str, data: Any, epochs: int) -> None:
    for batches in data.values() if isinstance(data, Mapping) else [data]:
        if epochs > 1 and isinstance(batches, IterableIter) and batches.serves_once:
            raise LmbucketError(
                f"{name} serves its batches only once, and is needed {epochs} times; give a list, "
                "or an object whose __iter__ begins again"
            )


class IterableIter:
    """Batch-major. While it reads, the global generators of Python and NumPy are ones of its own,
    seeded for each epoch, so that a loader shuffles alike in a resumed run."""

    def __init__(self, source: Any, seed: int) -> None:
        self.source, self._seed = source, seed
        self._has_labels = True
        self.serves_once = runs_only_once(source)
        self.init_states = getattr(source, "init_states", ())
        self.invalid_label = getattr(source, "invalid_label", None)
        self.fingerprint = getattr(source, "fingerprint", None)
        if isinstance(source, DataLoader) and source.collate_fn is None:
            padding = source._padding.value
            self.invalid_label = padding if isinstance(padding, Real) else 0
        self._epoch, self._served = 0, 0
        self._batches: Iterator[Any] | None = None
        self._held: Any = None  # read ahead, and not yet served
        self._generators: Generators | None = None

    def __iter__(self) -> "IterableIter":
        return self

    def __length_hint__(self) -> int:
        return 0 if self.serves_once else length_hint(self.source)

    def __next__(self) -> mx.io.DataBatch:
        batch, self._held = self._held or self._read(), None
        self._served += 1
        return batch

    def first_batch(self) -> mx.io.DataBatch:
        """The next one, which is still to be served."""
        try:
            self._held = self._held or self._read()
        except StopIteration:
            raise LmbucketError("the data has no batch; a generator serves only once") from None
        return self._held

    def settle_labels(self, has_labels: bool | None, block_takes: Callable[[int], bool]) -> None:
        """For prediction, where the last array of a batch may be a label or one more input."""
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
            self._held = self._batch(batch.item, batch.index)

    def reset(self) -> None:
        """Go to the next epoch, unless the current one has not begun."""
        if self._served:
            if hasattr(self.source, "reset"):
                self.source.reset()
            self._epoch, self._served = self._epoch + 1, 0
            self._batches = self._held = self._generators = None

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        outer = Generators()
        if self._generators is None:
            seed = keyed_seed(self._seed, "loader", index=self._epoch)
            random.seed(seed)
            np.random.seed(seed)
        else:
            self._generators.restore()
        try:
            yield
        finally:
            self._generators = Generators()
            outer.restore()

    def _read(self) -> mx.io.DataBatch:
        with self._own_generators():
            if self._batches is None:
                self._batches = self._open()
            index, item = next(self._batches)
        return item if isinstance(item, mx.io.DataBatch) else self._batch(item, index)

    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Each batch with the numbers of its examples, where those are known."""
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
            lengths = lengths[-1 if label else 0] if isinstance(lengths, tuple) else lengths
            batch.lengths = (index >= 0).astype(int) if lengths is None else lengths
        return batch

    def examples(self) -> int | None:
        dataset = getattr(self.source, "dataset", getattr(self.source, "_dataset", None))
        return len(dataset) if isinstance(dataset, Sized) else None


class _ResumableIter(IterableIter):
    """Over a loader that keeps its own place."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "served": self._served, "loader": self.source.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = self._held = self._generators = None
        self.source.load_state_dict(state["loader"])
        self._epoch, self._served = state["epoch"], state["served"]


def _numbered(loader: Any) -> Iterator[tuple[np.ndarray, Any]]:
    """Gluon's loader keeps its sampler's numbers to itself, so it is handed a copy of them."""
    sampler, numbers = loader._batch_sampler, []

    def noted() -> Iterator[Any]:
        for batch in sampler:
            numbers.append(np.array(batch))
            yield batch

    loader._batch_sampler = noted()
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
    """A tuple is opened, as the (ids, lengths) that GluonNLP's padding gives."""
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
    """Lengths are float32, as MXNet's masks want them and as our own iterators serve them."""
    if array.ndim == 1 and np.dtype(array.dtype).kind in "iu" and array.asnumpy().max() <= 2**24:
        return array.astype("float32")
    return array
