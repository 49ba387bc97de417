"""Runs a BertNetwork on one context: a body with its small heads, and the output head."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host, upload
from lmbucket.models.output_head import OutputHead
from lmbucket.models.transformer.spec import Part


class Rows(NamedTuple):
    """(rows, time) ids and segments, and each row's length, which is at least 1."""

    ids: np.ndarray
    segments: np.ndarray
    lengths: np.ndarray


Places = tuple[np.ndarray, np.ndarray]  # the row and the position of some tokens
POOLER = Part("pooler")
_TOKENS_STEP = 32  # MKLDNN compiles and keeps a kernel for each shape, so shapes are kept few


def output_part(head: str) -> Part:
    return Part(f"{head} output")


def dense_part(head: str) -> Part:
    return Part(f"{head} dense")


def first_tokens(rows: Rows) -> Places:
    count = len(rows.lengths)
    return np.arange(count), np.zeros(count, int)


class Encoded(NamedTuple):
    word_features: Any  # (words, units), for the output head; None if no words were asked for
    logits: Any  # (tokens, outputs); None if no classifier was named


class EncoderBody(Protocol):
    uses_operators: bool

    def encode(
        self,
        rows: Rows,
        words: Places | None = None,
        classifier: str = "",
        seed: int | None = None,
        tagged: Places | None = None,
    ) -> Encoded:
        """`words` are for the masked-word head. The `classifier` reads the `tagged` tokens, or
        else each row's first.

        A `seed` turns dropout on and prepares for `backward`. Logits then stay on a device.
        """

    def backward(self, d_word_features: Any, d_logits: Any) -> None:
        """Adds the gradients of the last `encode`. None stands for a result it did not give."""

    def features(self, rows: Rows, places: Places) -> np.ndarray:
        """Returns the last layer's (tokens, units) outputs at these places, which are in order.
        They may lie in a buffer, until the next call."""


class EncoderRunner(NamedTuple):
    """It owns its buffers, so keep it for many batches, and to one thread at a time."""

    body: EncoderBody
    head: OutputHead

    @property
    def uses_operators(self) -> bool:
        return self.body.uses_operators

    def learn(
        self, encoded: Encoded, labels: np.ndarray, scale: float, d_logits: Any = None
    ) -> "float | NDArray":
        """Adds the gradient of `scale` times the words' summed loss, and the gradient that follows
        from that of the logits. Returns that sum, unscaled."""
        loss, d_word_features = 0.0, None
        if len(labels):
            loss, d_word_features = self.head.learn(encoded.word_features, labels, scale)
        self.body.backward(d_word_features, d_logits)
        return loss


class StockEncoderBody:
    """GluonNLP's operators over the padded batch."""

    uses_operators = True

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        self._block = block
        self._ctx = ctx

    def encode(
        self,
        rows: Rows,
        words: Places | None = None,
        classifier: str = "",
        seed: int | None = None,
        tagged: Places | None = None,
    ) -> Encoded:
        block = self._block
        self._features: NDArray = None
        self._logits: NDArray = None
        with mx.autograd.pause() if seed is None else mx.autograd.record():
            sequence = block.encode(*rows, self._ctx)
            if words:
                self._features = _head_on(block.word_features, sequence, words)
            if classifier:
                classify = partial(block.classify, head=classifier)
                self._logits = _head_on(classify, sequence, tagged or first_tokens(rows))
        if self._logits is None:
            return Encoded(self._features, None)
        if seed is None or is_host(self._ctx):
            return Encoded(self._features, self._logits.asnumpy())
        return Encoded(self._features, self._logits.detach())

    def features(self, rows: Rows, places: Places) -> np.ndarray:
        with mx.autograd.pause():
            sequence = self._block.encode(*rows, self._ctx)
            return _head_on(lambda tokens: tokens, sequence, places).asnumpy()

    def backward(self, d_word_features: NDArray | None, d_logits: Any) -> None:
        results, gradients = [], []
        if d_word_features is not None:
            results.append(self._features)
            gradients.append(d_word_features)
        if d_logits is not None:
            results.append(self._logits)
            gradients.append(upload(d_logits, self._ctx))
        mx.autograd.backward(results, gradients)


def _head_on(head: Callable[[NDArray], NDArray], sequence: NDArray, places: Places) -> NDArray:
    """Returns a head's outputs for some tokens of a (batch, time, units) sequence."""
    rows, positions = places
    flat = np.pad(rows * sequence.shape[1] + positions, (0, -len(rows) % _TOKENS_STEP))
    tokens = sequence.reshape(-1, sequence.shape[2]).take(upload(flat, sequence.context, "int32"))
    return head(tokens).slice_axis(0, 0, len(rows))
