"""What makes one choice of hypotheses better than another."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance.Levenshtein import distance

from lmbucket.extras import require_extra
from lmbucket.inference.rescoring.writing import in_unspaced_script, is_chinese

_CHRF_ORDERS = range(1, 7)
_CHRF_BETA = 2


@dataclass(frozen=True)
class CorpusMetric:
    """Statistics that add up over a corpus, and the figure that their sums give."""

    name: str
    statistics: Callable[[str, str], Sequence[int]]  # of a text and its reference
    figure: Callable[[np.ndarray], float]
    counts_errors: bool  # then lower is better, and the statistics are errors and length


def _error_rate(name: str, units: Callable[[str], Sequence[str]]) -> CorpusMetric:
    def statistics(text: str, reference: str) -> tuple[int, int]:
        return distance(units(text), units(reference)), len(units(reference))

    def figure(sums: np.ndarray) -> float:
        errors, length = sums
        return float(errors / max(1, length))

    return CorpusMetric(name, statistics, figure, counts_errors=True)


def _bleu(tokenizer: str) -> CorpusMetric:
    bleu = require_extra("sacrebleu", "--metric bleu").BLEU(tokenize=tokenizer)

    def statistics(text: str, reference: str) -> list[int]:
        score = bleu.corpus_score([text], [[reference]])
        return [score.sys_len, score.ref_len, *score.counts, *score.totals]

    def figure(sums: np.ndarray) -> float:
        length, reference_length, *ngrams = sums.astype(int).tolist()
        matches, totals = ngrams[: bleu.max_ngram_order], ngrams[bleu.max_ngram_order :]
        return bleu.compute_bleu(
            matches, totals, length, reference_length, bleu.smooth_method
        ).score

    return CorpusMetric("bleu", statistics, figure, counts_errors=False)


def _character_ngrams(text: str, order: int) -> Counter[str]:
    letters = "".join(text.split())
    return Counter(letters[start : start + order] for start in range(len(letters) - order + 1))


def _chrf_statistics(text: str, reference: str) -> list[int]:
    """Returns, for each order, how many n-grams the text has, the reference, and both.

    sacrebleu has no public call for these counts. The tests hold the result to its chrF.
    """
    statistics = []
    for order in _CHRF_ORDERS:
        in_text, in_reference = _character_ngrams(text, order), _character_ngrams(reference, order)
        statistics += [
            in_text.total() if in_reference else 0,
            in_reference.total(),
            (in_text & in_reference).total(),
        ]
    return statistics


def _chrf(sums: np.ndarray) -> float:
    orders = sums.reshape(-1, 3)
    in_text, in_reference, matches = orders[orders[:, :2].all(axis=1)].T
    if not matches.any():
        return 0.0
    precision, recall = (matches / in_text).mean(), (matches / in_reference).mean()
    factor = _CHRF_BETA**2
    return float(100 * (1 + factor) * precision * recall / (factor * precision + recall))


def _bleu_tokenizer_for(references: Collection[str]) -> str:
    """Returns the name of the tokenizer of sacrebleu's that suits the references' script.

    The usual one splits at spaces, so it would make one word of a Chinese sentence.
    """
    if is_chinese(references):
        return "zh"
    return "char" if in_unspaced_script(references) else "13a"


def corpus_metric(
    name: str, references: Collection[str], bleu_tokenizer: str | None = None
) -> CorpusMetric:
    if name == "bleu":
        return _bleu(bleu_tokenizer or _bleu_tokenizer_for(references))
    if name == "chrf":
        return CorpusMetric(name, _chrf_statistics, _chrf, counts_errors=False)
    return _error_rate(name, str.split if name == "wer" else str)
