"""BERT on the kernels: the Transformer's body, and the small heads that read its features."""

from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Precision
from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import add_rows, take_rows
from lmbucket.models.bert.config import PAIR_HEADS
from lmbucket.models.bert.runner import NOTHING, Encoded, Places, Rows
from lmbucket.models.transformer.packed_body import (
    POSITIONS,
    SEGMENTS,
    WORDS,
    PackedTransformerBody,
)
from lmbucket.models.transformer.spec import Part

_TRANSFORM = Part("head_transform")
_NORM = Part("head_norm")
_POOLER = Part("pooler")
# A pair's logit is the sum of a head's outputs times these. The next-sentence head has two, for
# "follows" and "does not".
_SIGNS = {"next_sentence": [-1, 1]} | {head: [1] for head in PAIR_HEADS}


class PackedEncoderBody(PackedTransformerBody):
    def __init__(self, block: Any, ctx: mx.Context, precision: Precision, *, trains: bool) -> None:
        super().__init__(block, ctx, precision, trains=trains)
        self._transform = Linear(precision, self._scratch)
        self._norm = LayerNorm(block.config.layer_norm_eps)
        self._pooler = Linear()
        self._pair_heads = {head: Linear() for head in block.config.offered_heads if head in _SIGNS}

    def _load(self) -> None:
        super()._load()
        self._transform.set_weights(*self._values(self._parts[_TRANSFORM]))
        self._norm_weights = self._values(self._parts[_NORM])
        if self._block.config.has_pooler:
            self._pooler.set_weights(*self._values(self._parts[_POOLER]))
        for head, linear in self._pair_heads.items():
            linear.set_weights(*self._values(self._parts[Part(head)]))

    def encode(
        self, rows: Rows, words: Places | None = None, pair_head: str = "", seed: int | None = None
    ) -> Encoded:
        self._block.require_fit(rows.ids)
        places = np.nonzero(np.arange(rows.ids.shape[1]) < rows.lengths[:, None])
        lookups = {
            WORDS: rows.ids[places].astype(np.int32),
            POSITIONS: places[1].astype(np.int32),
            SEGMENTS: rows.segments[places].astype(np.int32),
        }
        # Only the masked tokens and each row's first are read, so the last layer computes no more.
        starts = starts_of(rows.lengths)[:-1]
        masked_tokens = starts[words[0]] + words[1] if words else starts[:0]
        first_tokens = starts if pair_head else starts[:0]
        output_tokens, output_rows = np.unique(
            np.append(masked_tokens, first_tokens), return_inverse=True
        )
        output_rows = output_rows.astype(np.int32)
        self._masked_rows, self._first_rows = np.split(output_rows, [len(masked_tokens)])
        features = self._forward(lookups, rows.lengths, output_tokens, seed)
        self._features_shape = features.shape
        return Encoded(
            self._word_features(features) if words else None,
            self._pair_logits(features, pair_head) if pair_head else NOTHING,
        )

    def backward(
        self, d_word_features: np.ndarray | None, d_pair_logits: np.ndarray | None
    ) -> None:
        d_features = np.zeros(self._features_shape, np.float32)
        if d_word_features is not None:
            add_rows(d_features, self._masked_rows, self._word_features_backward(d_word_features))
        if d_pair_logits is not None:
            add_rows(d_features, self._first_rows, self._pair_logits_backward(d_pair_logits))
        self._backward(d_features)

    def _word_features(self, features: np.ndarray) -> np.ndarray:
        """The masked-word head up to its decoder: a linear layer, an activation and a norm."""
        workspace, shape = self._workspace, (len(self._masked_rows), self._width)
        self._masked = take_rows(features, self._masked_rows, workspace("masked", *shape))
        self._slopes = workspace("slopes", *shape)
        activation = self._block.config.head_activation or "gelu"
        inner = workspace("inner", *shape)
        self._transform.forward(self._masked, inner, activation, self._slopes)
        return self._norm.forward(inner, None, self._norm_weights, workspace("words", *shape))

    def _word_features_backward(self, gradient: np.ndarray) -> np.ndarray:
        """Returns the masked tokens' gradient. `gradient` is overwritten on the way."""
        self._norm.backward(gradient, None, gradient, gradient, self._gradients(self._parts[_NORM]))
        gradient *= self._slopes
        d_weight, d_bias = self._gradients(self._parts[_TRANSFORM])
        self._transform.weight_gradient(self._masked, gradient, d_weight, d_bias)
        return self._transform.input_gradient(
            gradient, self._workspace("d_masked", *gradient.shape)
        )

    def _pair_logits(self, features: np.ndarray, head: str) -> np.ndarray:
        self._pair_head = head
        self._firsts = self._pooled = features[self._first_rows]
        if self._block.config.has_pooler:
            self._pooled = self._pooler.forward(self._firsts, np.empty_like(self._firsts), "tanh")
        self._signs = np.array(_SIGNS[head], np.float32)
        outputs = self._workspace("outputs", len(self._pooled), len(self._signs))
        self._pair_heads[head].forward(self._pooled, outputs)
        return (outputs * self._signs).sum(axis=1)

    def _pair_logits_backward(self, d_logits: np.ndarray) -> np.ndarray:
        """Returns the gradient of each row's first token."""
        linear = self._pair_heads[self._pair_head]
        d_outputs = d_logits.astype(np.float32)[:, None] * self._signs
        d_weight, d_bias = self._gradients(self._parts[Part(self._pair_head)])
        linear.weight_gradient(self._pooled, d_outputs, d_weight, d_bias)
        d_pooled = linear.input_gradient(d_outputs, np.empty_like(self._pooled))
        if not self._block.config.has_pooler:
            return d_pooled
        d_pooled *= 1 - self._pooled**2  # through tanh
        d_weight, d_bias = self._gradients(self._parts[_POOLER])
        self._pooler.weight_gradient(self._firsts, d_pooled, d_weight, d_bias)
        return self._pooler.input_gradient(d_pooled, np.empty_like(d_pooled))
