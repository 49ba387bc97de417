"""What makes one choice of hypotheses better than another, and whether by more than chance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from rapidfuzz.distance.Levenshtein import distance

from lmbucket.errors import LmbucketError
from lmbucket.extras import require_extra
from lmbucket.inference.rescoring.lists import Id, NbestLists
from lmbucket.randomness import keyed_generator

_RESAMPLES = 1000


@dataclass(frozen=True)
class _Metric:
    """Statistics that add up over a corpus, and the figure that their sums give."""

    statistics: Callable[[list[str], str], Sequence[Sequence[float]]]  # of a list's texts
    figure: Callable[[np.ndarray], float]
    sign: int  # 1 if lower is better


def _errors(units: Callable[[str], Sequence[str]]) -> _Metric:
    def statistics(texts: list[str], reference: str) -> list[tuple[int, int]]:
        return [(distance(units(text), units(reference)), len(units(reference))) for text in texts]

    return _Metric(statistics, lambda sums: float(sums[0] / max(1, sums[1])), 1)


def _sacrebleu(name: str) -> _Metric:
    metric = getattr(require_extra("sacrebleu", f"tuning for {name}"), name)()
    return _Metric(
        lambda texts, reference: metric._extract_corpus_statistics(
            texts, [[reference] * len(texts)]
        ),
        lambda sums: metric._compute_score_from_stats(sums.astype(int).tolist()).score,
        -1,
    )


METRICS: dict[str, Callable[[], _Metric]] = {
    "wer": partial(_errors, str.split),
    "cer": partial(_errors, str),
    "bleu": partial(_sacrebleu, "BLEU"),
    "chrf": partial(_sacrebleu, "CHRF"),
}


class Judge:
    """Every hypothesis's statistics, end to end, for the lists that have a reference."""

    def __init__(self, lists: NbestLists, references: Mapping[Id, str], name: str) -> None:
        self.name, self._metric = name, METRICS[name]()
        self.ids = [key for key in lists if key in references]
        if not any(references.values()):
            raise LmbucketError("the references hold no words; check them")
        own = (
            self._metric.statistics([one.text for one in lists[k]], references[k]) for k in self.ids
        )
        self._statistics = np.concatenate(list(own), dtype=float)
        self.sizes = np.array([len(lists[key]) for key in self.ids])
        self._starts = np.cumsum(self.sizes) - self.sizes

    def _chosen(self, scores: np.ndarray) -> np.ndarray:
        """The statistics of each list's first best."""
        tops = np.flatnonzero(
            scores == np.maximum.reduceat(scores, self._starts).repeat(self.sizes)
        )
        return self._statistics[tops[np.searchsorted(tops, self._starts)]]

    def figure(self, scores: np.ndarray) -> float:
        return self._metric.figure(self._chosen(scores).sum(axis=0))

    def cost(self, scores: np.ndarray) -> float:
        return self._metric.sign * self.figure(scores)

    def error_rates(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """For a metric that counts errors."""
        found = {"lists": len(self.ids), "words": int(self._chosen(before)[:, 1].sum())}
        scores = {"before": before, "after": after, "oracle": -self._statistics[:, 0]}
        return found | {name: self.figure(own) for name, own in scores.items()}

    def comparison(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """With the middle 95% of the gains over lists that are drawn again, the same for both."""
        chosen, figure = (self._chosen(before), self._chosen(after)), self._metric.figure

        def gain(counts: np.ndarray) -> float:
            return (
                self._metric.sign * (figure(counts @ chosen[0]) - figure(counts @ chosen[1])) + 0.0
            )

        generator, lists = keyed_generator(0, "bootstrap"), len(self.ids)
        draws = (
            np.bincount(generator.integers(lists, size=lists), minlength=lists)
            for _ in range(_RESAMPLES)
        )
        low, high = np.percentile(list(map(gain, draws)), [2.5, 97.5]).tolist()
        found = {
            "metric": self.name,
            "lists": lists,
            "before": self.figure(before),
            "after": self.figure(after),
        }
        if self._metric.sign > 0:
            found["oracle"] = self.figure(-self._statistics[:, 0])
        return found | {"gain": gain(np.ones(lists)), "gain_interval": (low, high)}
