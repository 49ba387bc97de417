"""One parameter's share of an optimizer step: in C on a CPU, else in stock operators."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lmbucket.backend import mx, numpy_view
from lmbucket.kernels.native import address, library
from lmbucket.threads import thread_count

NDArray: TypeAlias = mx.nd.NDArray
BETAS = 0.9, 0.999
EPSILON = 1e-8


def _corrected(rate: float, step: int) -> tuple[float, float]:
    """Adam's step size and epsilon with both bias corrections folded in."""
    root = (1 - BETAS[1] ** step) ** 0.5
    return rate * root / (1 - BETAS[0] ** step), EPSILON * root


class StockUpdate:
    """Updates multiply the gradient by `clip` and the weight by `shrink`, and zero the gradient.

    `rows`, where given, are the only rows whose gradient is not zero, each named once.
    """

    def __init__(self, weight: NDArray, gradient: NDArray, rows: np.ndarray | None = None) -> None:
        self.weight, self.gradient = weight, gradient

    def sum_of_squares(self) -> "float | NDArray":
        return mx.nd.multi_sum_sq(self.gradient, num_arrays=1)

    def sgd(self, rate: float, clip: float, shrink: float) -> None:
        self.weight[:] = shrink * self.weight - rate * clip * self.gradient
        self.gradient[:] = 0

    def adamw(
        self, rate: float, clip: float, shrink: float, moments: Sequence[NDArray], step: int
    ) -> None:
        rate, epsilon = _corrected(rate, step)
        self.weight *= shrink
        settings = {"beta1": BETAS[0], "beta2": BETAS[1], "epsilon": epsilon, "rescale_grad": clip}
        mx.nd.adam_update(
            self.weight, self.gradient, *moments, lr=rate, out=self.weight, **settings
        )
        self.gradient[:] = 0


class FusedUpdate(StockUpdate):
    def __init__(self, weight: NDArray, gradient: NDArray, rows: np.ndarray | None = None) -> None:
        super().__init__(weight, gradient)
        values = numpy_view(weight)
        self._weight, self._gradient = address(values), address(numpy_view(gradient))
        self._size, self._rows = values.size, rows
        width = values.size // len(values)
        size = values.size if rows is None else len(rows) * width
        self._touched = size, width, address(rows, np.int32)

    def sum_of_squares(self) -> float:
        return library().sum_of_squares(thread_count(), *self._touched, self._gradient)

    def sgd(self, rate: float, clip: float, shrink: float) -> None:
        extent = self._touched if shrink == 1 else (self._size, 1, None)
        library().sgd_update(
            thread_count(), *extent, self._weight, self._gradient, rate * clip, shrink
        )

    def adamw(
        self, rate: float, clip: float, shrink: float, moments: Sequence[NDArray], step: int
    ) -> None:
        rate, epsilon = _corrected(rate, step)
        arrays = self._weight, self._gradient, *(address(numpy_view(each)) for each in moments)
        library().adamw_update(
            thread_count(), self._size, *arrays, clip, rate, shrink, *BETAS, epsilon
        )
