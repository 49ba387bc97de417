"""FullyConnected, anywhere before the output layer."""

from collections.abc import Sequence

import numpy as np

from lmbucket.kernels.product import Linear
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry
from lmbucket.models.graphs.swaps.site import Site, give_weights


class _Layer:
    """One weight and bias in one pass. A cell that is stepped uses them many times.

    The weight is packed once, and its gradient is one product over the rows of all its uses.
    """

    def __init__(self, linear: Linear, parameters: Sequence[Entry]) -> None:
        self.linear = linear
        self._parameters = parameters
        self.uses = 0  # that have not yet gone backward
        self._inputs: list[np.ndarray] = []
        self._d_outputs: list[np.ndarray] = []

    def note_gradient(self, inputs: np.ndarray, d_outputs: np.ndarray) -> None:
        self._inputs.append(inputs)
        self._d_outputs.append(d_outputs)

    def end_use(self, flow: Flow) -> None:
        self.uses -= 1
        is_learned = any(entry in flow.learned for entry in self._parameters)
        if not self.uses and self._inputs and is_learned:
            inputs, d_outputs = _joined(self._inputs), _joined(self._d_outputs)
            self.linear.weight_gradient(inputs, d_outputs, *map(flow.gradient, self._parameters))
            self._inputs, self._d_outputs = [], []


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class Dense:
    """It computes only the wanted rows, and leaves zeros in the others."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.inputs = self.float_inputs = site.node.inputs
        self._data, self._parameters = self.inputs[0], self.inputs[1:]
        self._output = site.number, 0
        self._units, self._width = site.shapes[self._parameters[0]]

    def _layer(self, flow: Flow) -> _Layer:
        key = Dense, self._parameters
        if key not in flow.saved:
            arrays = map(flow.array, self._parameters)
            linear = give_weights(self._site.kernel(Linear), flow, self._parameters, *arrays)
            flow.saved[key] = _Layer(linear, self._parameters)
        return flow.saved[key]

    def forward(self, flow: Flow) -> None:
        layer = self._layer(flow)
        layer.uses += 1
        inputs = flow.array(self._data).reshape(-1, self._width)
        wanted = flow.wanted.get(self._site.number)
        rows = None if wanted is None or wanted.all() else np.flatnonzero(wanted)
        if rows is None:
            out = layer.linear.forward(inputs, np.empty((len(inputs), self._units), np.float32))
        else:
            out = np.zeros((len(inputs), self._units), np.float32)
            inputs = inputs[rows]
            if len(rows):
                computed = np.empty((len(rows), self._units), np.float32)
                out[rows] = layer.linear.forward(inputs, computed)
        flow.values[self._output] = out.reshape(flow.shapes[self._output])
        flow.saved[self] = layer, rows, inputs

    def backward(self, flow: Flow) -> None:
        layer, rows, inputs = flow.saved.pop(self)
        d_outputs = flow.take_gradient(self._output)
        if d_outputs is not None and len(inputs):
            d_outputs = d_outputs.reshape(-1, self._units)
            d_outputs = np.ascontiguousarray(d_outputs if rows is None else d_outputs[rows])
            layer.note_gradient(inputs, d_outputs)
            if self._data in flow.learned:
                d_inputs = layer.linear.input_gradient(d_outputs, np.empty_like(inputs))
                if rows is None:
                    flow.add(self._data, d_inputs.reshape(flow.shapes[self._data]))
                else:
                    flow.gradient(self._data).reshape(-1, self._width)[rows] += d_inputs
        layer.end_use(flow)
