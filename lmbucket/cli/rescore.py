import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tyro

from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.cli.output import print_json, print_record
from lmbucket.errors import LmbucketError, log, refuse_settings
from lmbucket.inference.rescoring.lists import as_number
from lmbucket.inference.rescoring.moses import moses_line
from lmbucket.inference.rescoring.options import RescoreOptions

if TYPE_CHECKING:
    from lmbucket.inference.rescoring.reranking import Ranked

_TITLES = {"wer": "word error rate", "cer": "character error rate", "bleu": "BLEU", "chrf": "chrF"}


@dataclass(frozen=True, kw_only=True)
class Flags(RescoreOptions, ScoringFlags):
    """Rerank n-best lists by first-pass score + lm_weight * logprob + length_bonus * words."""

    nbest: tyro.conf.Positional[str]
    """Lists from Kaldi, ESPnet, fairseq, Marian, Moses or mlm-scoring, or in JSON."""
    also: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """A further model, named lm2, then lm3 and so on. Its weight is 1 unless given or tuned."""
    weight: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """NAME=NUMBER, for a further model, or to add one of the first pass's features."""
    tune_on: str | None = None
    """References to pick the weights on, or lists that hold their own."""
    tune_nbest: str | None = None
    """The lists to tune on, if they are not NBEST."""
    references: str | None = None
    """References for NBEST, only to measure the result."""
    all: bool = False
    """Print every hypothesis, best first, in Moses format."""
    with_ids: bool = False
    """Print `ID TEXT`, as Kaldi's and ESPnet's scorers take it."""
    batch_size: int = 128
    """Hypotheses at a time; the result does not depend on it."""


def _weights(flags: Flags) -> dict[str, float]:
    found = {
        name: as_number(value) for name, _, value in (own.rpartition("=") for own in flags.weight)
    }
    if "" in found or not all(map(math.isfinite, found.values())):
        raise LmbucketError("write each --weight as NAME=NUMBER, such as lm2=0.5")
    return found


def _say(title: str, found: dict[str, Any]) -> None:
    form = "{:.2%}" if "oracle" in found else "{:.2f}"
    figures = (f"{n} {form.format(found[n])}" for n in ("before", "after", "oracle") if n in found)
    gain, low, high = map(form.format, (found["gain"], *found["gain_interval"]))
    noise = ", so it may be noise" * (found["gain_interval"][0] <= 0 < found["gain"])
    log.info(
        "%s on %d %s lists: %s; gain %s (95%% bootstrap interval %s to %s%s)",
        *(
            _TITLES[found["metric"]],
            found["lists"],
            title,
            ", ".join(figures),
            gain,
            low,
            high,
            noise,
        ),
    )


def _print(one: "Ranked", flags: Flags) -> None:
    assert one.hypothesis is not None
    ours = {
        "first_pass": one.first_pass,
        "logprob": one.logprob,
        "spelling": one.spelling,
        **one.others,
    }
    if flags.json:
        features = {"features": one.hypothesis.features} if one.hypothesis.features else {}
        print_json({"id": one.id, "text": one.text, "score": one.score, **ours, **features})
    elif flags.all:
        print(moses_line(one.id, one.hypothesis, ours, one.score))
    else:
        print_record(f"{one.id} {one.text}".rstrip() if flags.with_ids else one.text)


def main(flags: Flags) -> None:
    if flags.all or flags.json:
        refuse_settings(flags, ["with_ids"], "--all and --json have the ids already")
    names = "tune_on", "tune_nbest", "references", "also", "batch_size", "pll", "stride"
    options = values_of(RescoreOptions, flags, *names)
    options["weights"] = _weights(flags)
    result = flags.load().rescore(flags.nbest, **options)
    if result.tuned:
        more = "".join(f" --weight {name}={value:.6g}" for name, value in result.weights.items())
        log.info(
            "tuned: --lm-weight %.6g --length-bonus %.6g%s",
            result.lm_weight,
            result.length_bonus,
            more,
        )
    for title, found in (("tuning", result.tuned), ("reference", result.measured)):
        if found:
            _say(title, found)
    for ranked in result.lists:
        for one in ranked if flags.all else ranked[:1]:
            _print(one, flags)
