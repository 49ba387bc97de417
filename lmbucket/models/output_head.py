"""From features to the vocabulary: a block's `decoder` with its softmax and loss."""

from typing import Any, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.native import Pair, Precision
from lmbucket.kernels.output_layer import learn_output, score_output
from lmbucket.kernels.rows import take_rows
from lmbucket.models.packed_part import PackedPart
from lmbucket.models.weights import Parameter


class OutputHead(Protocol):
    """Features are (tokens, width): NumPy arrays from a packed body, or else NDArrays."""

    def score(self, features: Any, labels: np.ndarray) -> Pair:
        """Returns each label's negative log-likelihood, and whether it had the top logit."""

    def logits(self, features: Any) -> np.ndarray:
        """Returns a new (tokens, vocabulary) array."""

    def learn(
        self, features: Any, labels: np.ndarray, scale: float, candidates: Candidates | None = None
    ) -> tuple[Any, Any]:
        """Adds the gradient of `scale` times the summed loss to the decoder's.

        Returns that sum, unscaled, and the features' gradient. On a device, the sum is an NDArray
        that may still be in the making. `candidates` make the softmax a sampled one.
        """


class PackedHead(PackedPart):
    """With `drops_unpacked`, the weight stays in memory only in its packed form."""

    def __init__(
        self,
        block: Any,
        ctx: mx.Context,
        precision: Precision,
        *,
        trains: bool,
        drops_unpacked: bool = False,
    ) -> None:
        super().__init__(block, ctx, trains=trains)
        self._softmax = FusedSoftmax(precision)
        self._drops_unpacked = drops_unpacked

    def _load(self) -> None:
        decoder = self._block.decoder
        bias = self._zeros() if decoder.bias is None else self._dense_value(decoder.bias)
        if self._drops_unpacked:
            self._softmax.set_packed_weights(self._stored_or_value(decoder.weight), bias)
        else:
            self._softmax.set_weights(self._dense_value(decoder.weight), bias)

    def _zeros(self) -> np.ndarray:
        """The kernel always takes a bias, and gives it a gradient."""
        return np.zeros(self._block.decoder.weight.shape[0], np.float32)

    def word_embedding(self, table: Parameter) -> "WordEmbedding":
        """Loads a body's table of words. One that is tied to the decoder takes no more memory."""
        self.refresh()
        if table is self._block.decoder.weight:
            return self._softmax.embeddings
        rows = self._dense_value(table)
        return lambda ids, out: take_rows(rows, ids, out)

    def score(self, features: np.ndarray, labels: np.ndarray) -> Pair:
        return self._softmax.score(features, labels)

    def logits(self, features: np.ndarray) -> np.ndarray:
        return self._softmax.logits(features)

    def learn(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        scale: float,
        candidates: Candidates | None = None,
    ) -> tuple[float, np.ndarray]:
        decoder = self._block.decoder
        d_bias = self._zeros() if decoder.bias is None else self._gradient(decoder.bias)
        gradients = self._gradient(decoder.weight), d_bias
        losses, d_features = self._softmax.learn(features, labels, gradients, scale, candidates)
        return float(losses.sum(dtype=np.float64)), d_features


class WordEmbedding(Protocol):
    def __call__(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Writes each id's row to `out`, and returns that."""


class StockHead:
    """For a body on stock operators. With `use_kernels`, a CPU still runs the loss in C."""

    def __init__(self, block: Any, *, use_kernels: bool) -> None:
        self._block = block
        self._use_kernels = use_kernels

    def score(self, features: NDArray, labels: np.ndarray) -> Pair:
        return score_output(features, self._block.decoder, labels, use_kernels=self._use_kernels)

    def logits(self, features: NDArray) -> np.ndarray:
        return self._block.decoder(features).asnumpy().astype(np.float32, copy=False)

    def learn(
        self,
        features: NDArray,
        labels: np.ndarray,
        scale: float,
        candidates: Candidates | None = None,
    ) -> tuple[Any, NDArray]:
        decoder = self._block.decoder
        return learn_output(features, decoder, labels, scale, self._use_kernels, candidates)
