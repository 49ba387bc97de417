"""The numbers that rescoring weighs: a row for each hypothesis."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median_low

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import NbestLists
from lmbucket.inference.rescoring.markup import MODEL_MARKS, marks_unknown_to, undone
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.rescoring.writing import count_words, in_capitals, knows_lower_case
from lmbucket.inference.scoring import TextScorer
from lmbucket.tokenization.tokenizer import Tokenizer

FIRST_PASS, MODEL, WORDS, FURTHER = range(4)  # the columns; further models, then features

_CASES: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "upper": str.upper,
    "sentence": str.capitalize,
    "keep": str,
}
# A hypothesis is ruled out this many usual gaps behind its list's best, within these bounds.
_USUAL_GAPS = 1000
_NEAREST = 100
_FARTHEST = 1e9


def _as_the_model_reads(
    texts: list[str], tokenizer: Tokenizer, options: RescoreOptions
) -> list[str]:
    if options.markup != "keep":
        marks = MODEL_MARKS if options.markup == "undo" else marks_unknown_to(tokenizer)
        texts = undone(texts, marks)
    case = options.case
    if case is None:
        lowers = in_capitals(texts) and knows_lower_case(tokenizer.vocabulary.tokens)
        case = "lower" if lowers else "keep"
    return list(map(_CASES[case], texts))


def _first_pass_column(lists: NbestLists) -> np.ndarray:
    """Returns each score less its list's best, so that a huge one swallows no additions.

    Decoders rule a hypothesis out with -inf, or with a stand-in such as -1e10. All become -inf.
    """
    behind, gaps = [], []
    for hypotheses in lists.values():
        scores = sorted({hypothesis.score for hypothesis in hypotheses})
        best = scores[-1]
        behind += [
            0.0 if hypothesis.score == best else hypothesis.score - best
            for hypothesis in hypotheses
        ]
        gaps += [higher - lower for lower, higher in pairwise(scores)]
    usual_gap = median_low(gaps) if gaps else 0
    limit = min(max(_USUAL_GAPS * usual_gap, _NEAREST), _FARTHEST)
    column = np.array(behind)
    return np.where(column > -limit, column, -math.inf)


class Table:
    """`rows` has a row for each hypothesis of all lists, and a column for each weight.

    `in_play` marks the hypotheses that the first pass has not ruled out.
    """

    def __init__(
        self,
        lists: NbestLists,
        scorers: Sequence[TextScorer],
        features: Sequence[str],
        options: RescoreOptions,
    ) -> None:
        self.lists = lists
        self.model_columns = [MODEL, *range(FURTHER, FURTHER + len(scorers) - 1)]
        self._sizes = [len(hypotheses) for hypotheses in lists.values()]
        hypotheses = lists.hypotheses()
        first_pass = _first_pass_column(lists)
        self.in_play = np.isfinite(first_pass)
        feature_columns = [self._feature(name) for name in features]

        texts = [hypothesis.text for hypothesis in hypotheses]
        scored = [self._scored(scorer, texts, options) for scorer in scorers]
        self.logprobs, self.spellings = scored[0]
        model, *further = (logprobs - spellings for logprobs, spellings in scored)
        words = list(map(count_words, texts if options.markup == "keep" else undone(texts)))
        self.rows = np.column_stack([first_pass, model, words, *further, *feature_columns])
        # What the first pass chose by.
        self.before = np.array(
            [
                hypothesis.score if hypothesis.decoder_score is None else hypothesis.decoder_score
                for hypothesis in hypotheses
            ]
        )

    def _feature(self, name: str) -> np.ndarray:
        values = [hypothesis.features.get(name, 0.0) for hypothesis in self.lists.hypotheses()]
        column = np.where(self.in_play, values, 0.0)
        largest = np.abs(column).argmax()
        if abs(column[largest]) >= _FARTHEST:
            key = np.repeat(np.array(list(self.lists), object), self._sizes)[largest]
            raise LmbucketError(
                f"list {key!r}: the feature {name} is {column[largest]:g}, which cannot be "
                "weighed; mend it, or leave it out of --weight and give --no-tune-features"
            )
        return column

    def _scored(
        self, scorer: TextScorer, texts: list[str], options: RescoreOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each text's log-probability, and the further cost of its unknown words."""
        tokenizer = scorer.scorer.tokenizer
        scores = scorer.texts(_as_the_model_reads(texts, tokenizer, options))
        logprobs, spellings, tokens = np.array(
            [(score.logprob, score.spelling_cost(tokenizer).nats, score.tokens) for score in scores]
        ).T
        # With no token to score in an empty text, as under BERT or without the end token, a model
        # would call it certain.
        starts = np.cumsum([0, *self._sizes[:-1]])
        lowest = np.minimum.reduceat(logprobs - spellings, starts).repeat(self._sizes)
        below_all = lowest - math.log(len(tokenizer.vocabulary))
        return np.where(tokens > 0, logprobs, below_all), spellings

    def additions(self, weights: np.ndarray) -> np.ndarray:
        """Returns what the weights add to each first-pass score."""
        with np.errstate(over="ignore", invalid="ignore"):
            additions = self.rows[:, MODEL:] @ weights[MODEL:]
        if not np.isfinite(additions).all():
            raise LmbucketError("the weighted scores overflow; give smaller weights")
        return additions

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """Returns each hypothesis's weighted score. Scores compare only within a list."""
        return self.rows[:, FIRST_PASS] + self.additions(weights)
