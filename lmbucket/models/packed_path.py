"""An LSTM model wholly in C, on packed tokens, reading and writing the block's own arrays."""

import numpy as np

from lmbucket.backend import mx, numpy_view
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.dense import add_rows, drop_out, matrix_product, take_rows
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.lstm import PARAMETERS, PackedLstm, Packing
from lmbucket.kernels.native import Workspace
from lmbucket.models.path import ModelPath, States
from lmbucket.models.recurrent import RecurrentLM


class PackedPath(ModelPath):
    block: RecurrentLM

    def __init__(self, block: RecurrentLM, ctx: mx.Context) -> None:
        super().__init__(block, ctx)
        self._layers = [
            (PackedLstm(), [getattr(layer, f"l0_{name}") for name in PARAMETERS])
            for layer in block.layers
        ]
        self._softmax, self._space = FusedSoftmax(), Workspace()

    def _value(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        return numpy_view(parameter.data(self.ctx))

    def _gradient(self, parameter: mx.gluon.Parameter) -> np.ndarray:
        return numpy_view(parameter.grad(self.ctx))

    def _forward(
        self, packing: Packing, inputs: np.ndarray, states: States | None, rate: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray, States]:
        """The top layer's output, the features (the same, unless projected) and the states."""
        block, ids = self.block, inputs[packing.places]
        embedded = self._space("embedded", len(ids), block.config.embed)
        flow = take_rows(self._value(block.embedding.weight), ids, embedded)  # (tokens, width)
        drop_out(flow, rate, seed)
        last = self.zero_states(len(inputs))
        for depth, (layer, parameters) in enumerate(self._layers):
            own = slice(2 * depth, 2 * depth + 2)
            weights = [self._value(parameter) for parameter in parameters]
            flow, cells = layer.forward(packing, flow, weights, states[own] if states else None)
            for state, values in zip(last[own], (flow, cells), strict=True):
                state[packing.order] = values[packing.last_tokens]
            drop_out(flow, rate, seed + 1 + depth)
        if block.projection is None:
            return flow, flow, last
        features = self._space("features", *embedded.shape)
        return flow, matrix_product(flow, self._value(block.projection.weight).T, features), last

    def _score(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        states: States | None,
        losses: np.ndarray,
    ) -> States:
        packing, decoder = Packing(lengths), self.block.decoder
        _, features, last = self._forward(packing, inputs, states, 0.0, 0)
        layer = self._value(decoder.weight), self._value(decoder.bias)
        losses[packing.places], _ = self._softmax.score(features, layer, labels[packing.places])
        return last

    def learn(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        states: States | None,
        scale: float,
        seed: int,
        candidates: Candidates | None = None,
    ) -> tuple[float, States]:
        block, packing = self.block, Packing(lengths)
        rate, decoder = block.config.dropout, block.decoder
        top, features, last = self._forward(packing, inputs, states, rate, seed)
        layer = self._value(decoder.weight), self._value(decoder.bias)
        gradients = self._gradient(decoder.weight), self._gradient(decoder.bias)
        losses, d_flow = self._softmax.learn(
            features, layer, labels[packing.places], gradients, scale, candidates
        )
        if block.projection is not None:
            weight = block.projection.weight
            matrix_product(d_flow.T, top, self._gradient(weight), add=True)
            d_flow = matrix_product(d_flow, self._value(weight), self._space("d_top", *top.shape))
        for depth, (lstm, parameters) in reversed(list(enumerate(self._layers))):
            drop_out(d_flow, rate, seed + 1 + depth)
            d_flow = lstm.backward(d_flow, [self._gradient(each) for each in parameters])
        drop_out(d_flow, rate, seed)
        ids = inputs[packing.places].astype(np.int32, copy=False)
        add_rows(self._gradient(block.embedding.weight), ids, d_flow)
        return float(losses.sum(dtype=np.float64)), last
