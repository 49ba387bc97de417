"""How to rescore. Apart from the work, so that a command's flags load without MXNet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lmbucket.errors import LmbucketError, require_choice

ListFormat = Literal["moses", "jsonl", "array", "mlm-scoring", "fairseq", "kaldi", "espnet"]
SharedIds = Literal["join", "renumber"]
FirstPass = Literal["score", "cost"]
ReferencesBy = Literal["id", "line"]
Metric = Literal["wer", "cer", "bleu", "chrf"]
BleuTokenizer = Literal["13a", "intl", "zh", "char", "none"]
Case = Literal["lower", "upper", "sentence", "keep"]
Markup = Literal["undo", "keep"]

_CHOICES = {
    "format": ListFormat,
    "shared_ids": SharedIds,
    "first_pass": FirstPass,
    "references_by": ReferencesBy,
    "metric": Metric,
    "bleu_tokenizer": BleuTokenizer,
    "case": Case,
    "markup": Markup,
}


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    format: ListFormat | None = None
    """That of the lists, if it is not recognised. Marian's and Nematus's is moses."""
    shared_ids: SharedIds | None = None
    """Where an id comes again: join the parts into one list, or number all lists anew from 0."""
    first_pass: FirstPass | None = None
    """Take each hypothesis's number as written: a score is better higher, and a cost lower."""
    costs: Sequence[str] = ()
    """Kaldi's cost files, if they are not beside its text. The acoustic one is ac_cost or acwt,
    or else comes first."""
    acoustic_scale: float | None = None
    """On Kaldi's acoustic costs (default: 0.1)."""
    references_by: ReferencesBy | None = None
    """How references find their lists, where they could be read either way."""
    encoding: str | None = None
    """The files' encoding, if it is not detected."""


@dataclass(frozen=True, kw_only=True)
class RescoreOptions(ListOptions):
    lm_weight: float | None = None
    """The weight of the model's log-probability. Give it, or tune it."""
    length_bonus: float | None = None
    """Added for each word; 0 unless given or tuned."""
    metric: Metric | None = None
    """What is tuned and reported: word errors (the default), character errors, BLEU or chrF."""
    bleu_tokenizer: BleuTokenizer | None = None
    """sacrebleu's (default: zh for Chinese, char for other scripts without spaces, else 13a)."""
    tune_features: bool = True
    """Whether tuning also weighs the first pass's features anew."""
    case: Case | None = None
    """The case in which the models see the texts (default: as written, but lists in capitals are
    lowered for a model that knows lower case). The output keeps its own."""
    markup: Markup | None = None
    """Whether the models see &apos;, @@ and the like (default: only one with such words does)."""

    def __post_init__(self) -> None:
        for name in ("lm_weight", "length_bonus", "acoustic_scale"):
            if not math.isfinite(getattr(self, name) or 0):
                raise LmbucketError(f"{name} must be a finite number, not {getattr(self, name)}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), get_args(choices))
        if self.bleu_tokenizer and self.metric != "bleu":
            raise LmbucketError("--bleu-tokenizer is for --metric bleu; give both or neither")
