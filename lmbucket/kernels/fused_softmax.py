"""The output layer and its loss in C, on NumPy arrays. Its twin is in output_layer.py."""

import ctypes
from typing import NamedTuple

import numpy as np

from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.native import (
    COUNT,
    FLOAT,
    POINTER,
    Pair,
    Precision,
    Workspace,
    address,
    fields,
)
from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import add_rows, dot_rows, log_softmax, take_rows
from lmbucket.threads import thread_count

BLOCK_TOKENS = 1536
BLOCK_LOGITS = 16 << 20
FEWEST_TOKENS = 256  # below this, each block's pass over the weights' gradient costs too much


class _Block(ctypes.Structure):
    _fields_ = (
        ("tokens", COUNT),
        *fields(POINTER, "features", "labels", "label_logits", "to_words", "bias"),
        *fields(POINTER, "losses", "hits", "scratch", "exponentials", "factors"),
        ("label_gradients", POINTER),
        ("stride", COUNT),
        ("scale", FLOAT),
    )


class _LogitGradient(NamedTuple):
    """Row t is `factors[t] * exponentials[t]`, but `at_labels[t]` at its label, if given."""

    exponentials: np.ndarray
    factors: np.ndarray
    at_labels: np.ndarray | None


def _columns_of(layer: Linear, labels: np.ndarray) -> np.ndarray:
    """Where the labels stand among a layer's words, which may be a sample."""
    return labels if layer.ids is None else np.searchsorted(layer.ids, labels).astype(np.int32)


def token_blocks(tokens: int, words: int) -> list[slice]:
    """Even blocks, few enough tokens in each that their logits take bounded memory."""
    most = min(BLOCK_TOKENS, max(FEWEST_TOKENS, BLOCK_LOGITS // words))
    count = -(-tokens // most)
    return [slice(tokens * n // count, tokens * (n + 1) // count) for n in range(count)]


class FusedSoftmax:
    """Call `use` first, and again whenever the weights have changed."""

    def __init__(self, precision: Precision = "float32") -> None:
        self._full, self._drawn, self._space = Linear(precision), Linear(precision), Workspace()
        self._precision = precision

    def use(self, weight: np.ndarray, bias: np.ndarray) -> "FusedSoftmax":
        self._bias = bias
        self._full.use(weight, bias)
        return self

    def drop_unpacked(self) -> None:
        """For scoring. bf16 keeps the plain weight too, and takes its embeddings from that."""
        if self._precision == "bf16":
            self._full.packed(transposed=True)
        else:
            self._full.drop_unpacked()

    def embeddings(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The weight's rows, for a model that ties the two."""
        return self._full.rows(ids, out)

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        """A new (rows, words) array."""
        logits = np.empty((len(features), self._full.shape[0]), np.float32)
        return log_softmax(self._full.forward(features, logits))

    def score(self, features: np.ndarray, labels: np.ndarray) -> Pair:
        """Each token's loss, and whether its label had the top logit."""
        losses, hits = np.empty(len(labels), np.float32), np.empty(len(labels), np.bool_)
        for part in token_blocks(len(labels), self._full.shape[0]):
            losses[part], hits[part] = self._forward(self._full, features[part], labels[part])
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
        """Add to the weight's and the bias's `gradients`; return each token's loss, and the
        features' gradient (a buffer). Without `add`, the weight's gradient is overwritten."""
        layer, space, (d_weight, d_bias) = self._full, self._space, gradients
        if candidates is not None:
            ids = candidates.ids
            layer = self._drawn.use(layer.weight, self._bias[ids] + candidates.corrections, ids)
            d_weight, d_bias = space("d_weight", *layer.shape), np.zeros(len(ids), np.float32)
        words = layer.shape[0]
        stride = (-(-words // 16) | 1) * 16  # odd cache lines, so that rows fall in different sets
        losses, d_features = np.empty(len(labels), np.float32), space("d_features", *features.shape)
        for part in token_blocks(len(labels), words):
            inputs, tokens = features[part], part.stop - part.start
            kept = _LogitGradient(
                space("exponentials", tokens, stride),
                space("factors", tokens),
                space("at labels", tokens) if self._precision == "int16" else None,
            )
            losses[part], _ = self._forward(layer, inputs, labels[part], kept, scale)
            d_logits, factors = kept.exponentials[:, :words], kept.factors
            adds = (add and candidates is None) or part.start > 0
            layer.weight_gradient(inputs, d_logits, d_weight, d_bias, scales=factors, add=adds)
            layer.input_gradient(d_logits, d_features[part])[:] *= factors[:, None]
            if kept.at_labels is not None:
                gradients_to = d_features[part], d_weight, d_bias
                self._add_label_terms(layer, inputs, labels[part], kept.at_labels, *gradients_to)
        if candidates is not None:
            add_rows(gradients[0], candidates.ids, d_weight)
            gradients[1][candidates.ids] += d_bias
        return losses, d_features

    def _add_label_terms(
        self,
        layer: Linear,
        features: np.ndarray,
        labels: np.ndarray,
        d_label_logits: np.ndarray,
        d_features: np.ndarray,
        d_weight: np.ndarray,
        d_bias: np.ndarray,
    ) -> None:
        """The part of the three gradients that comes through the labels' own logits, in float32."""
        labels = np.ascontiguousarray(labels, np.int32)
        columns, factors = _columns_of(layer, labels), d_label_logits[:, None]
        terms = take_rows(layer.weight, labels, self._space("label rows", *features.shape))
        d_features += np.multiply(terms, factors, out=terms)
        add_rows(d_weight, columns, np.multiply(features, factors, out=terms))
        add_rows(d_bias[:, None], columns, factors)

    def _forward(
        self,
        layer: Linear,
        features: np.ndarray,
        labels: np.ndarray,
        kept: _LogitGradient | None = None,
        scale: float = 0.0,
    ) -> Pair:
        assert layer.bias is not None
        labels = np.ascontiguousarray(labels, np.int32)
        table, rows = layer.weight, labels
        if not table.size:
            table = layer.rows(labels, self._space("label rows", *features.shape))
            rows = np.arange(len(labels), dtype=np.int32)
        label_logits = dot_rows(table, rows, features)
        labels = _columns_of(layer, labels)
        label_logits += layer.bias.take(labels)
        losses, hits = np.empty(len(labels), np.float32), np.empty(len(labels), np.bool_)
        to_words = layer.packed(transposed=True)
        size = to_words.kernels.output_scratch_size(to_words.address, len(labels))
        scratch = self._space("scratch", size)
        block = _Block(
            *(len(labels), address(features), address(labels, np.int32), address(label_logits)),
            *(to_words.address, address(layer.bias), address(losses), address(hits, np.bool_)),
            address(scratch),
        )
        if kept is not None:
            block.exponentials, block.factors, block.label_gradients = map(address, kept)
            block.stride, block.scale = kept.exponentials.shape[1], scale
        to_words.kernels.output_layer(thread_count(), ctypes.byref(block))
        return losses, hits
