"""Lists as NDArrays, for DeepSpeed's `map_to_torch` family."""

from typing import Any

import numpy as np

from lmbucket.backend import Contexts, mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import one_context, to_served


def _convert(encoding: Any, dtype: str, ctx: Contexts) -> mx.nd.NDArray:
    try:
        given = np.asarray(encoding.asnumpy() if hasattr(encoding, "asnumpy") else encoding)
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
            if dtype == "int32":
                kept = np.equal(array, given)
            else:  # a float may be rounded, but may not overflow
                kept = np.isinf(array) == np.isinf(given)
        fits = given.dtype.kind in "biuf" and np.all(kept)
    except (TypeError, ValueError, ArithmeticError):
        fits = False
    if not fits:
        raise LmbucketError(
            f"{encoding!r:.80} cannot become {dtype}; give a list of numbers that {dtype} holds"
        )
    converted = to_served(array, one_context(ctx))
    return converted.as_np_ndarray() if isinstance(encoding, mx.np.ndarray) else converted


def map_to_ndarray(encoding: Any, *, ctx: Contexts = None) -> mx.nd.NDArray:
    """Returns whole numbers as an int32 NDArray."""
    return _convert(encoding, "int32", ctx)


def map_to_ndarray_float(encoding: Any, *, ctx: Contexts = None) -> mx.nd.NDArray:
    """Returns numbers as a float32 NDArray."""
    return _convert(encoding, "float32", ctx)


def map_to_ndarray_half(encoding: Any, *, ctx: Contexts = None) -> mx.nd.NDArray:
    """Returns numbers as a float16 NDArray."""
    return _convert(encoding, "float16", ctx)
