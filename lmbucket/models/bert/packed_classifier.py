"""A classifier on the kernels, always in float32. Its twin is in layers.py."""

import numpy as np

from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import drop_out
from lmbucket.models.bert.config import BertConfig
from lmbucket.models.bert.runner import POOLER, dense_part, output_part
from lmbucket.models.classifier import Classifier
from lmbucket.models.transformer.spec import Part
from lmbucket.models.transformer.tape import ParameterLookup
from lmbucket.randomness import keyed_seed


class PackedClassifier:
    """Any dense layer, which may be the pooler; dropout; and the output layer."""

    def __init__(self, classifier: Classifier, config: BertConfig) -> None:
        self._output_part = output_part(classifier.name)
        self._dense_part: Part | None = None
        if classifier.activation:
            self._dense_part = dense_part(classifier.name)
        elif config.uses_pooler(classifier):
            self._dense_part = POOLER
        self._activation = classifier.activation or "tanh"
        self._rate = config.dropout_in(classifier)
        self._dense, self._output = Linear(), Linear()

    def set_weights(self, weights: ParameterLookup) -> None:
        self._output.set_weights(*weights(self._output_part))
        if self._dense_part:
            self._dense.set_weights(*weights(self._dense_part))

    def forward(self, features: np.ndarray, seed: int | None) -> np.ndarray:
        """Returns (tokens, outputs) logits. A `seed` turns dropout on."""
        self._features = self._hidden = features
        if self._dense_part:
            self._hidden = self._dense.forward(features, np.empty_like(features), self._activation)
        self._dropped = self._hidden
        if seed is not None:
            self._seed = keyed_seed(seed, "classifier")
            self._dropped = drop_out(self._hidden, self._rate, self._seed, np.empty_like(features))
        logits = np.empty((len(features), self._output.shape[0]), np.float32)
        return self._output.forward(self._dropped, logits)

    def backward(self, d_logits: np.ndarray, gradients: ParameterLookup) -> np.ndarray:
        """Adds to the parameters' `gradients`, and returns that of the last features."""
        d_logits = np.ascontiguousarray(d_logits, np.float32)
        self._output.weight_gradient(self._dropped, d_logits, *gradients(self._output_part))
        d_hidden = self._output.input_gradient(d_logits, np.empty_like(self._hidden))
        drop_out(d_hidden, self._rate, self._seed)
        if not self._dense_part:
            return d_hidden
        d_hidden *= 1 - self._hidden**2 if self._activation == "tanh" else self._hidden > 0
        self._dense.weight_gradient(self._features, d_hidden, *gradients(self._dense_part))
        return self._dense.input_gradient(d_hidden, np.empty_like(d_hidden))
