"""The output layer and its loss in C, on NumPy arrays. Its twin is in output_layer.py."""

import math
from typing import NamedTuple

import numpy as np

from lmbucket.files.tensors import StoredArray
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.native import (
    LINE_FLOATS,
    PRECISIONS,
    Pair,
    Precision,
    Workspace,
    address,
    new_struct,
)
from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import add_rows, dot_rows, take_rows
from lmbucket.threads import thread_count

BLOCK_TOKENS = 1536
BLOCK_LOGITS = 16 << 20
FEWEST_TOKENS = 256  # below this, each block's pass over the weights' gradient costs too much


class _LogitGradient(NamedTuple):
    """Row t is `factors[t] * exponentials[t]`, but `at_labels[t]` at its label, if given."""

    exponentials: np.ndarray
    factors: np.ndarray
    at_labels: np.ndarray | None


def _columns_of(layer: Linear, labels: np.ndarray) -> np.ndarray:
    """Returns where the labels stand among a layer's words, which may be a sample."""
    return labels if layer.ids is None else np.searchsorted(layer.ids, labels).astype(np.int32)


def token_blocks(tokens: int, words: int) -> list[slice]:
    """Returns even blocks, with few enough tokens in each that their logits take bounded memory."""
    max_tokens = min(BLOCK_TOKENS, max(FEWEST_TOKENS, BLOCK_LOGITS // words))
    count = math.ceil(tokens / max_tokens)
    return [slice(tokens * n // count, tokens * (n + 1) // count) for n in range(count)]


class FusedSoftmax:
    """Call `set_weights` first, and again whenever the weights have changed."""

    def __init__(self, precision: Precision = "float32") -> None:
        self._traits = PRECISIONS[precision]
        self._full = Linear(precision)
        self._sampled = Linear(precision)
        self._space = Workspace()

    def set_weights(self, weight: np.ndarray, bias: np.ndarray) -> "FusedSoftmax":
        self._bias = bias
        self._full.set_weights(weight, bias)
        return self

    def set_packed_weights(self, weight: np.ndarray | StoredArray, bias: np.ndarray) -> None:
        """For scoring alone, which needs no plain copy of the weight."""
        self._full.set_packed_weights(weight, bias)

    def embeddings(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Returns the weight's rows in `out`, for a model that ties the two."""
        return self._full.rows(ids, out)

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Returns a new (rows, words) array."""
        logits = np.empty((len(features), self._full.shape[0]), np.float32)
        return self._full.forward(features, logits)

    def score(self, features: np.ndarray, labels: np.ndarray) -> Pair:
        """Returns each token's loss, and whether its label had the top logit."""
        losses = np.empty(len(labels), np.float32)
        hits = np.empty(len(labels), np.bool_)
        for block in token_blocks(len(labels), self._full.shape[0]):
            losses[block], hits[block] = self._forward(self._full, features[block], labels[block])
        return losses, hits

    def learn(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        gradients: Pair,
        scale: float,
        candidates: Candidates | None = None,
        *,
        add: bool = True,
    ) -> Pair:
        """Adds to the weight's and the bias's `gradients`. Returns each token's loss, and the
        features' gradient (a buffer). Without `add`, the weight's gradient is overwritten."""
        if candidates is None:
            return self._learn(self._full, features, labels, gradients, scale, add=add)
        ids = candidates.ids
        layer = self._sampled.set_weights(
            self._full.weight, self._bias[ids] + candidates.corrections, ids
        )
        d_weight = self._space("d_weight", *layer.shape)
        d_bias = np.zeros(len(ids), np.float32)
        losses, d_features = self._learn(
            layer, features, labels, (d_weight, d_bias), scale, add=False
        )
        add_rows(gradients[0], ids, d_weight)
        gradients[1][ids] += d_bias
        return losses, d_features

    def _learn(
        self,
        layer: Linear,
        features: np.ndarray,
        labels: np.ndarray,
        gradients: Pair,
        scale: float,
        *,
        add: bool,
    ) -> Pair:
        """Does what `learn` does, where `gradients` have a row for each of the layer's words."""
        words = layer.shape[0]
        d_weight, d_bias = gradients
        losses = np.empty(len(labels), np.float32)
        d_features = self._space("d_features", *features.shape)
        for block in token_blocks(len(labels), words):
            inputs, d_inputs = features[block], d_features[block]
            gradient = self._logit_gradient_buffers(len(inputs), words)
            losses[block], _ = self._forward(layer, inputs, labels[block], gradient, scale)
            d_logits, factors = gradient.exponentials[:, :words], gradient.factors
            adds = add or block.start > 0
            layer.weight_gradient(inputs, d_logits, d_weight, d_bias, scales=factors, add=adds)
            layer.input_gradient(d_logits, d_inputs)
            d_inputs *= factors[:, None]
            if gradient.at_labels is not None:
                self._add_label_terms(
                    layer, inputs, labels[block], gradient.at_labels, d_inputs, gradients
                )
        return losses, d_features

    def _logit_gradient_buffers(self, tokens: int, words: int) -> _LogitGradient:
        lines = math.ceil(words / LINE_FLOATS) | 1  # odd, so that rows fall in different cache sets
        return _LogitGradient(
            exponentials=self._space("exponentials", tokens, lines * LINE_FLOATS),
            factors=self._space("factors", tokens),
            at_labels=self._space("at labels", tokens) if self._traits.is_quantized else None,
        )

    def _add_label_terms(
        self,
        layer: Linear,
        features: np.ndarray,
        labels: np.ndarray,
        d_label_logits: np.ndarray,
        d_features: np.ndarray,
        gradients: Pair,
    ) -> None:
        """Adds the part of the three gradients that comes through the labels' logits, in
        float32."""
        d_weight, d_bias = gradients
        labels = np.ascontiguousarray(labels, np.int32)
        columns = _columns_of(layer, labels)
        factors = d_label_logits[:, None]
        terms = take_rows(layer.weight, labels, self._space("label rows", *features.shape))
        d_features += np.multiply(terms, factors, out=terms)
        add_rows(d_weight, columns, np.multiply(features, factors, out=terms))
        add_rows(d_bias[:, None], columns, factors)

    def _label_products(
        self, layer: Linear, features: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Returns each token's logit for its label, without the bias."""
        if layer.weight.size:
            return dot_rows(layer.weight, labels, features)
        unpacked = layer.rows(labels, self._space("label rows", *features.shape))
        return dot_rows(unpacked, np.arange(len(labels), dtype=np.int32), features)

    def _forward(
        self,
        layer: Linear,
        features: np.ndarray,
        labels: np.ndarray,
        gradient: _LogitGradient | None = None,
        scale: float = 0.0,
    ) -> Pair:
        """Returns one block's losses and hits, and fills in any `gradient`."""
        assert layer.bias is not None
        tokens = len(labels)
        labels = np.ascontiguousarray(labels, np.int32)
        label_logits = self._label_products(layer, features, labels)
        columns = _columns_of(layer, labels)
        label_logits += layer.bias.take(columns)
        losses = np.empty(tokens, np.float32)
        hits = np.empty(tokens, np.bool_)
        weight = layer.packed(transposed=True)
        scratch = self._space("scratch", weight.kernels.output_scratch_size(weight.address, tokens))
        learning_fields = {}
        if gradient is not None:
            learning_fields = {
                "exponentials": address(gradient.exponentials),
                "factors": address(gradient.factors),
                "label_gradients": address(gradient.at_labels),
                "stride": gradient.exponentials.shape[1],
                "scale": scale,
            }
        job = new_struct(
            "output_block",
            tokens=tokens,
            features=address(features),
            labels=address(columns),
            label_logits=address(label_logits),
            weight=weight.address,
            bias=address(layer.bias),
            losses=address(losses),
            hits=address(hits),
            scratch=address(scratch),
            **learning_fields,
        )
        weight.kernels.output_layer(thread_count(), job)
        return losses, hits
