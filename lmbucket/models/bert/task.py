"""BERT's losses: masked words, next sentence, relevance and ranking; and their metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.pairs.pair_stream import PairBatch
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.devices import upload
from lmbucket.kernels.native import Precision
from lmbucket.models.bert.runner import NOTHING, Encoded, EncoderRunner, Rows, sigmoid
from lmbucket.models.task import RunnerTask

WORDS = "masked_words"


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the probability that a pair labelled 0.5 or more outscores one labelled less, with
    ties counting half. Returns None unless both kinds are there."""
    relevant, others = scores[labels >= 0.5], np.sort(scores[labels < 0.5])
    if not len(relevant) or not len(others):
        return None
    beaten = others.searchsorted(relevant, "left") + others.searchsorted(relevant, "right")
    return float(beaten.mean() / 2 / len(others))


def mean_reciprocal_rank(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> float | None:
    """Returns the mean over the groups with a relevant passage, against which any tie goes."""
    relevant = labels >= 0.5
    if not relevant.any():
        return None
    best = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(best, groups[relevant], scores[relevant])
    ahead = np.bincount(groups[~relevant & (scores >= best[groups])], minlength=len(best))
    return float(np.mean(1 / (1 + ahead[np.unique(groups[relevant])])))


def _head(batch: Batch) -> str:
    return batch.head if isinstance(batch, PairBatch) else ""


def _targets(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, position and label of each masked word."""
    if "masked_weights" not in batch.arrays:
        return NOTHING, NOTHING, NOTHING
    rows, slots = np.nonzero(batch["masked_weights"])
    return rows, batch["masked_positions"][rows, slots], batch["masked_labels"][rows, slots]


def _pair_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits.astype(np.float64)) - logits * labels


def _pair_loss_and_errors(logits: Any, labels: np.ndarray) -> tuple[Any, Any]:
    """Returns the summed loss and its gradient, on the context of the logits."""
    if isinstance(logits, np.ndarray):
        return float(_pair_losses(logits, labels).sum()), sigmoid(logits) - labels
    wanted = upload(labels, logits.context)
    losses = mx.nd.Activation(logits, "softrelu") - logits * wanted
    return losses.sum(), logits.sigmoid() - wanted


class BertTask(RunnerTask[EncoderRunner]):
    """A BertNetwork on `PairBatch`es. Each pair head has a logistic loss on its one logit.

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

    def tokens(self, batch: Batch) -> int:
        return int(batch["lengths"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {}
        if "masked_weights" in batch.arrays:
            counts[WORDS] = float(batch["masked_weights"].sum())
        if _head(batch):
            counts[_head(batch)] = float(np.count_nonzero(batch["lengths"]))
        return counts

    def _encode(self, runner: EncoderRunner, batch: Batch, seed: int | None) -> Encoded:
        """Encodes the batch's real rows, which come before any filler."""
        real = np.count_nonzero(batch.index != FILLER)
        rows = Rows(batch["inputs"][:real], batch["segments"][:real], batch["lengths"][:real])
        word_rows, word_positions, _ = _targets(batch)
        words = (word_rows, word_positions) if len(word_rows) else None
        return runner.body.encode(rows, words, _head(batch), seed)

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
            labels = batch["pair_labels"][: len(encoded.pair_logits)].astype(np.float32)
            sums[head], errors = _pair_loss_and_errors(encoded.pair_logits, labels)
            d_logits = errors * scales[head]
        word_loss = runner.learn(encoded, _targets(batch)[2], scales.get(WORDS, 0.0), d_logits)
        if WORDS in counts:
            sums[WORDS] = word_loss
        return sums

    def measure(self, batch: Batch, ctx: mx.Context) -> dict[str, Any]:
        runner = self._checked_runner(ctx, "float32")  # as `eval` would
        encoded = Encoded(None, NOTHING)
        if any(self.counts(batch).values()):
            encoded = self._encode(runner, batch, None)
        sums: dict[str, Any] = {}
        if "masked_weights" in batch.arrays:
            sums |= self._measure_words(batch, runner, encoded.word_features)
        if isinstance(batch, PairBatch) and batch.head:
            sums |= _measure_pairs(batch, encoded.pair_logits)
        return sums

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
        pairs = round(float(sums.get("pairs", 0)))
        if pairs:
            metrics["loss"] += float(sums["pair_nll"]) / pairs
            if "pair_hits" in sums:
                metrics["next_sentence_accuracy"] = float(sums["pair_hits"]) / pairs
            else:
                scores, labels = np.asarray(sums["scores"]), np.asarray(sums["labels"])
                groups = np.rint(sums["groups"]).astype(np.intp)
                metrics["auc"] = area_under_curve(scores, labels)
                metrics["mean_reciprocal_rank"] = mean_reciprocal_rank(scores, labels, groups)
            metrics["pairs"] = pairs
        return {name: value for name, value in metrics.items() if value is not None}


def _measure_pairs(batch: PairBatch, scores: np.ndarray) -> dict[str, Any]:
    real = slice(len(scores))
    labels = batch["pair_labels"][real]
    sums: dict[str, Any] = {
        "pairs": len(scores),
        "pair_nll": float(_pair_losses(scores, labels).sum()),
    }
    if batch.head == "next_sentence":
        sums["pair_hits"] = int(np.count_nonzero((scores > 0) == labels))
        return sums
    # Ranks do not add up over batches, but arrays in which each batch fills its own rows do.
    columns = {"scores": scores, "labels": labels, "groups": batch["groups"][real]}
    for name, values in columns.items():
        sums[name] = np.zeros(batch.examples)
        sums[name][batch.index[real]] = values
    return sums
