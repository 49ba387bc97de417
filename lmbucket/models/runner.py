"""What every way of running a block on one context has in common."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from lmbucket.backend import mx, numpy_view
from lmbucket.kernels.native import Pair
from lmbucket.models.weights import is_placed, value_of

ArrayOf = Callable[[mx.gluon.Parameter], np.ndarray]


class BlockRunner:
    uses_operators = True

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        self.block, self.ctx = block, ctx

    def weights_changed(self, *, by_operators: bool = False) -> None:
        """Drop the packed weights. `by_operators` if any operator may use them from now on."""


class KernelRunner(BlockRunner):
    """Wholly in C, reading and writing the block's own arrays."""

    uses_operators = False

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        super().__init__(block, ctx)
        self._value = cache(self._uncached_value)
        self._gradient = cache(lambda parameter: numpy_view(parameter.grad(ctx)))
        self._is_stale, self._takes_copies = True, False

    def _uncached_value(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        if self._takes_copies or not is_placed(parameter):
            return value_of(parameter)
        return numpy_view(parameter.data(self.ctx))

    def weights_changed(self, *, by_operators: bool = False) -> None:
        self._is_stale = True
        if by_operators:  # MKLDNN may rearrange an array under a view
            self._takes_copies = True
            self._value.cache_clear()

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
