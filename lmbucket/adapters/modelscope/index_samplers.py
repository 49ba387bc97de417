"""The order in which a loader takes a dataset's examples."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.adapters.modelscope.passes import Epochs, Passes
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.randomness import keyed_generator


def describe_dataset(dataset: Any) -> dict[str, Any]:
    return {"examples": len(dataset), **getattr(dataset, "fingerprint", {})}


def describe_example(dataset: Any, index: int) -> str:
    return dataset.place(index) if hasattr(dataset, "place") else f"example {index}"


class IndexSampler(Passes[int]):
    """Indices into `dataset`, any stretch of which can be had without the ones before it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the next loop, over this sampler or over a loader that is built on it."""
        return self._epochs().upcoming

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epochs = self._epochs()
        if not epochs.settable:
            raise LmbucketError("the order comes from your own sampler; set the epoch on that one")
        epochs.upcoming = require_integer("epoch", epoch, 0)
        epochs.choice = [epochs.upcoming]

    @abstractmethod
    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Returns a slice of an epoch's order; `stop` may lie past its end."""

    def _item_at(self, epoch: int, offset: int) -> int:
        return int(self.indices(epoch, offset, offset + 1)[0])


class SequentialSampler(IndexSampler):
    """Yields 0, 1, 2, and so on."""

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        return np.arange(start, min(stop, len(self)))

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"order": "sequential", "dataset": describe_dataset(self.dataset)}


class RandomSampler(IndexSampler):
    """Yields every index once, in a new order each pass."""

    def __init__(self, dataset: Any, *, seed: int = 0) -> None:
        super().__init__(dataset)
        self.seed = require_integer("seed", seed, 0)
        self._latest: tuple[Any, np.ndarray] = (None, np.empty(0, np.uint8))

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        shuffled_for, order = self._latest
        if shuffled_for != (self.seed, epoch) or len(order) != len(self):
            order = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
            keyed_generator(self.seed, "examples", epoch).shuffle(order)
            self._latest = ((self.seed, epoch), order)
        return order[start:stop].astype(np.int64)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"order": "random", "seed": self.seed, "dataset": describe_dataset(self.dataset)}


class SortedSampler(IndexSampler):
    """Yields another sampler's indices, with each pool sorted by the length of field `key`."""

    def __init__(self, sampler: Any, sort_pool_size: int, key: str | int = "src") -> None:
        if not hasattr(sampler, "dataset"):
            raise LmbucketError(
                "SortedSampler looks lengths up in sampler.dataset, which this sampler lacks; "
                "pass a RandomSampler or a SequentialSampler"
            )
        super().__init__(sampler.dataset)
        self.sampler = sampler
        self.sort_pool_size = require_integer("sort_pool_size", sort_pool_size)
        self.key = key

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sampler":
            self._inner = as_index_sampler(value, getattr(self, "dataset", ()))
        if not name.startswith("_"):
            self._latest: tuple[Any, Any] = (None, None)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._inner)

    def _epochs(self) -> Epochs:
        return self._inner._epochs() if "_inner" in vars(self) else self._epoch_counter

    def _prepare(self) -> None:
        self._latest = (None, None)
        self._inner._prepare()

    def _length(self, index: int) -> int:
        example = self.dataset[index]
        try:
            return len(example[self.key])
        except (KeyError, IndexError, TypeError) as error:
            raise LmbucketError(
                f"{describe_example(self.dataset, index)} has no field {self.key!r} with a length "
                "to sort by; name another key, or set sort_pool_size to 0"
            ) from error

    def _pool(self, epoch: int, pool: int) -> np.ndarray:
        """Returns the indices of an epoch's pool number `pool`, sorted by length."""
        size = self.sort_pool_size
        sorted_for, order = self._latest
        if sorted_for != (epoch, pool):
            indices = self._inner.indices(epoch, pool * size, (pool + 1) * size)
            order = np.array(sorted(indices.tolist(), key=self._length), np.int64)
            self._latest = ((epoch, pool), order)
        return order

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        size = self.sort_pool_size
        stop = min(stop, len(self))
        pieces = [
            self._pool(epoch, pool)[max(start - pool * size, 0) : stop - pool * size]
            for pool in range(start // size, math.ceil(stop / size))
        ]
        return np.concatenate([np.empty(0, np.int64), *pieces])

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {**self._inner.fingerprint, "sort_pool_size": self.sort_pool_size, "key": self.key}


class _ForeignSampler(IndexSampler):
    """Wraps any iterable of indices, and goes through it once an epoch.

    Its order cannot be worked out again, so a resume is refused unless the order is the same.
    """

    def __init__(self, sampler: Iterable[int], dataset: Any) -> None:
        super().__init__(dataset)
        self._sampler = sampler
        self._epoch_counter = Epochs(settable=False)
        self._epoch: int | None = None  # of `_order`; None until a pass claims it
        if isinstance(sampler, Sequence | np.ndarray):
            self._draw()  # only to check it now, since reading a list changes nothing

    @cached_property
    def _order(self) -> np.ndarray:
        return self._draw()

    def _prepare(self) -> None:
        self._order  # noqa: B018  (from here on, the length is that of a real pass)

    def _draw(self) -> np.ndarray:
        order = np.array(list(self._sampler))
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise LmbucketError(
                "the sampler must yield one or more whole numbers on every pass; pass a list of "
                "indices or a sampler, not batches of them or a generator that runs only once"
            )
        outside = order[(order < 0) | (order >= len(self.dataset))]
        if len(outside):
            raise LmbucketError(
                f"the sampler yields {outside[0]}, and the dataset has {len(self.dataset)} examples"
            )
        return order.astype(np.int64)

    def __len__(self) -> int:
        if isinstance(self._sampler, Sized) and "_order" not in vars(self):
            return len(self._sampler)
        return len(self._order)

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if self._epoch not in (None, epoch):
            order = self._draw()
            if len(order) != len(self):
                raise LmbucketError(
                    f"the sampler yielded {len(self)} indices and then {len(order)}; "
                    "every pass must be as long as the first"
                )
            self._order = order
        self._epoch = epoch
        return self._order[start:stop]

    @property
    def fingerprint(self) -> dict[str, Any]:
        order = f"own, with checksum {zlib.crc32(self._order.tobytes()):08x}"
        return {"order": order, "dataset": describe_dataset(self.dataset)}


def as_index_sampler(sampler: Any, dataset: Sized) -> IndexSampler:
    # A subclass with a loop of its own is followed by that loop.
    if isinstance(sampler, IndexSampler) and type(sampler).__iter__ is IndexSampler.__iter__:
        return sampler
    if not isinstance(sampler, Iterable):
        raise LmbucketError(f"sampler must be an iterable of indices, not {sampler!r:.80}")
    return _ForeignSampler(sampler, dataset)
