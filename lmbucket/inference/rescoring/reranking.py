"""Reranks n-best lists by a weighted sum of first-pass scores, models' scores and length."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log, refuse_settings, require_choice
from lmbucket.inference.rescoring.judging import Judges, judges_of
from lmbucket.inference.rescoring.lists import Hypothesis, Id, NbestLists
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.rescoring.references import lists_with_references, read_references
from lmbucket.inference.rescoring.table import Table
from lmbucket.inference.rescoring.tuning import held_out_figure, tuned_weights
from lmbucket.inference.scoring import TextScorer

_MAX_TUNED_FEATURES = 30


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
    metric, lists, before, no_model, after, gain and gain_interval. Where no other lists measure the
    weights, `tuned` also has held_out: each half of its lists under the other half's weights.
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


def _ranked(table: Table, weights: np.ndarray, further_models: Sequence[str]) -> list[list[Ranked]]:
    """Returns each list's hypotheses with their scores under these weights, best first."""
    scores = table.scores(weights).tolist()
    additions = table.additions(weights).tolist()
    further_scores = table.rows[:, table.model_columns[1:]].tolist()
    lists = []
    start = 0
    for key, hypotheses in table.lists.items():
        entries = {
            row: Ranked(
                key,
                hypothesis.text,
                score=hypothesis.score + additions[row],
                first_pass=hypothesis.score,
                logprob=float(table.logprobs[row]),
                spelling=float(table.spellings[row]),
                others=dict(zip(further_models, further_scores[row], strict=True)),
                hypothesis=hypothesis,
            )
            for row, hypothesis in enumerate(hypotheses, start)
        }
        lists.append([entries[row] for row in sorted(entries, key=lambda row: -scores[row])])
        start += len(hypotheses)
    return lists


def _compared(
    table: Table, judges: Judges | None, weights: np.ndarray, modelless_weights: np.ndarray
) -> tuple[Any, Any]:
    """Returns the results before and after: as word error rates, and by the chosen metric."""
    if not judges:
        return None, None
    rows = judges.chosen.rows
    before = table.before[rows]
    after = table.scores(weights)[rows]
    comparison = judges.chosen.comparison(before, after)
    comparison["no_model"] = judges.chosen.figure(table.scores(modelless_weights)[rows])
    return judges.word_errors.error_rates(before, after), comparison


def _judges(lists: NbestLists, source: Any, options: RescoreOptions) -> Judges | None:
    """Returns judges with the references in `source`, or else with any that the lists hold."""
    if source is not None:
        return judges_of(lists, read_references(source, list(lists), options), options)
    return judges_of(lists, lists.references, options) if any(lists.references.values()) else None


def _tuning_lists(
    lists: NbestLists, options: RescoreOptions, tune_on: Any, tune_nbest: Any
) -> tuple[NbestLists, Judges]:
    if tune_nbest is not None:
        if options.costs:
            raise LmbucketError("costs are for one list; put each list's cost files beside it")
        lists = read_nbest(tune_nbest, options) if tune_nbest else NbestLists()
    elif lists_in_file := lists_with_references(tune_on, options):
        tune_on = None
        if lists_in_file != lists or lists_in_file.references != lists.references:
            lists = lists_in_file
    judges = _judges(lists, tune_on, options)
    if not judges:
        raise LmbucketError(
            "the lists to tune on, such as tune_nbest, need references; give tune_on"
        )
    return lists, judges


def _feature_names(lists: NbestLists) -> list[str]:
    """Returns the names of the first pass's features, the commonest first."""
    counts = Counter(name for hypothesis in lists.hypotheses() for name in hypothesis.features)
    return [name for name, _ in counts.most_common()]


def _features_to_tune(lists: NbestLists, names: Sequence[str]) -> list[str]:
    """Returns the features that vary within a list, since no other can change a choice."""
    varying = set()
    for first, *others in lists.values():
        for other in others:
            varying |= {name for name, _ in first.features.items() ^ other.features.items()}
    names = [name for name in names if name in varying]
    if len(names) > _MAX_TUNED_FEATURES:
        log.info(
            "tuning the commonest %d of %d features; the rest keep the first pass's weights",
            _MAX_TUNED_FEATURES,
            len(names),
        )
    return names[:_MAX_TUNED_FEATURES]


def _require_model_weights(
    lists: NbestLists, options: RescoreOptions, further_models: Sequence[str], given: Mapping
) -> None:
    """Refuses a model without a weight.

    First passes score on scales a thousand times apart, so no default suits them all.
    """
    if all(
        len({hypothesis.score for hypothesis in hypotheses}) == 1 for hypotheses in lists.values()
    ):
        return  # there is no first pass to outweigh
    flags = [f"--weight {name}=W" for name in further_models if name not in given]
    if options.lm_weight is None:
        flags.insert(0, "--lm-weight W")
    if flags:
        raise LmbucketError(
            "a model's weight depends on the scale of the first pass's scores, and a wrong one "
            f"adds errors; give {' and '.join(flags)}, or tune with --tune-on REFERENCES (in "
            "Python: lm_weight, weights, tune_on)"
        )


def rescore(
    scorers: Sequence[TextScorer],
    nbest: Any,
    options: RescoreOptions,
    given: Mapping[str, float],
    tune_on: Any = None,
    tune_nbest: Any = None,
    references: Any = None,
) -> Rescoring:
    """Reranks the lists in `nbest`, with weights that are given or tuned.

    `given` has the weights of further models and of features, by name. The other arguments are
    those of `LoadedModel.rescore`.
    """
    tunes = tune_on is not None or tune_nbest is not None
    if tunes and (given or (options.lm_weight, options.length_bonus) != (None, None)):
        raise LmbucketError(
            "tuning picks lm_weight, length_bonus and the weights; give either it or them"
        )
    if tune_on is None and references is None:
        refuse_settings(options, ["references_by"], "no references are named")
    # Read everything first, so that a bad line does not wait for the model.
    lists = read_nbest(nbest, options)
    tuning_lists = lists
    tuning_judges = None
    if tunes:
        tuning_lists, tuning_judges = _tuning_lists(lists, options, tune_on, tune_nbest)
    judges = _judges(lists, references, options)

    further_models = [f"lm{number}" for number in range(2, len(scorers) + 1)]
    features = [name for name in _feature_names(tuning_lists) if name not in further_models]
    for name, weight in given.items():
        require_choice("weight", name, [*further_models, *features])
        if not math.isfinite(weight):
            raise LmbucketError(f"the weight of {name} must be a finite number, not {weight}")
    if tunes:
        features = _features_to_tune(tuning_lists, features) if options.tune_features else []
    else:
        unused = ["tune_features"] if judges else ["tune_features", "metric"]
        refuse_settings(options, unused, "there are no references to tune on")
        _require_model_weights(lists, options, further_models, given)
        features = [name for name in features if name in given]
    names = [*further_models, *features]

    table = tuning_table = Table(lists, scorers, features, options)
    if tuning_lists is not lists:
        tuning_table = Table(tuning_lists, scorers, features, options)
    if tuning_judges:
        weights = tuned_weights(tuning_table, tuning_judges.chosen)
        modelless_weights = tuned_weights(tuning_table, tuning_judges.chosen, with_models=False)
    else:
        lm_weight = 1 if options.lm_weight is None else options.lm_weight
        named_weights = [given.get(name, 1) for name in names]
        weights = np.array([1, lm_weight, options.length_bonus or 0, *named_weights], float)
        modelless_weights = weights.copy()
        modelless_weights[table.model_columns] = 0

    tuning_wer, tuned = _compared(tuning_table, tuning_judges, weights, modelless_weights)
    wer, measured = _compared(table, judges, weights, modelless_weights)
    is_measured_elsewhere = judges and tuning_lists is not lists
    if tuning_judges and tuned["lists"] > 1 and not is_measured_elsewhere:
        tuned["held_out"] = held_out_figure(tuning_table, tuning_judges.chosen)
    _, lm_weight, length_bonus, *named_weights = weights.tolist()
    by_name = zip(names, named_weights, strict=True)
    return Rescoring(
        _ranked(table, weights, further_models),
        lm_weight,
        length_bonus,
        tuning_wer,
        wer,
        {name: weight for name, weight in by_name if weight or name in further_models},
        tuned,
        measured,
    )
