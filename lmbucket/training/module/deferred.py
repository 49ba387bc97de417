"""An NDArray whose values are not worked out until something reads them."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.graph import ArraySpec, Entry

_BLOCK_GRAD = mx.nd.BlockGrad  # which is replaced while a block runs on arrays


class Place(NamedTuple):
    recorder: Any
    entry: Entry
    spec: ArraySpec


class DeferredArray(mx.nd.NDArray):
    """An entry of a recording. It knows its shape, type and context without any values.

    All of MXNet's Python reaches an array's memory through `handle`, and asking for that makes the
    recording catch up. Once it has values it turns into a plain NDArray, since MXNet tests for
    that very class. That allows no attributes of its own, so `writable` holds its `Place`.
    """

    __slots__ = ()

    def __init__(self, place: Place) -> None:
        self.writable = place  # type: ignore[misc]  # the slot is NDArray's

    def __del__(self) -> None:
        """It owns no memory."""

    @property
    def place(self) -> Place:
        return self.writable

    def become(self, value: NDArray) -> None:
        """Turns into another name for the array, with its memory and its place in autograd."""
        handle = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.MXShallowCopyNDArray(value.handle, ctypes.byref(handle)))
        self.__class__ = NDArray
        NDArray.__init__(self, handle)

    def computed(self) -> NDArray:
        return self.place.recorder.value_of(self)

    @property
    def handle(self) -> Any:
        return self.computed().handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self.place.spec.shape

    @property
    def dtype(self) -> Any:
        return self.place.spec.dtype

    @property
    def context(self) -> mx.Context:
        return mx.Context(self.place.recorder.ctx)  # a new one, as `with` changes it

    @property
    def stype(self) -> str:
        return "default"

    # MXNet does these without an operator. Each is recorded as the operator that does the same.

    def _view(self, operator: Callable[[], NDArray], view: Callable[[NDArray], NDArray]) -> NDArray:
        return self.place.recorder.defer_view(self, operator, view)

    def reshape(self, *shape: Any, **settings: Any) -> NDArray:
        given: Any = shape[0] if len(shape) == 1 else shape or settings.get("shape")
        sizes = tuple(map(int, np.atleast_1d(given)))
        return self._view(
            lambda: mx.nd.reshape(self, sizes, reverse=settings.get("reverse", False)),
            lambda array: array.reshape(*shape, **settings),
        )

    def _slice(self, start: int | None, stop: int | None) -> NDArray:
        begin, end, _ = slice(start, stop).indices(len(self))
        return self._view(
            lambda: mx.nd.slice_axis(self, 0, begin, end),
            lambda array: array._slice(start, stop),
        )

    def _at(self, index: int) -> NDArray:
        position, shape = range(len(self))[index], self.shape
        return self._slice(position, position + 1).reshape(shape[1:] or (1,))

    def _get_nd_basic_indexing(self, key: tuple[Any, ...]) -> NDArray:
        part = super()._get_nd_basic_indexing(key)
        if isinstance(part, DeferredArray):  # which is a reshape of a slice
            tape = self.place.recorder.tape
            ((sliced, _),) = tape.calls[part.place.entry[0]].inputs
            tape.run_as_view(sliced, lambda array: array[key])
        return part

    def _basic_indexing_slice_is_contiguous(self, *_: Any) -> bool:
        """Has an index go through the slice operator."""
        return False

    def detach(self) -> NDArray:
        return self._view(lambda: _BLOCK_GRAD(self), lambda array: array.detach())

    def copy(self) -> NDArray:
        return mx.nd.identity(self)

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        return mx.nd.cast(self, dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.computed()[key] = value
