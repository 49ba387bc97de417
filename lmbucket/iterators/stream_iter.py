"""Serves a stream's batches through MXNet's DataIter interface."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from lmbucket.attributes import FixedAttributes, constructor_remedies
from lmbucket.backend import Contexts, mx
from lmbucket.batching.cursor import EpochCursor
from lmbucket.batching.stream import Batch, Stream
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.iterators.arrays import held_type, one_context, require_rank, to_served
from lmbucket.iterators.named_batch import NamedBatch
from lmbucket.iterators.states import describe_states
from lmbucket.numpy_mode import as_classic, in_current_mode

DataDesc: TypeAlias = mx.io.DataDesc
LAYOUTS = ("TN", "NT")
Names = Mapping[str, str] | Sequence[str]


class BatchParts(mx.io.DataIter):
    """DataIter's older protocol, over `next`: advance, then ask for the parts."""

    _current: Any = None

    def iter_next(self) -> bool:
        self._current = next(self, None)
        return self._current is not None

    def getdata(self) -> list[mx.nd.NDArray]:
        return self._current.data

    def getlabel(self) -> list[mx.nd.NDArray]:
        return self._current.label

    def getindex(self) -> np.ndarray:
        return self._current.index

    def getpad(self) -> int:
        return self._current.pad


class EpochIter(FixedAttributes, EpochCursor[Any], BatchParts):
    """A loop gives the rest of the current epoch; another loop, or `reset()`, gives the next."""

    def __next__(self) -> mx.io.DataBatch:
        return self.next()

    def next(self) -> mx.io.DataBatch:
        return self._advance(self.stream.batch_at)


class StreamIter(EpochIter):
    """A `Stream[Batch]` as an `mx.io.DataIter`, an epoch at a time.

    `data` and `label` list the arrays to serve, or map each served name to its array. Under layout
    "TN" arrays of two or more axes are time-major. Zeros for `init_states` follow the data.
    `provide_data` describes the first batch, stretched to `default_bucket_key` if that is given.
    A rank gets its share of the rows of every batch; `prefetch` batches are collated ahead.
    """

    _fixed = constructor_remedies(
        "layout",
        "rank",
        "world_size",
        "batch_size",
        default_bucket_key="buckets",
        state_nesting="nested init_states",
    )

    def __init__(
        self,
        stream: Stream[Batch],
        data: Names,
        label: Names = (),
        *,
        layout: str = "NT",
        ctx: Contexts = None,
        default_bucket_key: int | None = None,
        init_states: Iterable[Any] | None = None,
        rank: int = 0,
        world_size: int = 1,
        prefetch: int = 0,
    ) -> None:
        require_choice("layout", layout, LAYOUTS)
        require_rank(rank, world_size)
        self.ctx = one_context(ctx)
        self.layout = layout
        self.rank = rank
        self.world_size = world_size
        super().__init__(stream, prefetch)
        self._data, self._label = _named(data), _named(label)
        self._widest_key = default_bucket_key
        self._state_arrays: list[mx.nd.NDArray] | None = None  # None until asked for, for zeros
        self.init_states = init_states or ()

    @property
    def init_states(self) -> list[DataDesc]:
        return self._states

    @init_states.setter
    def init_states(self, states: Iterable[Any]) -> None:
        self._states, self._state_nesting = describe_states(states, self.batch_size)
        self._state_arrays = None
        self.__dict__.pop("provide_data", None)

    @property
    def state_nesting(self) -> list[Any]:
        """`init_states` as they were nested, with each one's number in its place."""
        return self._state_nesting

    @property
    def init_state_arrays(self) -> list[mx.nd.NDArray]:
        """Each batch gets copies of these, after its data."""
        if self._state_arrays is None:
            self._state_arrays = self._first_states()
        return self._state_arrays

    @init_state_arrays.setter
    def init_state_arrays(self, arrays: Iterable[Any]) -> None:
        arrays = list(arrays)
        shapes = [getattr(array, "shape", None) for array in arrays]
        wanted = [state.shape for state in self.init_states]
        if shapes != wanted:
            raise LmbucketError(
                f"init_state_arrays must have the shapes of init_states, {wanted}, not {shapes}"
            )
        self._state_arrays = arrays

    def _widest_batch(self) -> Batch:
        """Returns a batch with the shapes of the default bucket."""
        first = self.stream.batch_at(0)
        key = self._widest_key or first.bucket_key
        arrays = dict(first.arrays)
        for name, array in first.arrays.items():
            if array.shape[1:2] == (first.bucket_key,):
                arrays[name] = np.zeros((len(array), key, *array.shape[2:]), array.dtype)
        return replace(first, arrays=arrays, bucket_key=key)

    @cached_property
    def _widest(self) -> Batch:
        return self._shard(self._widest_batch())

    @cached_property
    def batch_size(self) -> int:
        return len(self._widest.index)

    @cached_property
    def default_bucket_key(self) -> int:
        return self._widest.bucket_key

    @cached_property
    def provide_data(self) -> list[DataDesc]:
        return self._serve(self._widest, self._data)[1] + self.init_states

    @cached_property
    def provide_label(self) -> list[DataDesc]:
        return self._serve(self._widest, self._label)[1]

    def next(self) -> mx.io.DataBatch:
        return self._present(self._shard(super().next()))

    def peek(self) -> mx.io.DataBatch:
        """Returns the current epoch's first batch. The iterator stays where it is."""
        start = self.stream.epoch_start(self.stream.epoch_of(self.stream.position))
        return self._present(self._shard(self.stream.batch_at(start)))

    def _shard(self, batch: Batch) -> Batch:
        return batch.shard(self.rank, self.world_size)

    def _present(self, batch: Batch) -> mx.io.DataBatch:
        data, provide_data = self._serve(batch, self._data)
        label, provide_label = self._serve(batch, self._label)
        data += self._first_states()
        provide_data += self.init_states
        return NamedBatch(
            data, label, batch.pad, batch.index, batch.bucket_key, provide_data, provide_label
        )

    def _first_states(self) -> list[mx.nd.NDArray]:
        if self._state_arrays is None:
            return [
                to_served(np.zeros(state.shape, state.dtype), self.ctx)
                for state in self.init_states
            ]
        pairs = zip(self._state_arrays, self.init_states, strict=True)
        copies = [mx.nd.array(as_classic(array), self.ctx, state.dtype) for array, state in pairs]
        return in_current_mode(copies)

    def _serve(self, batch: Batch, names: dict[str, str]) -> tuple[list[Any], list[DataDesc]]:
        """Returns the named arrays of a batch as NDArrays, and their descriptions."""
        served = []
        descriptions = []
        for name, source in names.items():
            array = batch.arrays[source]
            if self._layout_of(name) == "TN" and array.ndim > 1:
                array = array.swapaxes(0, 1)
            served.append(to_served(array, self.ctx))
            descriptions.append(self._describe(name, array.shape, held_type(array.dtype)))
        return served, descriptions

    def _layout_of(self, name: str) -> str:
        """Returns the layout of the first two axes of a served array."""
        return self.layout

    def _describe(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> DataDesc:
        layout = "N" if len(shape) == 1 else self._layout_of(name) + "CHW"[: len(shape) - 2]
        return DataDesc(name, shape, dtype.type, layout)


def _named(names: Names) -> dict[str, str]:
    return dict(names) if isinstance(names, Mapping) else {name: name for name in names}
