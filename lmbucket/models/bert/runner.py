"""Runs a BertNetwork on one context: a body with its small heads, and the output head."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host, upload
from lmbucket.models.output_head import OutputHead


class Rows(NamedTuple):
    """(rows, time) ids and segments, and each row's length, which is at least 1."""

    ids: np.ndarray
    segments: np.ndarray
    lengths: np.ndarray


Places = tuple[np.ndarray, np.ndarray]  # the row and the position of each word to predict
NOTHING = np.zeros(0, np.float32)


class Encoded(NamedTuple):
    word_features: Any  # (words, units), for the output head; None if no words were asked for
    pair_logits: Any  # (rows,); empty if no pair head was named


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


class EncoderBody(Protocol):
    uses_operators: bool

    def encode(
        self, rows: Rows, words: Places | None = None, pair_head: str = "", seed: int | None = None
    ) -> Encoded:
        """A `seed` turns dropout on and prepares for `backward`. Logits then stay on a device."""

    def backward(self, d_word_features: Any, d_pair_logits: Any) -> None:
        """Adds the gradients of the last `encode`. None stands for a result it did not give."""


class EncoderRunner(NamedTuple):
    """It owns its buffers, so keep it for many batches, and to one thread at a time."""

    body: EncoderBody
    head: OutputHead

    @property
    def uses_operators(self) -> bool:
        return self.body.uses_operators

    def learn(
        self, encoded: Encoded, labels: np.ndarray, scale: float, d_pair_logits: Any = None
    ) -> "float | NDArray":
        """Adds the gradient of `scale` times the words' summed loss, and the gradient that follows
        from that of the pair logits. Returns that sum, unscaled."""
        loss, d_word_features = 0.0, None
        if len(labels):
            loss, d_word_features = self.head.learn(encoded.word_features, labels, scale)
        self.body.backward(d_word_features, d_pair_logits)
        return loss


class StockEncoderBody:
    """GluonNLP's operators over the padded batch."""

    uses_operators = True

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        self._block = block
        self._ctx = ctx

    def encode(
        self, rows: Rows, words: Places | None = None, pair_head: str = "", seed: int | None = None
    ) -> Encoded:
        block = self._block
        with mx.autograd.pause() if seed is None else mx.autograd.record():
            sequence = block.encode(*rows, self._ctx)
            self._features: NDArray = block.word_features(sequence, *words) if words else None
            self._logits: NDArray = block.pair_logits(sequence, pair_head) if pair_head else None
        if self._logits is None:
            return Encoded(self._features, NOTHING)
        if seed is None or is_host(self._ctx):
            return Encoded(self._features, self._logits.asnumpy())
        return Encoded(self._features, self._logits.detach())

    def backward(self, d_word_features: NDArray | None, d_pair_logits: Any) -> None:
        results, gradients = [], []
        if d_word_features is not None:
            results.append(self._features)
            gradients.append(d_word_features)
        if d_pair_logits is not None:
            results.append(self._logits)
            gradients.append(upload(d_pair_logits, self._ctx))
        mx.autograd.backward(results, gradients)
