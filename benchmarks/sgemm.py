"""The machine's speed limit: a large sgemm on all cores, at the best of three libraries' best."""

import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from lmbucket.kernels.dense import matrix_product

SIZE = 2048
BUILDS = ("portable", "")  # the first leaves products to OpenBLAS; the second is the default


def seconds(multiply: Callable[[], Any], build: str) -> float:
    with mock.patch.dict(os.environ, LMBUCKET_KERNELS=build):
        began = time.perf_counter()
        multiply()
        return time.perf_counter() - began


def rate(**_: Any) -> dict[str, float]:
    a, b, out = np.random.default_rng(0).random((3, SIZE, SIZE), np.float32)
    times = [seconds(lambda: matrix_product(a, b, out), build) for build in BUILDS * 5]
    times += [seconds(lambda: np.matmul(a, b, out=out), "") for _ in range(5)]
    return {"flops": 2 * SIZE**3 / min(times)}


def training_flops(width: int, layers: int, words: int) -> int:
    """For each token: two for a multiply-add, and two products backward for each one forward."""
    return 6 * width * (8 * width * layers + words)
