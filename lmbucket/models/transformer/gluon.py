"""A causal Transformer's operations in MXNet's own operators, on arrays or on symbols.

This is the twin of the kernels, and what runs on a GPU. Features are (batch, time, width).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.symbols import operators_for
from lmbucket.models.transformer.activations import ACTIVATIONS
from lmbucket.models.transformer.spec import HEAD_NORMS, Part, TransformerSpec

# Takes a layer's number and its new (batch, time, 2 * key width) keys and values. Returns all of
# the layer's keys and values, with those of earlier calls first.
ExtendCache = Callable[[int, Any], Any]


class RMSNorm(mx.gluon.HybridBlock):
    def __init__(self, epsilon: float, in_channels: int) -> None:
        super().__init__()
        self._epsilon = epsilon
        with self.name_scope():
            self.gamma = self.params.get("gamma", shape=(in_channels,), init="ones")

    def hybrid_forward(self, F: Any, inputs: Any, gamma: Any) -> Any:
        mean_square = inputs.square().mean(axis=-1, keepdims=True)
        return F.broadcast_mul(
            F.broadcast_mul(inputs, (mean_square + self._epsilon).rsqrt()), gamma
        )


class GluonOperations:
    """`child` gives a part's Dense or norm. `positions` are (batch or 1, time).

    With a `query_block`, attention takes so many queries at a time. That is for arrays alone.
    """

    def __init__(
        self,
        spec: TransformerSpec,
        child: Callable[[Part], mx.gluon.Block],
        positions: Any,
        extend_cache: ExtendCache,
        query_block: int | None = None,
    ) -> None:
        self._spec = spec
        self._child = child
        self._positions = positions
        self._extend_cache = extend_cache
        self._query_block = query_block
        self._F = operators_for(positions)
        if spec.rotary_frequencies:
            times = positions.astype("float32").reshape((0, 0, 1, 1))
            by_pair = [times * frequency for frequency in spec.rotary_frequencies]
            angles = self._F.concat(*by_pair, dim=3)
            self._cosines = angles.cos() * spec.rotary_scale
            self._sines = angles.sin() * spec.rotary_scale

    def linear(self, inputs: Any, part: Part, activation: str | None = None) -> Any:
        outputs = self._child(part)(inputs)
        return ACTIVATIONS[activation].formula(self._F, outputs) if activation else outputs

    def gated_linear(self, inputs: Any, part: Part, gate: Any) -> Any:
        return self.linear(inputs, part) * gate

    def norm(self, inputs: Any, part: Part) -> Any:
        return self._child(part)(inputs)

    def dropout(self, inputs: Any, rate: float) -> Any:
        if not rate:
            return inputs
        return self._F.Dropout(inputs, p=rate, cudnn_off=True)  # cuDNN's ignores reseeding

    def add(self, residual: Any, branch: Any) -> Any:
        return residual + branch

    def self_attention(self, inputs: Any, layer: int) -> Any:
        F, spec = self._F, self._spec
        new_keys = self._turned(inputs, Part("key", layer))
        new_values = self.linear(inputs, Part("value", layer))
        cached = self._extend_cache(layer, F.concat(new_keys, new_values, dim=2))
        keys, values = F.split(cached, num_outputs=2, axis=2)
        queries = self._split_heads(self._turned(inputs, Part("query", layer)), 1)
        queries = queries * (1 / spec.head_width) ** 0.5
        keys, values = self._split_heads(keys, spec.group), self._split_heads(values, spec.group)
        key_positions = F.contrib.arange_like(cached, axis=1).reshape((1, 1, 1, -1))
        size = self._query_block
        if size is None or queries.shape[1] <= size:
            return self._attend(queries, self._positions, keys, values, key_positions)
        blocks = []
        for start in range(0, queries.shape[1], size):
            times = np.s_[:, start : start + size]
            block = self._attend(
                queries[times], self._positions[times], keys, values, key_positions
            )
            block.wait_to_read()  # or the queue would hold all blocks' weights at once
            blocks.append(block)
        return F.concat(*blocks, dim=1)

    def _attend(
        self, queries: Any, positions: Any, keys: Any, values: Any, key_positions: Any
    ) -> Any:
        # In MXNet's reshape, 0 keeps an axis, -3 merges two, and -4 splits one into the next two.
        F, heads = self._F, self._spec.heads
        scores = F.batch_dot(queries, keys, transpose_b=True)
        scores = scores.reshape((-4, -1, heads, 0, 0))  # (batch, heads, queries, keys)
        query_positions = positions.astype("float32").reshape((0, 1, -1, 1))
        is_later = F.broadcast_greater(key_positions, query_positions)
        weights = F.broadcast_sub(scores, is_later * 1e18).softmax()
        weights = self.dropout(weights, self._spec.attention_dropout).reshape((-3, 0, 0))
        attended = F.batch_dot(weights, values)
        return attended.reshape((-4, -1, heads, 0, 0)).swapaxes(1, 2).reshape((0, 0, -3))

    def _turned(self, inputs: Any, part: Part) -> Any:
        """Returns the queries or keys, after any norm and rotation."""
        F, spec, projected = self._F, self._spec, self.linear(inputs, part)
        pairs = len(spec.rotary_frequencies)
        if not pairs and not spec.qk_norm:
            return projected
        heads = projected.reshape((0, 0, -1, spec.head_width))
        if spec.qk_norm:
            heads = self.norm(heads, Part(HEAD_NORMS[part.name], part.layer))
        if pairs:
            first = heads.slice_axis(axis=3, begin=0, end=pairs)
            second = heads.slice_axis(axis=3, begin=pairs, end=2 * pairs)
            pieces = [
                F.broadcast_mul(first, self._cosines) - F.broadcast_mul(second, self._sines),
                F.broadcast_mul(second, self._cosines) + F.broadcast_mul(first, self._sines),
            ]
            if 2 * pairs < spec.head_width:
                pieces.append(heads.slice_axis(axis=3, begin=2 * pairs, end=spec.head_width))
            heads = F.concat(*pieces, dim=3)
        return heads.reshape((0, 0, -3))

    def _split_heads(self, features: Any, copies: int) -> Any:
        """(batch, time, width) to (batch * heads, time, head width), each head `copies` times."""
        heads = features.reshape((0, 0, self._spec.heads // copies, -1)).swapaxes(1, 2)
        if copies > 1:
            heads = heads.repeat(repeats=copies, axis=1)
        return heads.reshape((-3, 0, 0))
