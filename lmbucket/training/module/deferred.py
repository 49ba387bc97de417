"""An NDArray whose values are not worked out until something reads them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.graph import ArraySpec, Entry

_BLOCK_GRAD = mx.nd.BlockGrad  # which is replaced while a block runs on arrays


class DeferredArray(mx.nd.NDArray):
    """The `entry` of a recording. It knows its shape, type and context without any values.

    All of MXNet's Python reaches an array's memory through `handle`. Asking for that makes the
    recording catch up, and from then on this is only another name for its `value`.
    """

    def __init__(
        self, recorder: Any, entry: Entry, spec: ArraySpec, value: NDArray | None = None
    ) -> None:
        self.recorder = recorder
        self.entry = entry
        self.spec = spec
        self.value = value
        self.writable = True
        self._context = recorder.ctx

    def __del__(self) -> None:
        """The memory belongs to `value`."""

    def resolve(self, value: NDArray) -> None:
        self.value, self.recorder = value, None

    def computed(self) -> NDArray:
        if self.recorder is not None:
            self.recorder.compute()
        return self.value

    @property
    def handle(self) -> Any:
        return self.computed().handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> Any:
        return self.spec.dtype

    @property
    def context(self) -> mx.Context:
        return self._context

    @property
    def stype(self) -> str:
        return "default"

    # MXNet does these without an operator. Each is recorded as the operator that does the same.

    def _as_operator(
        self, operator: Callable[[], NDArray], method: Callable[[NDArray], NDArray]
    ) -> NDArray:
        if self.recorder is None:
            return method(self.value)
        return self.recorder.defer_method(self, operator, method)

    def reshape(self, *shape: Any, **settings: Any) -> NDArray:
        given: Any = shape[0] if len(shape) == 1 else shape or settings.get("shape")
        sizes = tuple(map(int, np.atleast_1d(given)))
        return self._as_operator(
            lambda: mx.nd.reshape(self, sizes, reverse=settings.get("reverse", False)),
            lambda array: array.reshape(*shape, **settings),
        )

    def _slice(self, start: int | None, stop: int | None) -> NDArray:
        return self._as_operator(
            lambda: mx.nd.slice_axis(self, 0, start or 0, stop),
            lambda array: array._slice(start, stop),
        )

    def _at(self, index: int) -> NDArray:
        position = range(len(self))[index]
        row = self._slice(position, position + 1)
        return row.reshape(self.shape[1:] or (1,))

    def _basic_indexing_slice_is_contiguous(self, *arguments: Any) -> bool:
        """Whether an index gives a view, and not the result of the slice operator."""
        return self.recorder is None and NDArray._basic_indexing_slice_is_contiguous(*arguments)

    def detach(self) -> NDArray:
        return self._as_operator(lambda: _BLOCK_GRAD(self), lambda array: array.detach())

    def copy(self) -> NDArray:
        return mx.nd.identity(self)

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        return mx.nd.cast(self, dtype)


def is_deferred(array: NDArray) -> bool:
    """Returns whether reading the array would make a recording catch up."""
    return isinstance(array, DeferredArray) and array.recorder is not None
