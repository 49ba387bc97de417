"""A Transformer's operations as nodes of an ONNX graph. Features are (batch, time, width)."""

import numpy as np

from lmbucket.models.onnx_graph import FLOAT, Graph
from lmbucket.models.transformer.activations import ACTIVATIONS
from lmbucket.models.transformer.block import TransformerBlock
from lmbucket.models.transformer.spec import PROJECTIONS, Part, run_layers
from lmbucket.models.weights import Parameter, weights_of


class OnnxOperations:
    """Values are the names of the graph's tensors."""

    def __init__(self, graph: Graph, block: TransformerBlock) -> None:
        self._graph = graph
        self._spec = block.spec
        self._parts = block.parts()
        self._weights = weights_of(block)
        self._constants: dict[Parameter, str] = {}  # so that a tied matrix is stored once

    def transform(self, ids: str, segments: str | None = None, lengths: str | None = None) -> str:
        """Returns the final features of (batch, time) ids. An encoder needs its rows' `lengths`."""
        op = self._graph.op
        positions = op("Range", 0, op("Gather", op("Shape", ids), 1), 1)
        if self._spec.causal:
            is_hidden = op("Greater", positions, op("Reshape", positions, [-1, 1]))
        else:
            is_hidden = op("GreaterOrEqual", positions, op("Reshape", lengths, [-1, 1, 1, 1]))
        self._attention_bias = op("Mul", op("Cast", is_hidden, to=FLOAT), np.float32(-1e18))
        embedded = self._lookup("word_embedding", ids)
        if segments:
            embedded = op("Add", embedded, self._lookup("segment_embedding", segments))
        embedded = op("Add", embedded, self._lookup("position_embedding", positions))
        return run_layers(self, self._spec, embedded)

    def logits(self, features: str) -> str:
        weight, *bias = self._parts[Part("decoder")]
        return self._graph.decode(features, self._constant(weight), *map(self._weights.read, bias))

    def linear(self, inputs: str, part: Part, activation: str | None = None) -> str:
        weight, bias = map(self._weights.read, self._parts[part])
        outputs = self._graph.dense(inputs, weight, bias)
        if activation is None:
            return outputs
        return self._graph.apply(ACTIVATIONS[activation].formula, outputs)

    def norm(self, inputs: str, part: Part) -> str:
        gamma, beta = map(self._weights.read, self._parts[part])
        return self._graph.op("LayerNormalization", inputs, gamma, beta, epsilon=self._spec.epsilon)

    def dropout(self, inputs: str, rate: float) -> str:
        return inputs

    def add(self, residual: str, branch: str) -> str:
        return self._graph.op("Add", residual, branch)

    def self_attention(self, inputs: str, layer: int) -> str:
        op, heads = self._graph.op, self._spec.heads
        queries, keys, values = (
            op("Reshape", self.linear(inputs, Part(name, layer)), [0, 0, heads, -1])
            for name in PROJECTIONS
        )
        queries = op("Transpose", queries, perm=[0, 2, 1, 3])  # (batch, heads, time, head width)
        keys = op("Transpose", keys, perm=[0, 2, 3, 1])
        values = op("Transpose", values, perm=[0, 2, 1, 3])
        scale = np.float32((heads / self._spec.width) ** 0.5)
        scores = op("Mul", op("MatMul", queries, keys), scale)
        weights = op("Softmax", op("Add", scores, self._attention_bias), axis=-1)
        attended = op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return op("Reshape", attended, [0, 0, -1])

    def _lookup(self, table: str, ids: str) -> str:
        return self._graph.op("Gather", self._constant(self._parts[Part(table)][0]), ids)

    def _constant(self, parameter: Parameter) -> str:
        if parameter not in self._constants:
            self._constants[parameter] = self._graph.constant(self._weights.read(parameter))
        return self._constants[parameter]
