"""How to rescore. Apart from the work, so that a command's flags load without MXNet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lmbucket.errors import LmbucketError, require_choice

ListFormat = Literal["moses", "jsonl", "array", "mlm-scoring", "fairseq", "kaldi", "espnet"]
Metric = Literal["wer", "cer", "bleu", "chrf"]
Case = Literal["lower", "upper", "sentence"]


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    format: ListFormat | None = None
    """That of the lists, if it is not recognised. Marian's is moses."""
    costs: Sequence[str] = ()
    """Kaldi's cost files, the acoustic one first, if they are not beside its text."""
    acoustic_scale: float | None = None
    """On Kaldi's acoustic costs (default: 0.1)."""
    encoding: str | None = None
    """The files' encoding, if it is not detected."""


@dataclass(frozen=True, kw_only=True)
class RescoreOptions(ListOptions):
    lm_weight: float | None = None
    """The weight of the model's log-probability; 1 unless given or tuned."""
    length_bonus: float | None = None
    """Added for each word; 0 unless given or tuned."""
    metric: Metric = "wer"
    """What is tuned and reported: word or character errors, BLEU or chrF."""
    tune_features: bool = True
    """Whether tuning also weighs the first pass's features anew."""
    case: Case | None = None
    """The case in which the models see the texts. The output keeps its own."""

    def __post_init__(self) -> None:
        for name in ("lm_weight", "length_bonus", "acoustic_scale"):
            if not math.isfinite(getattr(self, name) or 0):
                raise LmbucketError(f"{name} must be a finite number, not {getattr(self, name)}")
        for name, choices in (("format", ListFormat), ("metric", Metric), ("case", Case)):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), get_args(choices))
