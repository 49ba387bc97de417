"""One part of a batch through a block, and back: on stock operators, or on the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import input_names
from lmbucket.models.graphs.program import Program
from lmbucket.numpy_mode import as_classic, in_classic_mode
from lmbucket.training.module.batches import Part
from lmbucket.training.module.losses import LabelLoss

Parameters = Mapping[str, mx.gluon.Parameter]
Onlooker = Callable[[np.ndarray, NDArray], None]  # is shown the real labels and their outputs


def stored(parameter: mx.gluon.Parameter, ctx: mx.Context) -> NDArray:
    """Its own array. `data` may give another: under weight drop, one with a new mask each time."""
    return as_classic(parameter._check_and_get(parameter._data, ctx))


def zero_gradient(parameter: mx.gluon.Parameter) -> None:
    """Gluon's `zero_grad` fails on `mx.np` arrays."""
    for gradient in as_classic(parameter._grad or []):
        mx.nd.zeros_like(gradient, out=gradient)


def graph_inputs(part: Part, parameters: Parameters) -> dict[str, NDArray]:
    """For each of a graph's variables."""
    given = {name: stored(parameter, part.ctx) for name, parameter in parameters.items()}
    return given | dict(zip(input_names(len(part.data)), part.data, strict=True))


class BlockPass(ABC):
    """Call `losses` or `whole` once. `states` then holds the block's further outputs."""

    shape: tuple[int, ...]
    states: list[NDArray]

    def __init__(self, part: Part, mode: Mode) -> None:
        self._part, self._mode = part, mode
        self.old_rows: Mapping[str, np.ndarray] = {}  # the last step's `touched_rows`, if it holds

    def touched_rows(self) -> dict[str, np.ndarray]:
        """By parameter, the only rows with a gradient, where that is known."""
        return {}

    @abstractmethod
    def whole(self) -> NDArray:
        """The block's first output."""

    @abstractmethod
    def _outputs(self, rows: np.ndarray, width: int) -> NDArray:
        """Those for some of the labels, within autograd."""

    def _backward(self, outputs: NDArray) -> None:  # noqa: B027  (autograd has done it)
        """What is left once autograd has reached the outputs."""

    def _fused(self, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray | None:
        return None

    def losses(
        self, loss: LabelLoss, scale: float, onlooker: Onlooker | None = None
    ) -> "np.ndarray | NDArray":
        """Each real label's. Any gradients are those of `scale` times their sum."""
        part, mode = self._part, self._mode
        width, rows = loss.width(self.shape, part.labels), np.flatnonzero(part.real)
        labels = loss.checked(part.labels.reshape(-1)[rows], width)
        if is_empty := not len(rows):  # it still has states to carry, and gradients to set to zero
            rows, labels, scale = np.zeros(1, int), np.zeros(1, labels.dtype), 0.0
        losses = self._fused(rows, labels, scale) if loss.is_softmax and not onlooker else None
        if losses is None:
            outputs = self._outputs(rows, width)
            with mode.scope():
                losses = loss(outputs, labels)
                scaled = losses * scale
            if mode.has_gradients:
                mode.backward([scaled])
                self._backward(outputs)
            if onlooker and not is_empty:
                onlooker(labels, outputs)
        return np.zeros(0) if is_empty else losses


class StockPass(BlockPass):
    """`call` gives the block's outputs, from a cached graph or from arrays."""

    def __init__(self, part: Part, mode: Mode, call: Callable[[Part], list[NDArray]]) -> None:
        super().__init__(part, mode)
        with mode.scope(), part.ctx:
            self._logits, *after = call(part)
        self.shape, self.states = self._logits.shape, [state.detach() for state in after]

    def whole(self) -> NDArray:
        return self._logits

    def _outputs(self, rows: np.ndarray, width: int) -> NDArray:
        with self._mode.scope():
            return self._logits.reshape((-1, width)).take(to_ndarray(rows, self._part.ctx))


class KernelPass(BlockPass):
    """`shape` is that of the block's output, and `parameters` are those that the program uses."""

    def __init__(
        self,
        part: Part,
        mode: Mode,
        program: Program,
        shape: tuple[int, ...],
        parameters: Parameters,
    ) -> None:
        super().__init__(part, mode)
        self._program, self._parameters, self.shape = program, parameters, shape

    @in_classic_mode
    def _forward(self, rows: np.ndarray) -> Any:
        ctx, given = self._part.ctx, graph_inputs(self._part, self._parameters)
        gradients, stale = self._gradients() if self._mode.has_gradients else (None, {})
        self._pass = self._program.forward(given, rows, ctx, self._mode.seed, gradients, stale)
        self.states = self._pass.states()
        return self._pass

    def _gradients(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The arrays to add to, and the rows in them that hold an earlier step's values."""
        ctx, gradients, stale = self._part.ctx, {}, {}
        mx.nd.waitall()  # no operator may be left to read or write what the kernels will
        for name, parameter in self._parameters.items():
            if parameter.grad_req != "null":
                gradients[name] = numpy_view(parameter.grad(ctx), awaits_readers=False)
                stored(parameter, ctx)._fresh_grad = True  # as autograd marks it for the Trainer
            if parameter.grad_req == "write":
                stale[name] = self.old_rows.get(name, ...)
        return gradients, stale

    def touched_rows(self) -> dict[str, np.ndarray]:
        return self._pass.touched_rows()

    def whole(self) -> NDArray:
        outputs = self._forward(np.arange(np.prod(self._program.shape[:-1], dtype=int))).outputs()
        return to_ndarray(outputs.reshape(self.shape), self._part.ctx)

    def _fused(self, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray | None:
        return self._forward(rows).losses(labels, scale) if self._program.output_layer else None

    def _outputs(self, rows: np.ndarray, width: int) -> NDArray:
        outputs = to_ndarray(self._forward(rows).outputs(), self._part.ctx)
        if self._mode.has_gradients:
            outputs.attach_grad()
        return outputs

    def _backward(self, outputs: NDArray) -> None:
        self._pass.backward(numpy_view(outputs.grad))
