"""Ways to run a BertNetwork and its heads over padded batches, on one context."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host, upload
from lmbucket.kernels.output_layer import learn_output, score_output
from lmbucket.models.runner import BlockRunner


class Rows(NamedTuple):
    """(rows, time) ids and segments, and each row's length, which is at least 1."""

    ids: np.ndarray
    segments: np.ndarray
    lengths: np.ndarray


Places = tuple[np.ndarray, np.ndarray]  # the row and the position of each word to predict
NOTHING = np.zeros(0, np.float32)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


class EncoderRunner(BlockRunner, ABC):
    """`encode` a batch, and then ask about its words, or `learn` from it."""

    @abstractmethod
    def encode(
        self, rows: Rows, words: Places | None = None, head: str = "", seed: int | None = None
    ) -> Any:
        """The pair head's logit for each row, if one is named.

        A `seed` prepares for `learn`, and then a device's logits stay on it.
        """

    @abstractmethod
    def log_probabilities(self) -> np.ndarray:
        """A new (words, vocabulary) array."""

    @abstractmethod
    def score(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's loss, and whether its label came top."""

    @abstractmethod
    def learn(self, labels: np.ndarray, scale: float, d_logits: Any) -> "float | NDArray":
        """Add the gradient of `scale` times the words' summed loss, and that which follows from
        the pair logits'. Returns that sum. What was not encoded is given as empty."""


class StockEncoder(EncoderRunner):
    """GluonNLP's operators over the padded batch."""

    def encode(
        self, rows: Rows, words: Places | None = None, head: str = "", seed: int | None = None
    ) -> Any:
        block = self.block
        with mx.autograd.pause() if seed is None else mx.autograd.record():
            sequence = block.encode(*rows, self.ctx)
            self._features: NDArray = block.word_features(sequence, *words) if words else None
            self._logits: NDArray = block.pair_logits(sequence, head) if head else None
        if self._logits is None:
            return NOTHING
        return (
            self._logits.asnumpy() if seed is None or is_host(self.ctx) else self._logits.detach()
        )

    def log_probabilities(self) -> np.ndarray:
        return self.block.decoder(self._features).log_softmax().asnumpy()

    def score(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return score_output(self._features, self.block.decoder, labels, use_kernels=False)

    def learn(self, labels: np.ndarray, scale: float, d_logits: Any) -> "float | NDArray":
        loss, ends = 0.0, []
        if len(labels):
            decoder = self.block.decoder
            loss, gradient = learn_output(self._features, decoder, labels, scale, use_kernels=False)
            ends.append((self._features, gradient))
        if len(d_logits):
            ends.append((self._logits, upload(d_logits, self.ctx)))
        mx.autograd.backward(*map(list, zip(*ends, strict=True)))
        return loss
