"""The last FullyConnected, on some of its rows: with the softmax and its loss, or without."""

from collections.abc import Callable

import numpy as np

from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.product import Linear
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry
from lmbucket.models.graphs.swaps.site import Site, give_weights


class OutputLayer:
    def __init__(self, site: Site) -> None:
        self.inputs = self.float_inputs = site.node.inputs
        self._softmax = site.kernel(FusedSoftmax)
        self._linear = site.kernel(Linear)
        self._width = site.shapes[self.inputs[1]][1]

    def _layer(self, array_of: Callable[[Entry], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        weight, *bias = map(array_of, self.inputs[1:])
        return weight, bias[0] if bias else np.zeros(len(weight), np.float32)

    def read(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        """Returns the layer's input features for these rows."""
        features = flow.array(self.inputs[0]).reshape(-1, self._width)[rows]
        flow.saved[self] = rows, features
        return features

    def _send_back(self, flow: Flow, d_features: np.ndarray) -> None:
        rows, _ = flow.saved.pop(self)
        flow.gradient(self.inputs[0]).reshape(-1, self._width)[rows] += d_features

    def losses(self, flow: Flow, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray:
        """Returns each row's loss, and adds any gradients of `scale` times their sum."""
        softmax = give_weights(self._softmax, flow, self.inputs[1:], *self._layer(flow.array))
        features = self.read(flow, rows)
        if not flow.learned:
            return softmax.score(features, labels)[0]
        add = flow.uncleared_rows.pop(self.inputs[1], None) is None
        gradients = self._layer(flow.gradient)
        losses, d_features = softmax.learn(features, labels, gradients, scale, add=add)
        self._send_back(flow, d_features)
        return losses

    def outputs(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        linear = give_weights(self._linear, flow, self.inputs[1:], *self._layer(flow.array))
        out = np.empty((len(rows), linear.shape[0]), np.float32)
        return linear.forward(self.read(flow, rows), out)

    def backward(self, flow: Flow, d_outputs: np.ndarray) -> None:
        linear, (_, features) = self._linear, flow.saved[self]
        linear.weight_gradient(features, d_outputs, *self._layer(flow.gradient))
        self._send_back(flow, linear.input_gradient(d_outputs, np.empty_like(features)))
