from dataclasses import dataclass

import tyro

from lmbucket.cli.arguments import print_json
from lmbucket.cli.model_flags import ScoringFlags
from lmbucket.errors import log


@dataclass(frozen=True, kw_only=True)
class Flags(ScoringFlags):
    """Rerank n-best lists by first-pass score + lm_weight * logprob + length_bonus * words."""

    nbest: tyro.conf.Positional[str]
    """`ID ||| TEXT ||| FEATURES ||| SCORE` lines, or JSON Lines with id, text and score."""
    lm_weight: float | None = None
    """The weight of the model's log-probability; 1 unless given or tuned."""
    length_bonus: float | None = None
    """Added for each word; 0 unless given or tuned."""
    tune_on: str | None = None
    """References to pick both weights on: a line for each list, `ID ||| TEXT`, or JSON Lines."""
    tune_nbest: str | None = None
    """The lists that --tune-on belongs to, if they are not NBEST."""
    references: str | None = None
    """References for NBEST, only to report word error rates."""
    all: bool = False
    """Print every hypothesis, best first, in Moses format."""
    batch_size: int = 128
    """Hypotheses at a time; the result does not depend on it."""
    encoding: str | None = None
    """The files' encoding, if it is not detected."""


def main(flags: Flags) -> None:
    names = ("lm_weight", "length_bonus", "tune_on", "tune_nbest", "references", "encoding")
    options = {name: getattr(flags, name) for name in names}
    result = flags.load().rescore(
        flags.nbest, batch_size=flags.batch_size, pll=flags.pll, stride=flags.stride, **options
    )
    if flags.tune_on is not None:
        log.info(
            "tuned: --lm-weight %.6g --length-bonus %.6g", result.lm_weight, result.length_bonus
        )
    for title, rates in (("tuning", result.tuning_wer), ("reference", result.wer)):
        if rates:
            figures = ", ".join(f"{key} {rates[key]:.2%}" for key in ("before", "after", "oracle"))
            log.info("word error rate on %d %s lists: %s", rates["lists"], title, figures)
    for ranked in result.lists:
        for one in ranked if flags.all else ranked[:1]:
            if flags.json:
                print_json(one)
            elif flags.all:
                features = f"first_pass= {one.first_pass} logprob= {one.logprob:.4f}"
                print(f"{one.id} ||| {one.text} ||| {features} ||| {one.score:.4f}")
            else:
                print(one.text)
