"""The Convolution operator over one axis, as one matrix product.

Every position is multiplied by all the taps of all the filters. An output is then the sum of each
tap's product at the position under that tap, so no window is ever copied.
"""

import numpy as np

from lmbucket.kernels.product import Linear
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.indexing import as_tuple
from lmbucket.models.graphs.swaps.site import NotSwapped, Site


class Convolution:
    def __init__(self, site: Site) -> None:
        node = site.node
        self.inputs = self.float_inputs = node.inputs
        self._output = site.number, 0
        if len(site.shapes[self.inputs[1]]) != 3 or node.setting("layout") not in (None, "NCW"):
            raise NotSwapped("the kernels have only Conv1D in the layout NCW")
        if node.setting("num_group", 1) != 1:
            raise NotSwapped("the kernels have no groups")
        if as_tuple(node.setting("stride")) not in ((), (1,)):
            raise NotSwapped("the kernels have no strides")
        self._linear = site.kernel(Linear)
        (dilation,) = as_tuple(node.setting("dilate")) or (1,)
        (padding,) = as_tuple(node.setting("pad")) or (0,)
        self._filters, self._channels, self._taps = site.shapes[self.inputs[1]]
        self._rows, _, self._steps = site.shapes[self.inputs[0]]
        self._output_steps = site.shapes[self._output][2]
        # For each tap that ever lies on the text: the outputs where it does, and their positions.
        self._spans: list[tuple[int, slice, slice]] = []
        for tap in range(self._taps):
            shift = tap * dilation - padding
            first, end = max(0, -shift), min(self._output_steps, self._steps - shift)
            if first < end:
                self._spans.append((tap, slice(first, end), slice(first + shift, end + shift)))

    def forward(self, flow: Flow) -> None:
        data, weight, *bias = map(flow.view, self.inputs)
        tokens = np.ascontiguousarray(data.swapaxes(1, 2)).reshape(-1, self._channels)
        by_tap = np.ascontiguousarray(weight.transpose(2, 0, 1)).reshape(-1, self._channels)
        products = np.empty((self._rows, self._steps, self._taps, self._filters), np.float32)
        self._linear.set_weights(by_tap).forward(tokens, products.reshape(len(tokens), -1))
        out = np.empty((self._rows, self._output_steps, self._filters), np.float32)
        out[:] = bias[0] if bias else 0
        for tap, outputs, positions in self._spans:
            out[:, outputs] += products[:, positions, tap]
        flow.values[self._output] = out.swapaxes(1, 2)
        flow.saved[self] = tokens

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient(self._output)
        if d_output is None:
            return
        data, weight, *bias = self.inputs
        tokens = flow.saved.pop(self)
        d_output = np.ascontiguousarray(d_output.swapaxes(1, 2))
        d_products = np.zeros((self._rows, self._steps, self._taps, self._filters), np.float32)
        for tap, outputs, positions in self._spans:
            d_products[:, positions, tap] = d_output[:, outputs]
        d_products = d_products.reshape(len(tokens), -1)
        if bias:
            flow.add(bias[0], d_output.sum((0, 1)))
        if weight in flow.learned:
            d_by_tap = np.empty(self._linear.shape, np.float32)
            self._linear.weight_gradient(tokens, d_products, d_by_tap, add=False)
            d_weight = flow.gradient(weight).reshape(-1, self._taps)
            for tap, d_tap in enumerate(d_by_tap.reshape(self._taps, -1)):
                d_weight[:, tap] += d_tap  # NumPy is slow along so short an axis as the taps'
        if data in flow.learned:
            d_tokens = self._linear.input_gradient(d_products, np.empty_like(tokens))
            flow.add(data, d_tokens.reshape(self._rows, self._steps, -1).swapaxes(1, 2))
