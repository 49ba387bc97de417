"""One parameter's share of an optimizer step: in C on a CPU, else in stock operators."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.kernels.native import COUNT, FLOAT, POINTER, address, fields, library
from lmbucket.threads import thread_count


class Rule(NamedTuple):
    """The gradient that counts is `clip * gradient + decay * weight`. The weight is multiplied by
    `shrink` apart from that, and the gradient is zeroed unless it is to be kept."""

    clip: float
    rate: float
    shrink: float = 1.0
    decay: float = 0.0
    beta1: float = 0.9  # for SGD, the momentum
    beta2: float = 0.999
    epsilon: float = 1e-8
    keeps_gradient: bool = False

    def unbiased(self, step: int, *, with_epsilon: bool) -> "Rule":
        """With Adam's bias corrections folded in. MXNet's own Adam leaves epsilon alone."""
        root = (1 - self.beta2**step) ** 0.5
        rate = self.rate * root / (1 - self.beta1**step)
        return self._replace(rate=rate, epsilon=self.epsilon * (root if with_epsilon else 1))


class StockUpdate:
    """With two moments it is Adam, with one SGD with momentum, and with none plain SGD.

    `rows`, where given, are the only rows whose gradient is not zero, each named once.
    """

    def __init__(self, weight: NDArray, gradient: NDArray, moments: Sequence[NDArray] = ()) -> None:
        self.weight, self.gradient, self.moments = weight, gradient, moments

    def sum_of_squares(self, rows: np.ndarray | None = None) -> "float | NDArray":
        return mx.nd.multi_sum_sq(self.gradient, num_arrays=1)

    def apply(self, rule: Rule, rows: np.ndarray | None = None) -> None:
        operator, settings = [
            (mx.nd.sgd_update, {}),
            (mx.nd.sgd_mom_update, {"momentum": rule.beta1}),
            (mx.nd.adam_update, {n: getattr(rule, n) for n in ("beta1", "beta2", "epsilon")}),
        ][len(self.moments)]
        if rule.shrink != 1:
            self.weight *= rule.shrink
        settings |= {"lr": rule.rate, "wd": rule.decay, "rescale_grad": rule.clip}
        operator(self.weight, self.gradient, *self.moments, out=self.weight, **settings)
        if not rule.keeps_gradient:
            self.gradient[:] = 0


class _Parameter(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "size", "width"),
        *fields(POINTER, "ids", "weight", "gradient", "mean", "variance"),
    )


class _Rule(ctypes.Structure):
    _fields_ = (*fields(FLOAT, *Rule._fields[:-1]), ("keeps_gradient", COUNT))


class FusedUpdate(StockUpdate):
    """Holds its arrays' addresses: make a new one once Gluon has replaced an array, or MKLDNN may
    have rearranged one. Operators that are still queued on them are waited for."""

    def __init__(self, weight: NDArray, gradient: NDArray, moments: Sequence[NDArray] = ()) -> None:
        super().__init__(weight, gradient, moments)
        views = [numpy_view(array, awaits_readers=False) for array in (weight, gradient, *moments)]
        self._width, self._addresses = views[0][0].size, [address(view) for view in views]
        self._whole = _Parameter(views[0].size, self._width, None, *self._addresses)

    def _extent(self, rows: np.ndarray | None) -> Any:
        if rows is None:
            return ctypes.byref(self._whole)
        sizes = len(rows) * self._width, self._width
        return ctypes.byref(_Parameter(*sizes, address(rows, np.int32), *self._addresses))

    def sum_of_squares(self, rows: np.ndarray | None = None) -> float:
        self.gradient.wait_to_read()
        return library().sum_of_squares(thread_count(), self._extent(rows))

    def apply(self, rule: Rule, rows: np.ndarray | None = None) -> None:
        mx.nd.waitall()  # also for readers; waiting on each array would wake MXNet's threads
        moves_all = self.moments or rule.shrink != 1 or rule.decay
        kernel = library().adam_update if len(self.moments) == 2 else library().sgd_update
        extent = self._extent(None if moves_all else rows)
        kernel(thread_count(), extent, ctypes.byref(_Rule(*rule)))
