"""Batches from a random-access dataset, in a sampler's order."""

from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lmbucket.adapters.modelscope import index_samplers
from lmbucket.adapters.modelscope.index_samplers import RandomSampler, SequentialSampler
from lmbucket.adapters.modelscope.lazy_dataset import LazyDataset
from lmbucket.adapters.modelscope.padding import Padding, RowError, map_arrays, true_lengths
from lmbucket.adapters.modelscope.passes import Epochs, Passes
from lmbucket.attributes import FixedAttributes
from lmbucket.backend import Contexts
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.errors import LmbucketError, log, require_integer
from lmbucket.iterators.arrays import one_context, require_rank, to_served

_YES = ("true", "t", "yes", "y", "1")
_NO = ("false", "f", "no", "n", "0")
_ORDERING = ("dataset", "sampler", "is_test", "sort_pool_size")
_COUNTS = {"batch_size": 1, "gpu": 0, "sort_pool_size": 0, "num_batches": 0}  # with their minimum


def _parse_bool(value: object) -> bool:
    word = str(value).lower()
    if word not in _YES + _NO:
        raise LmbucketError(f"shuffle must be true or false, not {value!r}")
    return word in _YES


def setting(hparams: Any, name: str, default: Any = None) -> Any:
    """Returns a value from settings held as attributes or as a dict, or else `default`."""
    value = hparams.get(name) if isinstance(hparams, Mapping) else getattr(hparams, name, None)
    return default if value is None else value


class DataLoader(FixedAttributes, Passes[Any]):
    """Yields `collate_fn(examples)`, or by default the examples padded into NDArrays on `ctx`.

    `batch_size` is the global batch, of which a rank gets every `world_size`-th example. `index`
    holds the examples of the batch last served, with -1 for each filler row, and `pad` counts
    those. Only the default collation adds the filler rows: a `collate_fn` gets the real examples,
    of which there may be none. `prefetch` batches are read ahead in a background thread.
    An assignment that changes an epoch's batches holds from the next loop.

    `lengths` has the form of the batch last served: for each padded field a NumPy array of its
    rows' true lengths, 0 for filler, and None for numbers and text. A `collate_fn` leaves it None.
    """

    sampler: Any
    lengths: Any = None
    _fixed: ClassVar = {"pad": "it counts the filler in index, which follows from world_size"}
    _num_batches: int | None = None  # if assigned
    _warned = False

    @classmethod
    def add_cmdline_argument(cls, group: Any) -> Any:
        group.add_argument("--shuffle", type=_parse_bool, default=True, metavar="true|false")
        group.add_argument("--sort_pool_size", type=int, default=0)
        return group

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        hparams: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        sampler: Any = None,
        is_test: bool = False,
        *,
        seed: int = 0,
        ctx: Contexts = None,
        rank: int = 0,
        world_size: int = 1,
        prefetch: int = 0,
        sort_key: str | int = "src",
        pad_value: float | Mapping[str, float] = 0,
        with_lengths: bool = False,
    ) -> None:
        super().__init__(prefetch)
        if not len(dataset):
            raise LmbucketError("the dataset is empty; a loader needs at least one example")
        require_rank(rank, world_size)
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.is_test = is_test
        self.batch_size = require_integer("batch_size", batch_size)
        self.ctx = one_context(ctx)
        self.rank, self.world_size = rank, world_size
        self.gpu = require_integer("hparams.gpu, a count,", setting(hparams, "gpu", 0), 0)
        pool = require_integer("sort_pool_size", setting(hparams, "sort_pool_size", 0), 0)
        self.sort_pool_size = pool
        self.index = np.empty(0, np.int64)
        self._padding = Padding(pad_value, with_lengths)

        self._hparams = hparams
        self._seed = seed
        self._sort_key = sort_key
        self._given_sampler = sampler
        self._build_order()
        if sampler is None or isinstance(sampler, Sized):
            len(self)  # for the notice of a dropped batch

    def _build_order(self, pooled: bool = True) -> None:
        """Builds the order of the examples; if `pooled`, with any sorting by length."""
        sampler = self._given_sampler
        dataset = self.dataset
        if sampler is None:
            shuffle = (
                _parse_bool(setting(self._hparams, "shuffle", default=True)) and not self.is_test
            )
            sampler = (
                RandomSampler(dataset, seed=self._seed) if shuffle else SequentialSampler(dataset)
            )
        order = index_samplers.as_index_sampler(sampler, dataset)
        if len(order.dataset) > len(dataset):
            raise LmbucketError(
                f"the sampler draws from {len(order.dataset)} examples, and the dataset "
                f"has {len(dataset)}; build the sampler on this dataset"
            )
        if pooled and self.sort_pool_size and not self.is_test:
            sampler = order = index_samplers.SortedSampler(
                order, self.sort_pool_size, self._sort_key
            )
        vars(self)["sampler"] = sampler
        self._order = order

    def __setattr__(self, name: str, value: Any) -> None:
        if "_order" not in vars(self) or (name not in _ORDERING and name not in _COUNTS):
            super().__setattr__(name, value)
            return
        if name in _COUNTS:
            value = require_integer(name, value, _COUNTS[name])
        before = vars(self).get(name, vars(self).get(f"_{name}"))
        if value is before or (name in _COUNTS and value == before):
            return
        self._change_length()
        kept = dict(vars(self))
        try:
            super().__setattr__(name, value)
            if name == "sampler":
                self._given_sampler = value
            if name in _ORDERING:
                self._build_order(pooled=name != "sampler" or value is None)
        except LmbucketError:
            vars(self).update(kept)
            raise

    def _epochs(self) -> Epochs:
        return self._order._epochs()

    def _prepare(self) -> None:
        self._order._prepare()

    @property
    def num_batches(self) -> int:
        if self._num_batches is not None:
            return self._num_batches
        whole, left_over = divmod(len(self._order), self.batch_size)
        if not left_over:
            return whole
        if self.gpu <= 1 or self.is_test:
            return whole + 1
        if not self._warned:
            self._warned = True
            log.warning(
                "with gpu above 1, each epoch drops its last short batch: %d of %d examples",
                left_over,
                len(self._order),
            )
        return whole

    @num_batches.setter
    def num_batches(self, count: int) -> None:
        self._num_batches = count

    def __len__(self) -> int:
        return self.num_batches

    @property
    def pad(self) -> int:
        return int(np.count_nonzero(self.index == FILLER))

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The same on every rank, so a run can resume with another number of them."""
        return {
            **self._order.fingerprint,
            "dataset": index_samplers.describe_dataset(self.dataset),
            "batch_size": self.batch_size,
            "batches": len(self),
            "is_test": bool(self.is_test),
        }

    def _read(self, index: int, epoch: int) -> Any:
        if type(self.dataset).__getitem__ is LazyDataset.__getitem__:  # not a subclass's own
            return self.dataset.read(index, 0 if self.is_test else epoch)  # tests keep their masks
        return self.dataset[index]

    def _item_at(self, epoch: int, offset: int) -> tuple[np.ndarray, Any, Any]:
        """Returns a batch's index, its examples or their padded arrays, and their lengths."""
        start = offset * self.batch_size
        global_index = self._order.indices(epoch, start, start + self.batch_size)
        index = Batch({}, global_index, 0).shard(self.rank, self.world_size).index
        real = index[index != FILLER].tolist()
        if self.collate_fn is not None:
            return index, [self._read(number, epoch) for number in real], None
        # A rank with only filler borrows an example's shape.
        numbers = real if real else [int(global_index[0])]
        examples = [self._read(number, epoch) for number in numbers]
        try:
            padded = self._padding.collate(examples, len(real), len(index))
        except RowError as error:
            place = index_samplers.describe_example(self.dataset, numbers[error.row])
            raise LmbucketError(f"{place}: {error}") from None
        return index, padded, true_lengths(examples[: len(real)], padded)

    def _finish(self, item: tuple[np.ndarray, Any, Any]) -> Any:
        # NDArrays are made here, since MXNet's Python side is not safe across threads.
        self.index, content, self.lengths = item
        if self.collate_fn is None:
            return map_arrays(partial(to_served, ctx=self.ctx), content)
        return self.collate_fn(content)
