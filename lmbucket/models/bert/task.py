"""BERT's losses, of masked words and of its classifiers, and their metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.pairs.pair_stream import PairBatch
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.devices import upload
from lmbucket.kernels.native import Precision
from lmbucket.models.bert.metrics import classifier_metrics, statistics
from lmbucket.models.bert.runner import Encoded, EncoderRunner, Places, Rows
from lmbucket.models.classifier import Classifier
from lmbucket.models.task import RunnerTask

WORDS = "masked_words"
NOTHING = np.zeros(0, np.float32)


def _head(batch: Batch) -> str:
    return batch.head if isinstance(batch, PairBatch) else ""


def _targets(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, position and label of each masked word."""
    if "masked_weights" not in batch.arrays:
        return NOTHING, NOTHING, NOTHING
    rows, slots = np.nonzero(batch["masked_weights"])
    return rows, batch["masked_positions"][rows, slots], batch["masked_labels"][rows, slots]


def _tagged(batch: Batch) -> Places | None:
    if "tagged" not in batch.arrays:
        return None
    rows, positions = np.nonzero(batch["tagged"])
    return rows, positions


def _labels(batch: Batch) -> np.ndarray:
    """Returns the label of each token that the batch's classifier reads."""
    if tagged := _tagged(batch):
        return batch["tags"][tagged]
    return batch["pair_labels"][: np.count_nonzero(batch["lengths"])]


def _loss_and_errors(classifier: Classifier, logits: Any, labels: np.ndarray) -> tuple[Any, Any]:
    """Returns the summed cross-entropy and its gradient, on the context of the logits."""
    is_graded = classifier.outputs == 1  # its label is the probability of "relevant"
    if is_graded:
        wanted = np.column_stack([1 - labels, labels])
    else:
        wanted = labels[:, None] == np.arange(classifier.outputs)
    if isinstance(logits, np.ndarray):
        logprobs = classifier.log_probabilities(logits)
        loss, errors = -float((wanted * logprobs).sum()), np.exp(logprobs) - wanted
    else:
        if is_graded:
            logits = mx.nd.concat(logits.zeros_like(), logits)
        wanted = upload(wanted.astype(np.float32), logits.context)
        loss, errors = -(wanted * logits.log_softmax()).sum(), logits.softmax() - wanted
    return loss, errors[:, 1:] if is_graded else errors


class BertTask(RunnerTask[EncoderRunner]):
    """A BertNetwork on `PairBatch`es.

    `unigrams` holds, by source, each word's loss under a unigram model. Validation reports it on
    the same positions as the model's own, as the figure to beat.
    """

    def __init__(
        self,
        block: Any,
        *,
        use_kernels: bool = True,
        precision: Precision = "float32",
        unigrams: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(block, use_kernels, precision)
        self._unigrams = unigrams or {}
        self._classifiers: dict[str, Classifier] = block.config.all_classifiers
        self._measured: dict[str, Classifier] = {}  # by source

    def tokens(self, batch: Batch) -> int:
        return int(batch["lengths"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {}
        if "masked_weights" in batch.arrays:
            counts[WORDS] = float(batch["masked_weights"].sum())
        if _head(batch):
            counts[_head(batch)] = float(len(_labels(batch)))
        return counts

    def _encode(self, runner: EncoderRunner, batch: Batch, seed: int | None) -> Encoded:
        """Encodes the batch's real rows, which come before any filler."""
        real = np.count_nonzero(batch.index != FILLER)
        rows = Rows(batch["inputs"][:real], batch["segments"][:real], batch["lengths"][:real])
        word_rows, word_positions, _ = _targets(batch)
        words = (word_rows, word_positions) if len(word_rows) else None
        return runner.body.encode(rows, words, _head(batch), seed, _tagged(batch))

    def accumulate(
        self, batch: Batch, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> dict[str, Any]:
        counts, head = self.counts(batch), _head(batch)
        if not any(counts.values()):
            return counts
        runner = self._checked_runner(ctx)
        encoded = self._encode(runner, batch, seed)
        sums, d_logits = {}, None
        if head:
            classifier = self._classifiers[head]
            sums[head], errors = _loss_and_errors(classifier, encoded.logits, _labels(batch))
            d_logits = errors * scales[head]
        word_loss = runner.learn(encoded, _targets(batch)[2], scales.get(WORDS, 0.0), d_logits)
        if WORDS in counts:
            sums[WORDS] = word_loss
        return sums

    def measure(self, batch: Batch, ctx: mx.Context) -> dict[str, Any]:
        runner = self._checked_runner(ctx, "float32")  # as `eval` would
        encoded = Encoded(None, None)
        if any(self.counts(batch).values()):
            encoded = self._encode(runner, batch, None)
        sums: dict[str, Any] = {}
        if "masked_weights" in batch.arrays:
            sums |= self._measure_words(batch, runner, encoded.word_features)
        if isinstance(batch, PairBatch) and batch.head:
            sums |= self._measure_labels(batch, encoded.logits)
        return sums

    def _measure_labels(self, batch: PairBatch, logits: np.ndarray | None) -> dict[str, Any]:
        classifier = self._measured[batch.source] = self._classifiers[batch.head]
        if logits is None:  # for a shard of filler, whose sums must have the others' names
            logits = np.zeros((0, classifier.outputs), np.float32)
        labels = _labels(batch)
        nll, _ = _loss_and_errors(classifier, logits, labels)
        sums = {"labelled": len(labels), "label_nll": nll}
        return sums | statistics(classifier, batch, logits, labels)

    def _measure_words(
        self, batch: Batch, runner: EncoderRunner, features: Any
    ) -> dict[str, float]:
        labels = _targets(batch)[2]
        sums = {"words": len(labels), "word_nll": 0.0, "word_hits": 0.0}
        if len(labels):
            losses, hits = runner.head.score(features, labels)
            sums |= {"word_nll": float(losses.sum(dtype=np.float64)), "word_hits": int(hits.sum())}
        if batch.source in self._unigrams:
            sums["unigram_nll"] = float(self._unigrams[batch.source][labels].sum())
        return sums

    def metrics(self, source: str, sums: Mapping[str, Any]) -> dict[str, float]:
        metrics: dict[str, Any] = {"loss": 0.0}
        words = round(float(sums.get("words", 0)))
        if words:
            metrics["loss"] = metrics["masked_word_loss"] = float(sums["word_nll"]) / words
            metrics["masked_word_accuracy"] = float(sums["word_hits"]) / words
            if "unigram_nll" in sums:
                metrics["unigram_loss"] = float(sums["unigram_nll"]) / words
            metrics["masked_words"] = words
        labelled = round(float(sums.get("labelled", 0)))
        if labelled:
            metrics["loss"] += float(sums["label_nll"]) / labelled
            metrics |= classifier_metrics(self._measured[source], sums, labelled)
        return {name: value for name, value in metrics.items() if value is not None}
