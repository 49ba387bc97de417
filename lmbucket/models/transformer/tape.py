"""What a pass on the kernels keeps for going backward: its steps, and the buffers that they use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from lmbucket.kernels.native import Workspace
from lmbucket.models.transformer.spec import Part

ParameterLookup = Callable[[Part], Sequence[np.ndarray]]  # a part's parameters, or their gradients


@dataclass(eq=False)
class Tensor:
    values: np.ndarray  # (tokens, width)
    gradient: np.ndarray | None = None
    # An activation's derivative. The next linear layer multiplies by it on the way back.
    slopes: np.ndarray | None = None
    output_rows: "Tensor | None" = None  # the rows of the output tokens, once taken
    # A norm turns the values, which are still the branch's, into `residual + dropout(branch)`.
    branch: "Tensor | None" = None
    rate: float = 0.0
    residual: "Tensor | None" = None


def gradient_of(tensor: Tensor) -> np.ndarray:
    assert tensor.gradient is not None, "no consumer has given this tensor a gradient"
    return tensor.gradient


class Tape:
    """Unless the pass `learns`, it records nothing."""

    def __init__(self, workspace: Workspace, *, learns: bool) -> None:
        self.learns = learns
        self._workspace = workspace
        self._steps: list[Callable[[ParameterLookup], None]] = []
        self._gradient_buffers: dict[str, np.ndarray] = {}  # those that are in use

    def record(self, backward: Callable[[ParameterLookup], None]) -> None:
        if self.learns:
            self._steps.append(backward)

    def backward(
        self, features: Tensor, d_features: np.ndarray, gradients: ParameterLookup
    ) -> None:
        """Adds to the parameters' `gradients`, and gives the pass's input its own."""
        features.gradient = self.new_gradient(features)
        features.gradient[:] = d_features
        while self._steps:
            self._steps.pop()(gradients)

    def buffer(self, name: str, layer: int | None, shape: tuple[int, ...]) -> np.ndarray:
        """The backward pass needs every layer's values. Otherwise all layers share a buffer."""
        if self.learns:
            name = f"{name} {layer}"
        return self._workspace(name, *shape)

    def new_gradient(self, tensor: Tensor) -> np.ndarray:
        """Returns a free buffer of the tensor's shape. Few are in use at once."""
        names = (f"gradient {number} of width {tensor.values.shape[1]}" for number in count())
        name = next(name for name in names if name not in self._gradient_buffers)
        self._gradient_buffers[name] = self._workspace(name, *tensor.values.shape)
        return self._gradient_buffers[name]

    def release(self, gradient: np.ndarray) -> None:
        buffers = self._gradient_buffers
        del buffers[next(name for name in buffers if buffers[name] is gradient)]
