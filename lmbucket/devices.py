"""Moving numbers to a device and back, with as little waiting as can be."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, mxnet_failure

_BUFFERS_A_SIZE = 4
_SMALLEST = 1 << 10  # values in a buffer
_LARGEST = 1 << 22


class _Staging(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[Any, deque[NDArray]] = defaultdict(deque)


_staging = _Staging()


def is_host(ctx: mx.Context) -> bool:
    """Returns whether NumPy and the C kernels can reach this context's memory."""
    return ctx.device_type != "gpu"


def upload(array: Any, ctx: mx.Context, dtype: Any = "float32") -> NDArray:
    """Works as `mx.nd.array`, but a device gets the array from pinned memory, without a wait."""
    if isinstance(array, mx.nd.NDArray):
        return array.as_in_context(ctx).astype(dtype, copy=False)
    if is_host(ctx) or not array.ndim or not 0 < array.size <= _LARGEST:
        return mx.nd.array(array, ctx, dtype)
    # Pinning memory stalls the device, so buffers take turns.
    size = max(_SMALLEST, 1 << (array.size - 1).bit_length())
    buffers = _staging.buffers[ctx, np.dtype(dtype), size]
    if len(buffers) < _BUFFERS_A_SIZE:
        buffers.appendleft(mx.nd.empty(size, mx.cpu_pinned(ctx.device_id), dtype))
    buffers.rotate(-1)
    staged = buffers[-1][: array.size].reshape(array.shape)
    staged[:] = array
    return staged.copyto(ctx)


def on_host(array: "NDArray | np.ndarray") -> np.ndarray:
    return array.asnumpy() if isinstance(array, mx.nd.NDArray) else array


def total(values: "NDArray | np.ndarray") -> "NDArray | float":
    """Returns the sum of the values. On a device it stays there."""
    if isinstance(values, mx.nd.NDArray) and not is_host(values.context):
        return values.astype("float32", copy=False).sum()
    return float(on_host(values).sum(dtype=np.float64))


def concat_scalars(numbers: Sequence[NDArray]) -> NDArray:
    """Joins arrays of one value each, on any devices, into one that a single read can fetch."""
    return mx.nd.concat(*(number.as_in_context(numbers[0].context) for number in numbers), dim=0)


@contextmanager
def clear_failures(consolation: str) -> Iterator[None]:
    """Raises MXNet's errors as ours, with `consolation` in place of their stack traces."""
    try:
        yield
    except mx.MXNetError as error:
        with suppress(mx.MXNetError):
            mx.nd.waitall()  # or what depended on it would fail again as the process ends
        raise LmbucketError(f"{mxnet_failure(error)}. {consolation}") from error
