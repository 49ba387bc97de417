"""What every way of running a block on one context has in common."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.kernels.native import Pair
from lmbucket.models.weights import is_placed, value_of

ArrayOf = Callable[[mx.gluon.Parameter], np.ndarray]


class BlockRunner:
    uses_operators = True

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        self.block, self.ctx = block, ctx

    def weights_changed(self, *, by_operators: bool = False) -> None:
        """Drop the packed weights. `by_operators` if any operator may use them from now on."""


class _Views:
    """A view of each parameter's array, kept until Gluon replaces that array, as `reset_ctx` and
    setting `grad_req` do."""

    def __init__(self) -> None:
        self._kept: dict[mx.gluon.Parameter, tuple[NDArray, np.ndarray]] = {}

    def of(self, parameter: mx.gluon.Parameter, array: NDArray) -> np.ndarray:
        if parameter not in self._kept or self._kept[parameter][0] is not array:
            self._kept[parameter] = array, numpy_view(array, awaits_readers=False)
        return self._kept[parameter][1]


class KernelRunner(BlockRunner):
    """Wholly in C, reading and writing the block's own arrays.

    MXNet's engine knows nothing of the kernels, and may still hold operators on those arrays, such
    as `zero_grad` or `set_data`. So every use waits for it, which costs nothing while it is idle.
    """

    uses_operators = False

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        super().__init__(block, ctx)
        self._value_views, self._gradient_views = _Views(), _Views()
        self._copy = cache(value_of)
        self._is_stale, self._takes_copies = True, False

    def _is_copied(self, parameter: mx.gluon.Parameter) -> bool:
        return self._takes_copies or not is_placed(parameter)

    def _value(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        """To read from."""
        if self._is_copied(parameter):
            return self._copy(parameter)
        array = parameter.data(self.ctx)
        array.wait_to_read()
        return self._value_views.of(parameter, array)

    def _uncached_value(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        """For a weight that is packed once, so that no copy of it stays."""
        return value_of(parameter) if self._is_copied(parameter) else self._value(parameter)

    def _gradient(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        """To add to."""
        mx.nd.waitall()  # also for readers; waiting on the one array would wake MXNet's threads
        return self._gradient_views.of(parameter, parameter.grad(self.ctx))

    def weights_changed(self, *, by_operators: bool = False) -> None:
        self._is_stale = True
        self._copy.cache_clear()
        if by_operators:  # MKLDNN may rearrange an array under a view
            self._takes_copies = True

    def _load(self) -> None:
        """Hand each parameter's `_value` to the kernels."""
        raise NotImplementedError

    def _refresh(self) -> None:
        """Call it before any kernel reads a weight."""
        if self._is_stale:
            self._load()
            self._is_stale = False


def layer_arrays(layer: mx.gluon.Block, array_of: ArrayOf) -> Pair:
    """Of a LayerNorm or a Dense layer."""
    if isinstance(layer, mx.gluon.nn.LayerNorm):
        return array_of(layer.gamma), array_of(layer.beta)
    return array_of(layer.weight), array_of(layer.bias)
