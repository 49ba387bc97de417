"""FullyConnected, anywhere before the output layer."""

import numpy as np

from lmbucket.kernels.product import Linear
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.shared_gradient import SharedGradient
from lmbucket.models.graphs.swaps.site import Site, give_weights


class Dense:
    """It computes only the wanted rows, and leaves zeros in the others.

    A cell that is stepped uses one weight many times. That is packed once in a pass, and its
    gradient is one product over the rows of all its uses.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self.inputs = self.float_inputs = site.node.inputs
        self._data, self._parameters = self.inputs[0], self.inputs[1:]
        self._output = site.number, 0
        self._units, self._width = site.shapes[self._parameters[0]]

    def _layer(self, flow: Flow) -> tuple[Linear, SharedGradient]:
        key = Dense, self._parameters
        if key not in flow.saved:
            arrays = map(flow.array, self._parameters)
            linear = give_weights(self._site.kernel(Linear), flow, self._parameters, *arrays)
            flow.saved[key] = linear, SharedGradient()
        return flow.saved[key]

    def forward(self, flow: Flow) -> None:
        linear, shared = self._layer(flow)
        shared.begin_use()
        inputs = flow.array(self._data).reshape(-1, self._width)
        wanted = flow.wanted.get(self._site.number)
        rows = None if wanted is None or wanted.all() else np.flatnonzero(wanted)
        if rows is None:
            out = linear.forward(inputs, np.empty((len(inputs), self._units), np.float32))
        else:
            out = np.zeros((len(inputs), self._units), np.float32)
            inputs = inputs[rows]
            if len(rows):
                computed = np.empty((len(rows), self._units), np.float32)
                out[rows] = linear.forward(inputs, computed)
        flow.values[self._output] = out.reshape(flow.shapes[self._output])
        flow.saved[self] = rows, inputs

    def backward(self, flow: Flow) -> None:
        linear, shared = self._layer(flow)
        rows, inputs = flow.saved.pop(self)
        d_outputs = flow.take_gradient(self._output)
        if d_outputs is not None and len(inputs):
            d_outputs = d_outputs.reshape(-1, self._units)
            d_outputs = np.ascontiguousarray(d_outputs if rows is None else d_outputs[rows])
            shared.note(inputs, d_outputs)
            if self._data in flow.learned:
                d_inputs = linear.input_gradient(d_outputs, np.empty_like(inputs))
                if rows is None:
                    flow.add(self._data, d_inputs.reshape(flow.shapes[self._data]))
                else:
                    flow.gradient(self._data).reshape(-1, self._width)[rows] += d_inputs
        factors = shared.end_use()
        if factors and any(entry in flow.learned for entry in self._parameters):
            all_inputs, all_d_outputs = factors
            gradients = map(flow.gradient, self._parameters)
            linear.weight_gradient(all_inputs, all_d_outputs, *gradients)
