"""SGD and AdamW with global-norm clipping, over a block's parameters on all their contexts."""

import math
from collections.abc import Mapping

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.kernels.update import FusedUpdate, StockUpdate
from lmbucket.models.weights import named_parameters
from lmbucket.training.settings import RunSettings


def as_float(value: "float | mx.nd.NDArray") -> float:
    return float(value.asscalar() if isinstance(value, mx.nd.NDArray) else value)


class Optimizer:
    """Gradients add up between steps, and each step clears them. Every context takes the step."""

    def __init__(self, block: mx.gluon.Block, settings: RunSettings) -> None:
        self._tuned = settings.kernels
        self._clip, self._decay = settings.resolved("clip"), settings.resolved("weight_decay")
        self.parameters = {
            name: parameter
            for name, parameter in named_parameters(block).items()
            if parameter.grad_req != "null"
        }
        for parameter in self.parameters.values():
            parameter.grad_req = "add"
        self._contexts = next(iter(self.parameters.values())).list_ctx()
        kinds = ("mean", "variance") if settings.optimizer == "adamw" else ()
        self._moments = {
            name: {kind: [data.zeros_like() for data in parameter.list_data()] for kind in kinds}
            for name, parameter in self.parameters.items()
        }

    def _updates(self, ctx: mx.Context, rows: Mapping[str, np.ndarray]) -> dict[str, StockUpdate]:
        kind = FusedUpdate if runs_kernels(ctx, self._tuned) else StockUpdate
        return {
            name: kind(parameter.data(ctx), parameter.grad(ctx), rows.get(name))
            for name, parameter in self.parameters.items()
        }

    def step(self, number: int, rate: float, touched_rows: Mapping[str, np.ndarray]) -> float:
        """Take step `number`, counted from 1, unless the norm that it returns is not finite."""
        updates = [self._updates(ctx, touched_rows) for ctx in self._contexts]
        norm = math.sqrt(as_float(sum(each.sum_of_squares() for each in updates[0].values())))
        if not math.isfinite(norm):
            return norm
        clip = self._clip / norm if 0 < self._clip < norm else 1.0
        for copy, own in enumerate(updates):
            for name, update in own.items():
                is_matrix = len(self.parameters[name].shape) > 1
                shrink = 1 - rate * self._decay * is_matrix
                if moments := [copies[copy] for copies in self._moments[name].values()]:
                    update.adamw(rate, clip, shrink, moments, number)
                else:
                    update.sgd(rate, clip, shrink)
        return norm

    def _named_moments(self) -> dict[str, list[mx.nd.NDArray]]:
        return {
            f"{name}:{kind}": copies
            for name, moments in self._moments.items()
            for kind, copies in moments.items()
        }

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: copies[0].asnumpy() for name, copies in self._named_moments().items()}

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, copies in self._named_moments().items():
            for copy in copies:
                copy[:] = arrays[name]
