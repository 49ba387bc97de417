"""The LayerNorm operator, along the last axis."""

import numpy as np

from lmbucket.kernels import layer_norm
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.swaps.site import NotSwapped, Site


class LayerNorm:
    def __init__(self, site: Site) -> None:
        node = site.node
        self.inputs = self.float_inputs = node.inputs
        self._output = site.number, 0
        self._shape = site.shapes[self.inputs[0]]
        self._epsilon = node.setting("eps", 1e-5)
        if (node.setting("axis", -1) + 1) % len(self._shape):
            raise NotSwapped("it is not along the last axis")
        if node.setting("output_mean_var"):
            raise NotSwapped("the kernels have no output_mean_var")

    def forward(self, flow: Flow) -> None:
        data, gamma, beta = map(flow.array, self.inputs)
        rows = data.reshape(-1, self._shape[-1])
        kernel = flow.saved[self] = layer_norm.LayerNorm(self._epsilon)
        # Without dropout or a residual, the kernel leaves its input as it is.
        out = kernel.forward(rows, None, (gamma, beta), np.empty_like(rows))
        flow.values[self._output] = out.reshape(self._shape)

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient(self._output)
        if d_output is None:
            return
        data, gamma, beta = self.inputs
        d_rows = np.ascontiguousarray(d_output).reshape(-1, self._shape[-1])
        d_data = np.empty_like(d_rows)
        gradients = flow.gradient(gamma), flow.gradient(beta)
        flow.saved.pop(self).backward(d_rows, None, d_data, d_data, gradients)
        flow.add(data, d_data.reshape(self._shape))
