"""Copies NumPy arrays into NDArrays on a context, far faster than `mx.nd.array` does."""

import ctypes
from copy import copy
from functools import lru_cache
from typing import Any

import numpy as np

from lmbucket.backend import Contexts, mx, parse_contexts
from lmbucket.devices import is_host, upload
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.numpy_mode import in_current_mode

_CPU = mx.Context.devstr2type["cpu"]
_CREATE = mx.base._LIB.MXNDArrayCreateEx
_ADDRESS_OF = mx.base._LIB.MXNDArrayGetData
_SLICE = mx.base._LIB.MXNDArraySlice
_TYPE_CODES = {
    np.dtype(name): mx.nd.ndarray._DTYPE_NP_TO_MX[np.dtype(name).type]
    for name in ("float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")
}
_DIRECT_BYTES = 2**20  # above this the call's overhead is nothing, and a second copy is not


@lru_cache(maxsize=4096)
def _c_shape(shape: tuple[int, ...]) -> Any:
    return (ctypes.c_uint32 * len(shape))(*shape)


def held_type(dtype: np.dtype) -> np.dtype:
    """Returns the narrowest type of MXNet's that holds every value of `dtype`."""
    if dtype in _TYPE_CODES:
        return dtype
    for held in sorted(_TYPE_CODES, key=lambda candidate: candidate.itemsize):
        if np.can_cast(dtype, held) and (held.kind == "f") == (dtype.kind == "f"):
            return held
    raise LmbucketError(f"an NDArray cannot hold {dtype} values; convert them with astype")


def to_ndarray(array: np.ndarray, ctx: mx.Context | None = None) -> mx.nd.NDArray:
    """Returns a copy of `array` on `ctx`, as a classic NDArray in either of MXNet's modes.

    It keeps its type, or is widened where MXNet lacks that type.
    """
    if ctx is None:
        ctx = mx.cpu()
    code = _TYPE_CODES.get(array.dtype)
    if code is None:
        return to_ndarray(array.astype(held_type(array.dtype)), ctx)
    if not is_host(ctx):
        return upload(array, ctx, array.dtype)
    shape = array.shape
    size = array.nbytes
    if ctx.device_typeid != _CPU or not shape or not 0 < size <= _DIRECT_BYTES:
        return mx.nd.array(array, ctx, array.dtype)
    # No operator can be using a new CPU array, so it is filled without going through the engine.
    handle, address = ctypes.c_void_p(), ctypes.c_void_p()
    mx.base.check_call(
        _CREATE(_c_shape(shape), len(shape), _CPU, ctx.device_id, 0, code, ctypes.byref(handle))
    )
    mx.base.check_call(_ADDRESS_OF(handle, ctypes.byref(address)))
    ctypes.memmove(address, np.ascontiguousarray(array).tobytes(), size)
    return mx.nd.NDArray(handle)


def to_served(array: np.ndarray, ctx: mx.Context | None = None) -> mx.nd.NDArray:
    """Returns `to_ndarray(array, ctx)`, as an `mx.np` array if this thread is in NumPy mode."""
    return in_current_mode(to_ndarray(array, ctx))


def batch_in_current_mode(batch: mx.io.DataBatch) -> mx.io.DataBatch:
    """Returns the batch, or a copy of it if its arrays are of the other mode's class."""
    wants_np = mx.util.is_np_array()
    arrays = [*(batch.data or ()), *(batch.label or ())]
    if all(isinstance(array, mx.np.ndarray) == wants_np for array in arrays):
        return batch
    converted = copy(batch)
    converted.data, converted.label = in_current_mode(batch.data), in_current_mode(batch.label)
    return converted


def to_ndarrays(stack: np.ndarray, ctx: mx.Context | None = None) -> list[mx.nd.NDArray]:
    """Returns `to_served(stack[n])` for each n, as disjoint views of one copy of `stack`."""
    count, step, *rest = stack.shape
    whole = to_ndarray(stack.reshape(count * step, *rest), ctx)
    source = whole.handle
    views = []
    wrap = mx.np.ndarray if mx.util.is_np_array() else mx.nd.NDArray
    for start in range(0, count * step, step):
        handle = ctypes.c_void_p()
        if status := _SLICE(source, start, start + step, ctypes.byref(handle)):
            mx.base.check_call(status)
        views.append(wrap(handle))
    return views


def one_context(ctx: Contexts) -> mx.Context:
    first, *others = parse_contexts(ctx)
    if others:
        raise LmbucketError(
            f"an iterator serves one context, not {ctx!r}; give the list to the module"
        )
    return first


def require_rank(rank: int, world_size: int) -> None:
    if require_integer("rank", rank, 0) >= require_integer("world_size", world_size):
        raise LmbucketError(f"rank {rank} must be below world_size {world_size}")
