import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import tyro

from lmbucket.cli.model_flags import EndFlags, ScoringFlags, values_of
from lmbucket.cli.output import print_json, print_record
from lmbucket.errors import LmbucketError, log, refuse_settings
from lmbucket.inference.rescoring.lists import as_number
from lmbucket.inference.rescoring.moses import moses_line
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.score_options import ContextOptions

if TYPE_CHECKING:
    from lmbucket.inference.rescoring.reranking import Ranked

_TITLES = {"wer": "word error rate", "cer": "character error rate", "bleu": "BLEU", "chrf": "chrF"}


@dataclass(frozen=True, kw_only=True)
class Flags(RescoreOptions, EndFlags, ScoringFlags):
    """Rerank n-best lists by first-pass score + lm_weight * logprob + length_bonus * words."""

    nbest: tyro.conf.Positional[str]
    """A file or folder from Kaldi, ESPnet, fairseq, Marian, Moses or mlm-scoring, or in JSON."""
    also: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """A further model, named lm2, then lm3 and so on. Give its --weight, or tune it."""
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
    weights = {}
    for given in flags.weight:
        name, _, value = given.rpartition("=")
        if not name or name in weights or not math.isfinite(as_number(value)):
            raise LmbucketError("write each --weight once, as NAME=NUMBER, such as lm2=0.5")
        weights[name] = as_number(value)
    return weights


def _report(title: str, comparison: dict[str, Any]) -> None:
    is_error_rate = "oracle" in comparison

    def spell(figure: float) -> str:
        return f"{figure:.2%}" if is_error_rate else f"{figure:.2f}"

    figures = ", ".join(
        f"{name} {spell(comparison[name])}"
        for name in ("before", "after", "oracle")
        if name in comparison
    )
    gain = comparison["gain"]
    low, high = comparison["gain_interval"]
    noise = ", so it may be noise" if low <= 0 < gain else ""
    parts = [
        f"{_TITLES[comparison['metric']]} on {comparison['lists']} {title} lists: {figures}",
        f"gain {spell(gain)} (95% bootstrap interval {spell(low)} to {spell(high)}{noise})",
        f"with no model {spell(comparison['no_model'])}",
    ]
    if "held_out" in comparison:
        parts.append(f"held out {spell(comparison['held_out'])}")
    log.info("%s", "; ".join(parts))


def _print(entry: "Ranked", flags: Flags) -> None:
    assert entry.hypothesis is not None
    scores = {
        "first_pass": entry.first_pass,
        "logprob": entry.logprob,
        "spelling": entry.spelling,
        **entry.others,
    }
    if flags.json:
        record: dict[str, Any] = {
            "id": entry.id,
            "text": entry.text,
            "score": entry.score,
            **scores,
        }
        if entry.hypothesis.features:
            record["features"] = entry.hypothesis.features
        print_json(record)
    elif flags.all:
        print(moses_line(entry.id, entry.hypothesis, scores, entry.score))
    else:
        line = " ".join(entry.text.split())
        print_record(f"{entry.id} {line}".rstrip() if flags.with_ids else line)


def main(flags: Flags) -> None:
    if flags.all or flags.json:
        refuse_settings(flags, ["with_ids"], "--all and --json have the ids already")
    weights = _weights(flags)  # so that a wrong one need not wait for the model to load
    result = flags.load().rescore(
        flags.nbest,
        tune_on=flags.tune_on,
        tune_nbest=flags.tune_nbest,
        references=flags.references,
        also=flags.also,
        weights=weights,
        batch_size=flags.batch_size,
        **values_of(flags, RescoreOptions, EndFlags, ContextOptions),
    )
    if result.tuned:
        more = "".join(f" --weight {name}={value:.6g}" for name, value in result.weights.items())
        log.info(
            "tuned: --lm-weight %.6g --length-bonus %.6g%s",
            result.lm_weight,
            result.length_bonus,
            more,
        )
    for title, comparison in (("tuning", result.tuned), ("reference", result.measured)):
        if comparison:
            _report(title, comparison)
    for ranked in result.lists:
        for entry in ranked if flags.all else ranked[:1]:
            _print(entry, flags)
