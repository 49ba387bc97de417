"""One part of a batch through a block, and back: on stock operators, or on the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import KeptViews, NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import input_names
from lmbucket.models.graphs.program import Program
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.training.module.batches import Part
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.parameters import Parameters, raw_data

OutputHook = Callable[[np.ndarray, NDArray], None]  # is shown the real labels and their outputs


def graph_inputs(part: Part, parameters: Parameters) -> dict[str, NDArray]:
    """Returns the array for each of a graph's variables: the parameters and the part's data."""
    given = {name: raw_data(parameter, part.ctx) for name, parameter in parameters.items()}
    return given | dict(zip(input_names(len(part.data)), part.data, strict=True))


class BlockPass(ABC):
    """One part's way through the block, and back.

    Call `losses` or `output` once. `states` then holds the block's further outputs.
    """

    shape: tuple[int, ...]
    states: list[NDArray]

    def __init__(self, part: Part, mode: Mode) -> None:
        self._part = part
        self._mode = mode
        self.old_rows: Mapping[str, np.ndarray] = {}  # the last step's `touched_rows`, if it holds

    def touched_rows(self) -> dict[str, np.ndarray]:
        """Returns, by parameter, the only rows with a gradient, where that is known."""
        return {}

    @abstractmethod
    def output(self) -> NDArray:
        """Returns the block's first output, for all rows and steps."""

    @abstractmethod
    def _outputs(self, rows: np.ndarray, width: int) -> NDArray:
        """Returns the outputs for the labels at the flat indices `rows`, recorded by autograd."""

    def _backward(self, outputs: NDArray) -> None:  # noqa: B027  (autograd has done it)
        """Takes the backward pass on from `outputs`, once autograd has reached them."""

    def _fused(self, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray | None:
        """Returns softmax losses from a fused output layer, or None if the pass has none."""
        return None

    def losses(
        self, loss: LabelLoss, scale: float, output_hook: OutputHook | None = None
    ) -> "np.ndarray | NDArray":
        """Returns each real label's loss. Any gradients are those of `scale` times their sum."""
        part = self._part
        mode = self._mode
        width = loss.width(self.shape, part.labels)
        rows = np.flatnonzero(part.real)
        labels = loss.checked(part.labels.reshape(-1)[rows], width)
        is_empty = not len(rows)
        if is_empty:  # it still has states to carry, and gradients to set to zero
            rows = np.zeros(1, int)
            labels = np.zeros(1, labels.dtype)
            scale = 0.0
        losses = self._fused(rows, labels, scale) if loss.is_softmax and not output_hook else None
        if losses is None:
            outputs = self._outputs(rows, width)
            with mode.scope():
                losses = loss(outputs, labels)
                scaled = losses * scale
            if mode.has_gradients:
                mode.backward([scaled])
                self._backward(outputs)
            if output_hook and not is_empty:
                output_hook(labels, outputs)
        return np.zeros(0) if is_empty else losses


class StockPass(BlockPass):
    """A pass on MXNet's operators. `call` gives the outputs, from a cached graph or arrays."""

    def __init__(self, part: Part, mode: Mode, call: Callable[[Part], list[NDArray]]) -> None:
        super().__init__(part, mode)
        with mode.scope(), part.ctx:
            self._logits, *states = call(part)
        self.shape = self._logits.shape
        self.states = [state.detach() for state in states]

    def output(self) -> NDArray:
        return self._logits

    def _outputs(self, rows: np.ndarray, width: int) -> NDArray:
        with self._mode.scope():
            return self._logits.reshape((-1, width)).take(to_ndarray(rows, self._part.ctx))


class Compiled(NamedTuple):
    """A program, with the shape of the block's output and the parameters that it uses."""

    program: Program
    shape: tuple[int, ...]
    parameters: Parameters
    views: KeptViews


class KernelPass(BlockPass):
    """A pass on the kernels."""

    def __init__(self, part: Part, mode: Mode, compiled: Compiled) -> None:
        super().__init__(part, mode)
        self._program, self.shape, self._parameters, self._views = compiled

    @in_classic_mode
    def _forward(self, rows: np.ndarray) -> Any:
        ctx = self._part.ctx
        given: dict[str, Any] = graph_inputs(self._part, self._parameters)
        mx.nd.waitall()  # no operator may be left to read or write what the kernels will
        if not self._program.has_segments:
            given |= {name: self._views(name, given[name]) for name in self._parameters}
        gradients, uncleared_rows = self._gradients() if self._mode.has_gradients else (None, {})
        self._pass = self._program.forward(
            given, rows, ctx, self._mode.seed, gradients, uncleared_rows
        )
        self.states = self._pass.states()
        return self._pass

    def _gradients(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Returns the arrays to add to, and the rows in them that hold an earlier step's values."""
        ctx = self._part.ctx
        gradients = {}
        uncleared_rows = {}
        for name, parameter in self._parameters.items():
            if parameter.grad_req != "null":
                gradients[name] = self._views((name, "gradient"), parameter.grad(ctx))
                raw_data(parameter, ctx)._fresh_grad = True  # as autograd marks it for the Trainer
            if parameter.grad_req == "write":
                uncleared_rows[name] = self.old_rows.get(name, ...)
        return gradients, uncleared_rows

    def touched_rows(self) -> dict[str, np.ndarray]:
        return self._pass.touched_rows()

    def output(self) -> NDArray:
        all_rows = np.arange(np.prod(self._program.shape[:-1], dtype=int))
        outputs = self._forward(all_rows).outputs()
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
