"""A causal Transformer's operations in MXNet's own operators, on arrays or on symbols.

This is the twin of the kernels, and what runs on a GPU. Features are (batch, time, width).
"""

from collections.abc import Callable
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.symbols import operators_for
from lmbucket.models.transformer.activations import ACTIVATIONS
from lmbucket.models.transformer.spec import Part, TransformerSpec

# Takes a layer's number and its new (batch, time, 2 * width) keys and values. Returns all of the
# layer's keys and values, with those of earlier calls first.
ExtendCache = Callable[[int, Any], Any]


class GluonOperations:
    """`child` gives a part's Dense or LayerNorm block. `positions` are (batch or 1, time)."""

    def __init__(
        self,
        spec: TransformerSpec,
        child: Callable[[Part], mx.gluon.Block],
        positions: Any,
        extend_cache: ExtendCache,
    ) -> None:
        self._spec = spec
        self._child = child
        self._positions = positions
        self._extend_cache = extend_cache
        self._F = operators_for(positions)

    def linear(self, inputs: Any, part: Part, activation: str | None = None) -> Any:
        outputs = self._child(part)(inputs)
        return ACTIVATIONS[activation].formula(self._F, outputs) if activation else outputs

    def norm(self, inputs: Any, part: Part) -> Any:
        return self._child(part)(inputs)

    def dropout(self, inputs: Any, rate: float) -> Any:
        if not rate:
            return inputs
        return self._F.Dropout(inputs, p=rate, cudnn_off=True)  # cuDNN's ignores reseeding

    def add(self, residual: Any, branch: Any) -> Any:
        return residual + branch

    def self_attention(self, inputs: Any, layer: int) -> Any:
        # In MXNet's reshape, 0 keeps an axis, -3 merges two, and -4 splits one into the next two.
        F, heads = self._F, self._spec.heads
        new_keys = self.linear(inputs, Part("key", layer))
        new_values = self.linear(inputs, Part("value", layer))
        cached = self._extend_cache(layer, F.concat(new_keys, new_values, dim=2))
        keys, values = F.split(cached, num_outputs=2, axis=2)
        queries = self._split_heads(self.linear(inputs, Part("query", layer)))
        queries = queries * (heads / self._spec.width) ** 0.5
        scores = F.batch_dot(queries, self._split_heads(keys), transpose_b=True)
        scores = scores.reshape((-4, -1, heads, 0, 0))  # (batch, heads, queries, keys)
        key_positions = F.contrib.arange_like(cached, axis=1).reshape((1, 1, 1, -1))
        query_positions = self._positions.astype("float32").reshape((0, 1, -1, 1))
        is_later = F.broadcast_greater(key_positions, query_positions)
        weights = F.broadcast_sub(scores, is_later * 1e18).softmax()
        weights = self.dropout(weights, self._spec.attention_dropout).reshape((-3, 0, 0))
        attended = F.batch_dot(weights, self._split_heads(values))
        return attended.reshape((-4, -1, heads, 0, 0)).swapaxes(1, 2).reshape((0, 0, -3))

    def _split_heads(self, features: Any) -> Any:
        """(batch, time, width) to (batch * heads, time, width / heads)"""
        return features.reshape((0, 0, self._spec.heads, -1)).swapaxes(1, 2).reshape((-3, 0, 0))
