"""Cheap operators in NumPy, which cost less than waking MXNet's threads for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lmbucket.models.graphs.flow import Flow, Step
from lmbucket.models.graphs.graph import Entry, Node, Shape


class _Formula(NamedTuple):
    """A function of `x`, or of `x` and `y`, and its derivatives. An operator's scalar is `y`."""

    value: Callable[..., np.ndarray]
    # Each input's gradient, from the result's gradient `d`, the result `out` and the inputs.
    gradients: Sequence[Callable[..., np.ndarray]]


_SUM = _Formula(np.add, [lambda d, out, x, y: d, lambda d, out, x, y: d])
_DIFFERENCE = _Formula(np.subtract, [lambda d, out, x, y: d, lambda d, out, x, y: -d])
_PRODUCT = _Formula(np.multiply, [lambda d, out, x, y: d * y, lambda d, out, x, y: d * x])
_FORMULAS = {
    "elemwise_add": _SUM,
    "_plus_scalar": _SUM,
    "elemwise_sub": _DIFFERENCE,
    "_minus_scalar": _DIFFERENCE,
    "elemwise_mul": _PRODUCT,
    "_mul_scalar": _PRODUCT,
    "_div_scalar": _Formula(np.divide, [lambda d, out, x, y: d / y]),
    "tanh": _Formula(np.tanh, [lambda d, out, x: d * (1 - out * out)]),
}
_REARRANGEMENTS = ("Reshape", "Flatten", "expand_dims", "squeeze", "SwapAxis")


class Elementwise:
    """An operator of `_FORMULAS`."""

    def __init__(self, node: Node, number: int) -> None:
        self._inputs = node.inputs
        self._output = number, 0
        self._formula = _FORMULAS[node.op]
        self._scalar = [np.float32(node.attrs["scalar"])] if "scalar" in node.attrs else []

    def _operands(self, flow: Flow) -> list[np.ndarray | np.float32]:
        return [*map(flow.array, self._inputs), *self._scalar]

    def forward(self, flow: Flow) -> None:
        with np.errstate(all="ignore"):  # as MXNet is silent; the loop reports a loss that diverges
            flow.values[self._output] = self._formula.value(*self._operands(flow))

    def backward(self, flow: Flow) -> None:
        if self._output not in flow.gradients:
            return
        d_output = flow.gradients[self._output]
        output = flow.values[self._output]
        operands = self._operands(flow)
        for entry, gradient in zip(self._inputs, self._formula.gradients, strict=False):
            if entry in flow.learned:
                with np.errstate(all="ignore"):
                    flow.add(entry, gradient(d_output, output, *operands))


class Rearrangement:
    """A reshape, or a swap of two axes. Either is undone by doing it again to the old shape."""

    def __init__(self, node: Node, number: int) -> None:
        (self._input,) = node.inputs
        self._output = number, 0
        self._axes: tuple[int, int] | None = None
        if node.op == "SwapAxis":
            self._axes = node.setting("dim1", 0), node.setting("dim2", 0)

    def _rearranged(self, array: np.ndarray, shape: Shape) -> np.ndarray:
        return array.swapaxes(*self._axes).copy() if self._axes else array.reshape(shape)

    def forward(self, flow: Flow) -> None:
        flow.values[self._output] = self._rearranged(
            flow.array(self._input), flow.shapes[self._output]
        )

    def backward(self, flow: Flow) -> None:
        if self._output in flow.gradients:
            flow.add(
                self._input,
                self._rearranged(flow.gradients[self._output], flow.shapes[self._input]),
            )


def numpy_step(node: Node, number: int, types: Mapping[Entry, np.dtype]) -> Step | None:
    """Returns a step that runs this operator in NumPy, or None if it is not a cheap one.

    Arithmetic must be in float32: on other types, NumPy's is not MXNet's.
    """
    if node.op in _REARRANGEMENTS:
        return Rearrangement(node, number)
    if node.op in _FORMULAS and all(types[entry] == np.float32 for entry in node.inputs):
        return Elementwise(node, number)
    return None
