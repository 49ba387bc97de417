"""One parameter's share of an optimizer step: in C on a CPU, else in stock operators."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lmbucket.backend import NDArray, data_address, mx, numpy_view
from lmbucket.kernels.native import Pointer, address, library, new_struct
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
        """Returns the rule with Adam's bias corrections folded in. MXNet's own Adam leaves epsilon
        alone."""
        variance_correction = (1 - self.beta2**step) ** 0.5
        rate = self.rate * variance_correction / (1 - self.beta1**step)
        epsilon = self.epsilon * variance_correction if with_epsilon else self.epsilon
        return self._replace(rate=rate, epsilon=epsilon)


class StockUpdate:
    """With two moments it is Adam, with one SGD with momentum, and with none plain SGD.

    `rows`, where given, are the only rows whose gradient is not zero, each named once.
    """

    def __init__(self, weight: NDArray, gradient: NDArray, moments: Sequence[NDArray] = ()) -> None:
        self.weight = weight
        self.gradient = gradient
        self.moments = moments

    def sum_of_squares(self, rows: np.ndarray | None = None) -> "float | NDArray":
        """Returns the square of the gradient's norm."""
        return mx.nd.multi_sum_sq(self.gradient, num_arrays=1)

    def apply(self, rule: Rule, rows: np.ndarray | None = None) -> None:
        if rule.shrink != 1:
            self.weight *= rule.shrink
        settings = {"lr": rule.rate, "wd": rule.decay, "rescale_grad": rule.clip}
        if len(self.moments) == 2:
            operator = mx.nd.adam_update
            settings.update(beta1=rule.beta1, beta2=rule.beta2, epsilon=rule.epsilon)
        elif self.moments:
            operator = mx.nd.sgd_mom_update
            settings.update(momentum=rule.beta1)
        else:
            operator = mx.nd.sgd_update
        operator(self.weight, self.gradient, *self.moments, out=self.weight, **settings)
        if not rule.keeps_gradient:
            self.gradient[:] = 0


@lru_cache(4)
def _rule_struct(rule: Rule) -> Pointer:
    """A step has only a few rules for all its parameters."""
    return new_struct("update_rule", **rule._asdict())


class FusedUpdate(StockUpdate):
    """Holds its arrays' addresses: make a new one once Gluon has replaced an array, or MKLDNN may
    have rearranged one. Operators that are still queued on them are waited for."""

    def __init__(self, weight: NDArray, gradient: NDArray, moments: Sequence[NDArray] = ()) -> None:
        super().__init__(weight, gradient, moments)
        views = [numpy_view(array, awaits_readers=False) for array in (weight, gradient, *moments)]
        self._starts = [view.ctypes.data for view in views]
        self._width = views[0][0].size
        names = "weight", "gradient", "mean", "variance"
        self._addresses = {name: address(view) for name, view in zip(names, views, strict=False)}
        self._whole = new_struct("parameter", size=views[0].size, **self._addresses)
        kernels = library()
        self._sum_of_squares = kernels.sum_of_squares
        self._update = kernels.adam_update if len(moments) == 2 else kernels.sgd_update

    def serves(self, weight: NDArray, gradient: NDArray, moments: Sequence[NDArray]) -> bool:
        """Returns whether it still holds these arrays' addresses. Ask after `waitall`."""
        starts = list(map(data_address, (weight, gradient, *moments)))
        return weight is self.weight and starts == self._starts

    def _parameter(self, rows: np.ndarray | None) -> Pointer:
        """Returns the C struct for these rows, or for all."""
        if rows is None:
            return self._whole
        size = len(rows) * self._width
        return new_struct(
            "parameter", size=size, width=self._width, ids=address(rows), **self._addresses
        )

    def sum_of_squares(self, rows: np.ndarray | None = None) -> float:
        self.gradient.wait_to_read()
        return self._sum_of_squares(thread_count(), self._parameter(rows))

    def apply(self, rule: Rule, rows: np.ndarray | None = None) -> None:
        mx.nd.waitall()  # also for readers; waiting on each array would wake MXNet's threads
        moves_all_rows = self.moments or rule.shrink != 1 or rule.decay
        parameter = self._parameter(None if moves_all_rows else rows)
        self._update(thread_count(), parameter, _rule_struct(rule))
