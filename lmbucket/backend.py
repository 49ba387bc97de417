"""MXNet start-up. Other modules take `mx` from here, so that it loads on all cores."""

import ctypes
import gc
import os
import re
import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import TypeAlias

import numpy as np

from lmbucket.cuda import preload_libraries, require_supported_card
from lmbucket.errors import LmbucketError
from lmbucket.extras import missing_mxnet
from lmbucket.threads import use_threads

use_threads()  # left alone, MXNet takes half the cores
# OpenMP's threads spin for 300,000 turns before they sleep, which starves a second process.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
_was_collecting = gc.isenabled()
gc.disable()  # MXNet writes thousands of functions as it loads, and none is garbage
try:
    preload_libraries()
    import mxnet as mx
except ModuleNotFoundError as error:
    if error.name != "mxnet":
        raise
    raise LmbucketError(missing_mxnet()) from error
except OSError as error:
    remedy = "On Debian and Ubuntu, install the system packages libgomp1 and libquadmath0"
    if "libcuda" in str(error) and "libcudart" not in str(error):
        remedy = "Its CUDA build needs an NVIDIA card and driver; without, use the CPU build"
    elif re.search("lib(cu|nccl|nv)", str(error)):
        remedy = "Its CUDA build needs CUDA 11's libraries; `make gpu` installs them"
    raise LmbucketError(f"MXNet cannot load: {error}. {remedy}") from error
finally:
    if _was_collecting:
        gc.enable()

NDArray: TypeAlias = mx.nd.NDArray
Contexts: TypeAlias = "str | mx.Context | Sequence[mx.Context] | None"


def _end_openmp_threads() -> None:
    """Ends the forking thread's OpenMP threads, on which a forked child would wait for ever."""
    with suppress(OSError, AttributeError):
        mx.base._LIB.omp_pause_resource_all(1)


os.register_at_fork(before=_end_openmp_threads)


def gluonnlp() -> ModuleType:
    """Imports GluonNLP on demand, since most commands do without it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import gluonnlp as module
    return module


def parse_contexts(ctx: Contexts) -> list[mx.Context]:
    """Returns the contexts of text such as "cpu" or "gpu:0,gpu:1", or of MXNet's own objects."""
    if ctx is None:
        return [mx.cpu()]
    if isinstance(ctx, str):
        contexts = [_parse_context(name.strip()) for name in ctx.split(",")]
    else:
        contexts = [ctx] if isinstance(ctx, mx.Context) else list(ctx)
    if not contexts or len(set(contexts)) != len(contexts):
        raise LmbucketError(f"ctx {ctx!r} must name at least one context, and each only once")
    for context in contexts:
        if context.device_type == "gpu":
            require_supported_card(context.device_id)
            if not mx.runtime.Features().is_enabled("CUDA"):
                raise LmbucketError(
                    f"ctx gpu:{context.device_id} is not available to MXNet's CPU build. Use --ctx "
                    "cpu, or install its CUDA build (docs/parallel.md)"
                )
    return contexts


def _parse_context(name: str) -> mx.Context:
    device, _, number = name.partition(":")
    if device not in ("cpu", "gpu") or not (number or "0").isdecimal():
        raise LmbucketError(f"ctx {name!r} is not a context; write cpu, gpu:0 or gpu:0,gpu:1")
    return mx.Context(device, int(number or "0"))


def data_address(array: mx.nd.NDArray) -> int | None:
    """Returns where a CPU array's values begin. Asking undoes any layout of MKLDNN's."""
    address = ctypes.c_void_p()
    if status := mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)):
        mx.base.check_call(status)
    return address.value


def numpy_view(array: mx.nd.NDArray, *, awaits_readers: bool = True) -> np.ndarray:
    """Returns a CPU NDArray's memory, without a copy, once pending operators are done with it.

    Take a new view after any operator has used the array: MKLDNN may have changed its layout,
    and asking for the address changes it back. Waiting for readers takes a round trip to MXNet's
    threads, and is needless for reading or after `waitall`.
    """
    library = mx.base._LIB
    wait = library.MXNDArrayWaitToWrite if awaits_readers else library.MXNDArrayWaitToRead
    mx.base.check_call(wait(array.handle))
    memory = {
        "data": (data_address(array), False),
        "shape": array.shape,
        "typestr": np.dtype(array.dtype).str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(keeps_alive=array, __array_interface__=memory))


class KeptViews:
    """Gives `numpy_view`s of arrays that are viewed at every step, without making each anew.

    It waits for nothing, so use it after `waitall`.
    """

    def __init__(self) -> None:
        self._views: dict[Hashable, tuple[int | None, np.ndarray]] = {}

    def __call__(self, name: Hashable, array: mx.nd.NDArray) -> np.ndarray:
        """Returns the same view as last time under this name, unless the memory is another."""
        address = data_address(array)
        known_address, view = self._views.get(name, (None, None))
        if view is None or known_address != address:  # which the view has kept from being reused
            view = numpy_view(array, awaits_readers=False)
            self._views[name] = address, view
        return view
