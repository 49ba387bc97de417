"""The machine's speed limit: a large sgemm on all cores, by the fastest BLAS at hand."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from lmbucket.kernels.dense import matrix_product

SIZE = 2048


def _best(multiply: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - began)
    return 2 * SIZE**3 / min(seconds)


def rate(**_: Any) -> dict[str, float]:
    a, b, out = np.random.default_rng(0).random((3, SIZE, SIZE), np.float32)
    ours = _best(lambda: matrix_product(a, b, out))
    return {"flops": max(ours, _best(lambda: np.matmul(a, b, out=out)))}


def training_flops(width: int, layers: int, words: int) -> int:
    """For each token: two for a multiply-add, and two products backward for each one forward."""
    return 6 * width * (8 * width * layers + words)
