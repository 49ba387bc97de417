"""Measures choices of hypotheses against references, and whether a gain is more than chance."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log
from lmbucket.inference.rescoring.lists import Id, NbestLists, some_ids
from lmbucket.inference.rescoring.markup import undone
from lmbucket.inference.rescoring.metrics import CorpusMetric, corpus_metric
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.rescoring.writing import in_capitals, lacks_word_breaks
from lmbucket.randomness import keyed_generator
from lmbucket.text.normalisation import clean

_RESAMPLES = 1000


@dataclass(frozen=True)
class Judge:
    """A metric over some hypotheses, list after list. Its methods take a score for each."""

    metric: CorpusMetric
    rows: np.ndarray  # their positions among the hypotheses of all lists
    list_numbers: np.ndarray
    statistics: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        """Returns each list's number of hypotheses."""
        return np.unique(self.list_numbers, return_counts=True)[1]

    def only(self, kept: np.ndarray) -> "Judge":
        """Returns a judge of the hypotheses that the mask keeps."""
        return Judge(self.metric, self.rows[kept], self.list_numbers[kept], self.statistics[kept])

    def _chosen(self, scores: np.ndarray) -> np.ndarray:
        """Returns the statistics of each list's best hypothesis; in a tie, of the first."""
        starts = np.cumsum(self.sizes) - self.sizes
        tops = np.flatnonzero(scores == np.maximum.reduceat(scores, starts).repeat(self.sizes))
        return self.statistics[tops[np.searchsorted(tops, starts)]]

    def figure(self, scores: np.ndarray) -> float:
        """Returns the metric's value when each list's best hypothesis is taken."""
        return self.metric.figure(self._chosen(scores).sum(axis=0))

    def cost(self, scores: np.ndarray) -> float:
        """Returns the figure with the sign that makes lower better."""
        return self.figure(scores) if self.metric.counts_errors else -self.figure(scores)

    def _figures(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        figures = {"before": self.figure(before), "after": self.figure(after)}
        if self.metric.counts_errors:
            figures["oracle"] = self.figure(-self.statistics[:, 0])
        return figures

    def error_rates(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """Returns the rates under both sets of scores, for a metric that counts errors."""
        words = int(self._chosen(before)[:, 1].sum())
        return {"lists": len(self.sizes), "words": words, **self._figures(before, after)}

    def comparison(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """Returns the figures under both sets of scores, and the gain with its interval.

        The interval is the middle 95% of the gains over lists that are drawn again, the same for
        both.
        """
        chosen_before, chosen_after = self._chosen(before), self._chosen(after)

        def gain(counts: np.ndarray) -> float:
            old = self.metric.figure(counts @ chosen_before)
            new = self.metric.figure(counts @ chosen_after)
            return old - new if self.metric.counts_errors else new - old

        generator = keyed_generator(0, "bootstrap")
        lists = len(self.sizes)
        draws = (
            np.bincount(generator.integers(lists, size=lists), minlength=lists)
            for _ in range(_RESAMPLES)
        )
        low, high = np.percentile(list(map(gain, draws)), [2.5, 97.5]).tolist()
        return {
            "metric": self.metric.name,
            "lists": lists,
            **self._figures(before, after),
            "gain": gain(np.ones(lists)),
            "gain_interval": (low, high),
        }


@dataclass(frozen=True)
class Judges:
    word_errors: Judge
    chosen: Judge  # by the metric that was asked for


def _comparable(
    texts: list[str], references: list[str], options: RescoreOptions
) -> tuple[list[str], list[str]]:
    """Returns the texts and references without differences that are not the first pass's errors."""
    texts = list(map(clean, texts))
    if options.markup != "keep":
        texts, references = undone(texts), undone(references)
    if in_capitals(texts) != in_capitals(references):
        texts, references = list(map(str.lower, texts)), list(map(str.lower, references))
    return texts, references


def judges_of(lists: NbestLists, references: Mapping[Id, str], options: RescoreOptions) -> Judges:
    """Returns the judges of the lists that have a reference."""
    if not any(references.values()):
        raise LmbucketError("the references hold no words; check them")
    if options.metric is None and lacks_word_breaks(references.values()):
        raise LmbucketError(
            "the references have no spaces between words, so word errors would count whole "
            "phrases; give --metric cer to count characters, or --metric wer if that is meant"
        )
    if missing := [key for key in lists if key not in references]:
        log.warning(
            "warning: there is no reference for %s, which are left out of the rates",
            some_ids(missing),
        )
    keys = list(lists)
    hypotheses = lists.hypotheses()
    list_numbers = np.repeat(np.arange(len(keys)), [len(lists[key]) for key in keys])
    rows = np.flatnonzero([keys[number] in references for number in list_numbers])
    texts, truths = _comparable(
        [hypotheses[row].text for row in rows],
        [references[keys[number]] for number in list_numbers[rows]],
        options,
    )

    def judge(name: str) -> Judge:
        metric = corpus_metric(name, references.values(), options.bleu_tokenizer)
        statistics = np.array(list(map(metric.statistics, texts, truths)), float)
        return Judge(metric, rows, list_numbers[rows], statistics)

    word_errors = judge("wer")
    name = options.metric or "wer"
    return Judges(word_errors, word_errors if name == "wer" else judge(name))
