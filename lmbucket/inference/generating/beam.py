"""Beam search, without a length penalty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmbucket.inference.generating.decoder import Decoder
from lmbucket.inference.generating.draft import Draft
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.models.scorer import Scorer

_SCORES_AT_A_TIME = 1 << 21


@dataclass(frozen=True)
class _Hypothesis:
    logprob: float
    draft: Draft
    row: int  # in the decoder's last step

    @property
    def is_closed(self) -> bool:
        return self.draft.ending in ("end", "stop")


def _best(hypotheses: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.logprob)[:count]


def _top_indices(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argpartition(-values, min(count, len(values)) - 1)[:count])


def _extend(
    beam: list[_Hypothesis], decoder: Decoder, scores: np.ndarray, first_row: int, width: int
) -> list[_Hypothesis]:
    """Returns the best one-word extensions of a beam whose `scores` start at `first_row`."""
    vocab_size = scores.shape[1]
    rows_at_a_time = max(1, _SCORES_AT_A_TIME // vocab_size)
    # The best of each block of rows: log-probabilities, and indices into the flattened beam.
    totals = np.zeros(0)
    indices = np.zeros(0, int)
    for start in range(0, len(beam), rows_at_a_time):
        so_far = [[hypothesis.logprob] for hypothesis in beam[start : start + rows_at_a_time]]
        row = first_row + start
        block_totals = (scores[row : row + len(so_far)] + so_far).ravel()
        top = _top_indices(block_totals, width)
        totals = np.append(totals, block_totals[top])
        indices = np.append(indices, top + start * vocab_size)
    top = _top_indices(totals, width)
    extensions = []
    for total, index in zip(totals[top].tolist(), indices[top].tolist(), strict=True):
        if total > -np.inf:
            parent, word = divmod(index, vocab_size)
            row = first_row + parent
            draft = beam[parent].draft.extended(word, decoder.logprob(row, word))
            extensions.append(_Hypothesis(total, draft, row))
    return extensions


def beam_search(
    scorer: Scorer, drafts: Sequence[Draft], width: int, options: GenerateOptions
) -> list[Draft]:
    """Returns `options.count` finished texts for each of the new drafts in turn."""
    decoder = Decoder(scorer, [draft.prompt.ids for draft in drafts], options)
    beams = [[_Hypothesis(0.0, draft, row)] for row, draft in enumerate(drafts)]
    ended: list[list[_Hypothesis]] = [[] for _ in beams]
    while True:
        scores = decoder.step()
        first_row = 0
        for number, beam in enumerate(beams):
            extensions = _extend(beam, decoder, scores, first_row, width) if beam else []
            first_row += len(beam)
            closed = [hypothesis for hypothesis in extensions if hypothesis.is_closed]
            done = _best(ended[number] + closed, options.count)
            ended[number] = done
            # Log-probabilities only fall, so what is behind enough ended texts stays behind.
            floor = done[-1].logprob if len(done) == options.count else -np.inf
            beams[number] = [
                hypothesis
                for hypothesis in extensions
                if not hypothesis.is_closed and hypothesis.logprob > floor
            ]
        del scores  # before the next are made
        alive = [hypothesis for beam in beams for hypothesis in beam]
        if not alive or alive[0].draft.ending == "length":
            break
        rows = [hypothesis.row for hypothesis in alive]
        decoder.follow(rows, [hypothesis.draft.ids[-1] for hypothesis in alive])
    return [
        hypothesis.draft
        for done, beam in zip(ended, beams, strict=True)
        for hypothesis in _ranked(done, beam, options.count)
    ]


def _ranked(done: list[_Hypothesis], cut_short: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    """Returns `count` texts, the ended ones first.

    A tiny vocabulary may offer fewer; the last then repeats.
    """
    texts = done + _best(cut_short, count)
    return (texts + texts[-1:] * count)[:count]
