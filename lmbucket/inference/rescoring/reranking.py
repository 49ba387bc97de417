"""Reranks n-best lists by a weighted sum of first-pass scores, models' scores and length."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log, refuse_settings, require_choice
from lmbucket.inference.rescoring.lists import Hypothesis, Id, NbestLists
from lmbucket.inference.rescoring.metrics import Judge
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.rescoring.references import lists_with_references, read_references
from lmbucket.inference.rescoring.tuning import best_weights
from lmbucket.inference.scoring import TextScorer

_CASES: dict[str | None, Any] = {
    "lower": str.lower,
    "upper": str.upper,
    "sentence": str.capitalize,
    None: str,
}
_MOST_TUNED_FEATURES = 30


@dataclass(frozen=True)
class Ranked:
    id: Id
    text: str
    score: float
    first_pass: float
    logprob: float
    spelling: float = 0.0
    """What its unknown words cost beyond `logprob`."""
    others: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The further models' scores, as lm2, lm3 and so on."""
    hypothesis: Hypothesis | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Rescoring:
    """`lists` are best first. Each wer has lists, words, before, after and oracle.

    `tuned` and `measured` compare by the chosen metric, on the tuning lists and on these. They have
    metric, lists, before, after, gain and gain_interval.
    """

    lists: list[list[Ranked]]
    lm_weight: float
    length_bonus: float
    tuning_wer: dict[str, float] | None
    wer: dict[str, float] | None
    weights: dict[str, float] = field(default_factory=dict)
    """Of the further models, and of the first pass's features that were given one."""
    tuned: dict[str, Any] | None = None
    measured: dict[str, Any] | None = None

    @property
    def best(self) -> list[Ranked]:
        return [ranked[0] for ranked in self.lists]


class _Table:
    """A row for each hypothesis: its first-pass score, the first model's score, its words, the
    further models' scores and its own features."""

    def __init__(
        self,
        lists: NbestLists,
        scorers: Sequence[TextScorer],
        names: Sequence[str],
        case: str | None,
    ) -> None:
        self.lists, flat = lists, [one for own in lists.values() for one in own]
        self._sizes = [len(own) for own in lists.values()]
        texts = [_CASES[case](one.text) for one in flat]
        (self.logprobs, self.spellings), *others = (self._scored(own, texts) for own in scorers)
        columns = [[one.score for one in flat], self.logprobs - self.spellings]
        columns += [[len(one.text.split()) for one in flat], *(a - b for a, b in others)]
        columns += [[one.features.get(name, 0.0) for one in flat] for name in names]
        self.rows = np.column_stack(columns)

    def _scored(self, scorer: TextScorer, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        found = [(s.logprob, scorer.spelling(s)[0], s.tokens) for s in scorer.texts(texts)]
        (logprobs, spellings, tokens), starts = np.array(found).T, np.cumsum([0, *self._sizes[:-1]])
        # A model with no token to score in an empty text, as BERT has none, would call it certain.
        lowest = np.minimum.reduceat(logprobs - spellings, starts).repeat(self._sizes)
        below_all = lowest - math.log(len(scorer.scorer.tokenizer.vocabulary))
        return np.where(tokens > 0, logprobs, below_all), spellings

    def rows_of(self, judge: Judge) -> np.ndarray:
        judged = set(judge.ids)
        return self.rows[np.repeat([key in judged for key in self.lists], self._sizes)]

    def compared(self, judges: Sequence[Judge], weights: np.ndarray) -> tuple[Any, Any]:
        """By word errors, and by the chosen metric."""
        if not judges:
            return None, None
        rows = self.rows_of(judges[0])
        scores = rows[:, 0], rows @ weights
        return judges[0].error_rates(*scores), judges[-1].comparison(*scores)

    def ranked(self, weights: np.ndarray, models: Sequence[str]) -> list[list[Ranked]]:
        columns = (
            self.rows @ weights,
            self.logprobs,
            self.spellings,
            self.rows[:, 3 : 3 + len(models)],
        )
        rows, found = zip(*(column.tolist() for column in columns), strict=True), []
        for key, own in self.lists.items():
            entries = [
                Ranked(
                    key,
                    one.text,
                    score,
                    one.score,
                    logprob,
                    spelling,
                    dict(zip(models, more, strict=True)),
                    one,
                )
                for one, (score, logprob, spelling, more) in zip(own, rows, strict=False)
            ]
            found.append(sorted(entries, key=lambda entry: -entry.score))
        return found


def _judges(lists: NbestLists, source: Any, options: RescoreOptions) -> list[Judge]:
    """From the references in `source`, or else from those that the lists hold."""
    references = (
        lists.references
        if source is None
        else read_references(source, list(lists), options.encoding)
    )
    if source is None and not any(references.values()):
        return []
    return [Judge(lists, references, name) for name in dict.fromkeys(("wer", options.metric))]


def _tuning_lists(
    lists: NbestLists, options: RescoreOptions, tune_on: Any, tune_nbest: Any
) -> tuple[NbestLists, list[Judge]]:
    if tune_nbest is not None:
        if options.costs:
            raise LmbucketError("costs are for one list; put each list's cost files beside it")
        lists = read_nbest(tune_nbest, options) if tune_nbest else NbestLists()
    elif held := lists_with_references(tune_on, options.encoding):
        lists, tune_on = lists if held == lists and lists.references else held, None
    if not (judges := _judges(lists, tune_on, options)):
        raise LmbucketError(
            "the lists to tune on, such as tune_nbest, need references; give tune_on"
        )
    return lists, judges


def _feature_names(lists: NbestLists) -> list[str]:
    """The commonest first."""
    counts = Counter(name for own in lists.values() for one in own for name in one.features)
    return [name for name, _ in counts.most_common()]


def rescore(
    scorers: Sequence[TextScorer],
    nbest: Any,
    options: RescoreOptions,
    given: Mapping[str, float],
    tune_on: Any = None,
    tune_nbest: Any = None,
    references: Any = None,
) -> Rescoring:
    tunes = tune_on is not None or tune_nbest is not None
    if tunes and (given or (options.lm_weight, options.length_bonus) != (None, None)):
        raise LmbucketError(
            "tuning picks lm_weight, length_bonus and the weights; give either it or them"
        )
    # Read everything first, so that a bad line does not wait for the model.
    lists = read_nbest(nbest, options)
    tuning_lists, tuners = (
        _tuning_lists(lists, options, tune_on, tune_nbest) if tunes else (lists, [])
    )
    judges = _judges(lists, references, options)
    if not tunes:
        refuse_settings(
            options,
            ["tune_features"] + ["metric"] * (not judges),
            "there are no references to tune on",
        )

    models = [f"lm{number}" for number in range(2, len(scorers) + 1)]
    names = [name for name in _feature_names(tuning_lists) if name not in models]
    for name, value in given.items():
        require_choice("weight", name, [*models, *names])
        if not math.isfinite(value):
            raise LmbucketError(f"the weight of {name} must be a finite number, not {value}")
    if not (tunes and options.tune_features):
        names = [name for name in names if name in given]
    elif names[_MOST_TUNED_FEATURES:]:
        log.warning("tuning the commonest %d of %d features", _MOST_TUNED_FEATURES, len(names))
        del names[_MOST_TUNED_FEATURES:]

    table = tuning_table = _Table(lists, scorers, names, options.case)
    if tuning_lists is not lists:
        tuning_table = _Table(tuning_lists, scorers, names, options.case)
    if tuners:
        weights = best_weights(tuning_table.rows_of(tuners[-1]), tuners[-1].sizes, tuners[-1].cost)
    else:
        first = [
            1,
            1 if options.lm_weight is None else options.lm_weight,
            options.length_bonus or 0,
        ]
        weights = np.array([*first, *(given.get(name, 1) for name in [*models, *names])], float)
    (tuning_wer, tuned), (wer, measured) = (
        tuning_table.compared(tuners, weights),
        table.compared(judges, weights),
    )
    _, lm_weight, length_bonus, *rest = weights.tolist()
    named = {n: w for n, w in zip([*models, *names], rest, strict=True) if w or n in models}
    return Rescoring(
        table.ranked(weights, models),
        lm_weight,
        length_bonus,
        tuning_wer,
        wer,
        named,
        tuned,
        measured,
    )
