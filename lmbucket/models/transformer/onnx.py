"""A Transformer's operations as nodes of an ONNX graph. Features are (batch, time, width)."""

import numpy as np

from lmbucket.models.onnx_graph import FLOAT, Graph
from lmbucket.models.transformer.activations import ACTIVATIONS
from lmbucket.models.transformer.block import TransformerBlock
from lmbucket.models.transformer.spec import HEAD_NORMS, PROJECTIONS, Part, run_layers
from lmbucket.models.weights import Parameter, weights_of


class OnnxOperations:
    """Values are the names of the graph's tensors."""

    def __init__(self, graph: Graph, block: TransformerBlock) -> None:
        self._graph = graph
        self._spec = block.spec
        self._max_length = block.config.max_length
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
        if Part("position_embedding") in self._parts:
            embedded = op("Add", embedded, self._lookup("position_embedding", positions))
        if self._spec.rotary_frequencies:
            # By a lookup, so that a text which is too long fails, as with a table of positions.
            known = op("Gather", op("Range", 0, self._max_length, 1), positions)
            times = op("Reshape", op("Cast", known, to=FLOAT), [-1, 1, 1])
            angles = op("Mul", times, np.array(self._spec.rotary_frequencies, np.float32))
            self._cosines = op("Mul", op("Cos", angles), np.float32(self._spec.rotary_scale))
            self._sines = op("Mul", op("Sin", angles), np.float32(self._spec.rotary_scale))
        return run_layers(self, self._spec, embedded)

    def logits(self, features: str) -> str:
        weight, *bias = self._parts[Part("decoder")]
        return self._graph.decode(features, self._constant(weight), *map(self._weights.read, bias))

    def linear(self, inputs: str, part: Part, activation: str | None = None) -> str:
        outputs = self._graph.dense(inputs, *map(self._weights.read, self._parts[part]))
        if activation is None:
            return outputs
        return self._graph.apply(ACTIVATIONS[activation].formula, outputs)

    def gated_linear(self, inputs: str, part: Part, gate: str) -> str:
        return self._graph.op("Mul", self.linear(inputs, part), gate)

    def norm(self, inputs: str, part: Part) -> str:
        if self._spec.rms_norm:
            return self._rms_norm(inputs, part)
        gamma, beta = map(self._weights.read, self._parts[part])
        return self._graph.op("LayerNormalization", inputs, gamma, beta, epsilon=self._spec.epsilon)

    def dropout(self, inputs: str, rate: float) -> str:
        return inputs

    def add(self, residual: str, branch: str) -> str:
        return self._graph.op("Add", residual, branch)

    def self_attention(self, inputs: str, layer: int) -> str:
        op = self._graph.op
        queries, keys, values = (self._heads(inputs, Part(name, layer)) for name in PROJECTIONS)
        queries = op("Transpose", queries, perm=[0, 2, 1, 3])  # (batch, heads, time, head width)
        keys = op("Transpose", keys, perm=[0, 2, 3, 1])
        values = op("Transpose", values, perm=[0, 2, 1, 3])
        scale = np.float32(self._spec.head_width**-0.5)
        scores = op("Mul", op("MatMul", queries, keys), scale)
        weights = op("Softmax", op("Add", scores, self._attention_bias), axis=-1)
        attended = op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return op("Reshape", attended, [0, 0, -1])

    def _heads(self, inputs: str, part: Part) -> str:
        """Returns a projection as (batch, time, heads, head width), ready for attention."""
        op, spec = self._graph.op, self._spec
        heads = op("Reshape", self.linear(inputs, part), [0, 0, -1, spec.head_width])
        if spec.qk_norm and part.name != "value":
            heads = self._rms_norm(heads, Part(HEAD_NORMS[part.name], part.layer))
        if spec.rotary_frequencies and part.name != "value":
            heads = self._rotated(heads)
        if spec.group > 1 and part.name != "query":
            heads = op("Gather", heads, np.arange(spec.heads) // spec.group, axis=2)
        return heads

    def _rotated(self, heads: str) -> str:
        op, pairs = self._graph.op, len(self._spec.rotary_frequencies)
        unturned = self._spec.head_width - 2 * pairs
        sizes = [pairs, pairs, unturned] if unturned else [pairs, pairs]
        first, second, *rest = self._graph.ops("Split", len(sizes), heads, sizes, axis=3)
        new_first = op("Sub", op("Mul", first, self._cosines), op("Mul", second, self._sines))
        new_second = op("Add", op("Mul", second, self._cosines), op("Mul", first, self._sines))
        return op("Concat", new_first, new_second, *rest, axis=3)

    def _rms_norm(self, inputs: str, part: Part) -> str:
        op, (gamma,) = self._graph.op, self._parts[part]
        mean_square = op("ReduceMean", op("Mul", inputs, inputs), axes=[-1])
        rms = op("Sqrt", op("Add", mean_square, np.float32(self._spec.epsilon)))
        return op("Mul", op("Div", inputs, rms), self._weights.read(gamma))

    def _lookup(self, table: str, ids: str) -> str:
        return self._graph.op("Gather", self._constant(self._parts[Part(table)][0]), ids)

    def _constant(self, parameter: Parameter) -> str:
        if parameter not in self._constants:
            self._constants[parameter] = self._graph.constant(self._weights.read(parameter))
        return self._constants[parameter]
