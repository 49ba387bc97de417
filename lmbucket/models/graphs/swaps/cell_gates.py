"""Our own operator for a cell that is called a step at a time: all that follows its products.

Its inputs are the cell's last states, and then the products of its input and of its last output.
Its outputs are the next states. Any further inputs only tell MXNet a shape.
"""

from collections.abc import Sequence
from typing import Any

from lmbucket.kernels.gates import Gates
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import CELL_GATES, own_operator
from lmbucket.models.graphs.swaps.site import NotSwapped, Site
from lmbucket.models.symbols import is_symbol

_STATES = {"lstm": 2, "gru": 1}


def cell_gates_operator(
    cell: str, states: Sequence[Any], i2h: Any, h2h: Any, hidden: int
) -> list[Any]:
    """Applies the operator to symbols, or to arrays that are being recorded."""
    states = [states[number] for number in range(_STATES[cell])]
    inputs = [*states, i2h, h2h]
    if is_symbol(i2h):  # a first state of zeros leaves its number of rows to be worked out
        inputs += [state + i2h.slice_axis(1, 0, hidden) for state in states]
    return own_operator(CELL_GATES, inputs, {"cell": cell})[: len(states)]


class CellGates:
    def __init__(self, site: Site) -> None:
        self._cell = site.node.setting("cell")
        count = _STATES[self._cell]
        self.inputs = self.float_inputs = site.node.inputs[: count + 2]
        self._outputs = [(site.number, output) for output in range(count)]
        shapes = [site.shapes[entry] for entry in self.inputs]
        if len(set(shapes[:count])) > 1 or shapes[-1] != shapes[-2] or len(shapes[0]) != 2:
            raise NotSwapped(f"a cell is given states of the shapes {shapes[:count]}")

    def forward(self, flow: Flow) -> None:
        *states, i2h, h2h = map(flow.view, self.inputs)
        gates = flow.saved[self] = Gates(self._cell, states, i2h, h2h)
        flow.values.update(zip(self._outputs, gates.states, strict=True))

    def backward(self, flow: Flow) -> None:
        d_states = [flow.take_gradient(entry) for entry in self._outputs]
        if any(gradient is not None for gradient in d_states):
            gradients = flow.saved.pop(self).backward(d_states)
            for entry, gradient in zip(self.inputs, gradients, strict=True):
                if gradient is not None:
                    flow.add(entry, gradient)
