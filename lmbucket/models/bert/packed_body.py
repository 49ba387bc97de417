"""BERT on the kernels: the Transformer's body, and the small heads that read its features."""

from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Precision
from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import add_rows, take_rows
from lmbucket.models.bert.packed_classifier import PackedClassifier
from lmbucket.models.bert.runner import Encoded, Places, Rows, first_tokens
from lmbucket.models.transformer.packed_body import (
    POSITIONS,
    SEGMENTS,
    WORDS,
    PackedTransformerBody,
)
from lmbucket.models.transformer.spec import Part

_TRANSFORM = Part("head_transform")
_NORM = Part("head_norm")


class PackedEncoderBody(PackedTransformerBody):
    def __init__(self, block: Any, ctx: mx.Context, precision: Precision, *, trains: bool) -> None:
        super().__init__(block, ctx, precision, trains=trains)
        self._transform = Linear(precision, self._scratch)
        self._norm = LayerNorm(block.config.layer_norm_eps)
        self._classifiers = {
            name: PackedClassifier(classifier, block.config)
            for name, classifier in block.config.all_classifiers.items()
        }

    def _load(self) -> None:
        super()._load()
        self._transform.set_weights(*self._values(self._parts[_TRANSFORM]))
        self._norm_weights = self._values(self._parts[_NORM])
        for classifier in self._classifiers.values():
            classifier.set_weights(lambda part: self._values(self._parts[part]))

    def encode(
        self,
        rows: Rows,
        words: Places | None = None,
        classifier: str = "",
        seed: int | None = None,
        tagged: Places | None = None,
    ) -> Encoded:
        masked_tokens = _token_numbers(rows, words)
        read_tokens = _token_numbers(rows, (tagged or first_tokens(rows)) if classifier else None)
        output_tokens, output_rows = np.unique(
            np.append(masked_tokens, read_tokens), return_inverse=True
        )
        output_rows = output_rows.astype(np.int32)
        self._masked_rows, self._read_rows = np.split(output_rows, [len(masked_tokens)])
        features = self._features(rows, output_tokens, seed)
        self._features_shape = features.shape
        logits = None
        if classifier:
            self._classifier = self._classifiers[classifier]
            logits = self._classifier.forward(features[self._read_rows], seed)
        return Encoded(self._word_features(features) if words else None, logits)

    def backward(self, d_word_features: np.ndarray | None, d_logits: np.ndarray | None) -> None:
        d_features = np.zeros(self._features_shape, np.float32)
        if d_word_features is not None:
            add_rows(d_features, self._masked_rows, self._word_features_backward(d_word_features))
        if d_logits is not None:
            d_read = self._classifier.backward(
                d_logits, lambda part: self._gradients(self._parts[part])
            )
            add_rows(d_features, self._read_rows, d_read)
        self._backward(d_features)

    def features(self, rows: Rows, places: Places) -> np.ndarray:
        is_all = len(places[0]) == rows.lengths.sum()
        return self._features(rows, None if is_all else _token_numbers(rows, places), None)

    def _features(
        self, rows: Rows, output_tokens: np.ndarray | None, seed: int | None
    ) -> np.ndarray:
        """The last layer computes only the `output_tokens`, which are those that are read."""
        self._block.require_fit(rows.ids)
        places = np.nonzero(np.arange(rows.ids.shape[1]) < rows.lengths[:, None])
        lookups = {
            WORDS: rows.ids[places].astype(np.int32),
            POSITIONS: places[1].astype(np.int32),
            SEGMENTS: rows.segments[places].astype(np.int32),
        }
        return self._forward(lookups, rows.lengths, output_tokens, seed)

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


def _token_numbers(rows: Rows, places: Places | None) -> np.ndarray:
    """Returns where these tokens lie once the rows stand in turn, without their padding."""
    starts = starts_of(rows.lengths)
    return starts[places[0]] + places[1] if places else starts[:0]
