"""Moving numbers to a device and back, with as little waiting as can be."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, mxnet_failure

_BUFFERS_A_SIZE, _SMALLEST, _LARGEST = 4, 1 << 10, 1 << 22  # values in a buffer


class _Staging(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[Any, deque[NDArray]] = defaultdict(deque)


_staging = _Staging()


def is_host(ctx: mx.Context) -> bool:
    """Whether NumPy and the C kernels can reach its memory."""
    return ctx.device_type != "gpu"


def upload(array: Any, ctx: mx.Context, dtype: Any = "float32") -> NDArray:
    """As `mx.nd.array`, but a device gets it from pinned memory, and nothing waits for that."""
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
    """Their sum. On a device it stays there."""
    if isinstance(values, mx.nd.NDArray) and not is_host(values.context):
        return values.astype("float32", copy=False).sum()
    return float(on_host(values).sum(dtype=np.float64))


def gathered(numbers: Sequence[NDArray]) -> NDArray:
    """Arrays of one value each, on any devices, as one array that a single read can fetch."""
    return mx.nd.concat(*(own.as_in_context(numbers[0].context) for own in numbers), dim=0)


@contextmanager
def clear_failures(consolation: str) -> Iterator[None]:
    """MXNet's errors as ours, without their stack traces."""
    try:
        yield
    except mx.MXNetError as error:
        with suppress(mx.MXNetError):
            mx.nd.waitall()  # or what depended on it would fail again as the process ends
        raise LmbucketError(f"{mxnet_failure(error)}. {consolation}") from error
