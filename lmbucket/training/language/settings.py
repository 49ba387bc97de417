"""The settings of `train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import tyro

from lmbucket.batching.language.held_out import ContextRule
from lmbucket.batching.language.sentences import BucketOptions
from lmbucket.errors import LmbucketError, refuse_settings, require_integers
from lmbucket.kernels.native import Precision, require_trainable
from lmbucket.models.flags import TrainFlags
from lmbucket.training.language import example_flags
from lmbucket.training.settings import RunSettings

SINGLE_CORPUS = "text"
_UNUSED_IN = {
    "sentence": ["window"],
    "stream": ["batch_tokens", "buckets", "num_buckets", "max_length", "overlong"],
}


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """One [corpora.NAME] table."""

    train: str
    valid: str | None = None
    test: str | None = None
    weight: float | None = None
    second_weight: float | None = None  # for the alternating sampler


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    train: str | None = None
    """The training text: a file, a folder, a prepared store, or - for standard input."""
    valid: str | None = None
    """Held-out text, measured after each epoch to pick the best model."""
    test: str | None = None
    """Held-out text, measured once on the best model."""
    model: str = "lstm"
    """lstm, gru, rnn, rnn_relu, awd, gpt, llama, a name from `lmbucket zoo list`, or your own."""
    samples: int | None = None
    """Train with a sampled softmax over this many drawn words. Measuring uses the full one."""
    context: Literal["sentence", "stream"] | None = None
    """Start each sentence afresh, or carry the state (default: sentence, or as --init did)."""
    window: int = 35
    """Tokens in each row of a batch, with --context stream."""
    precision: Precision = "float32"
    """int16 (on any CPU) and bf16 round the factors of matrix products. int8 cannot train."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(BucketOptions, RunSettings, TrainFlags, ModelOptions):
    """Train a language model. Running the same command again resumes it.

    The flags of MXNet's examples work too, such as --num-hidden, --mom and --wd.
    """

    corpora: tyro.conf.Suppress[dict[str, Corpus]] = field(default_factory=dict)

    COMMAND = "train"
    RUN = "lmbucket.training.language.job:run"
    NETWORK_FLAGS = TrainFlags

    def __post_init__(self) -> None:
        BucketOptions.__post_init__(self)
        RunSettings.__post_init__(self)
        require_trainable(self.precision)
        require_integers(self, "samples", "window")

    @staticmethod
    def respelt(flags: Mapping[str, Any]) -> dict[str, Any]:
        return example_flags.respelt(flags)

    @classmethod
    def _rivals(cls, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        return {
            "batch_size": ["batch_tokens"],
            "batch_tokens": ["batch_size"],
            "buckets": ["num_buckets", "max_length"],
            "num_buckets": ["buckets"],
            "max_length": ["buckets"],
            "context": _UNUSED_IN.get(str(flags.get("context")), []),
        }

    def check(self) -> None:
        super().check()
        self.refuse_unused(self.named_corpora())
        if not self.corpora:
            refuse_settings(self, ("sampler", "temperature"), "there is one corpus, and no mix")
        if self.buckets:
            refuse_settings(self, ("num_buckets", "max_length"), "--buckets fixes the buckets")

    def in_context(self, trained_by: ContextRule) -> ContextRule:
        """Returns the rule to train by: the one given, or else `trained_by`."""
        rule = self.context or trained_by
        how = "--batch-size and --window" if rule == "stream" else "buckets"
        refuse_settings(self, _UNUSED_IN[rule], f"with --context {rule}, batches go by {how}")
        if self.batch_tokens:
            refuse_settings(self, ["batch_size"], "--batch-tokens sizes the batches")
        return rule

    def within(self, positions: int, rule: ContextRule) -> "TrainSettings":
        """Returns the settings with defaults lowered, so that no row outgrows the positions."""
        if rule == "stream":
            name, longest = "window", self.window
        elif self.buckets:
            name, longest = "buckets", max(self.buckets)
        else:
            name, longest = "max_length", self.max_length
        if longest <= positions:
            return self
        if name in self.given:
            raise LmbucketError(
                f"rows of {longest} tokens do not fit the model's {positions} positions; lower "
                f"--{name.replace('_', '-')}"
            )
        if rule == "stream":
            return replace(self, window=positions)
        return replace(self, max_length=positions)

    def named_corpora(self) -> dict[str, Corpus]:
        if self.corpora and (self.train or self.valid or self.test):
            raise LmbucketError("give either --train, --valid and --test, or [corpora.NAME] tables")
        if self.corpora:
            return self.corpora
        if self.train is None:
            raise LmbucketError("no training text was named; give --train FILE")
        return {SINGLE_CORPUS: Corpus(train=self.train, valid=self.valid, test=self.test)}


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(TrainSettings):
    """Time the training loop on one repeated batch and on real ones, and its data alone."""

    layout: Literal["TN", "NT"] = "TN"
    """Time-major or batch-major, for the figure of a DataIter over the same batches."""
    seconds: float = 5.0
    """How long to time the model for, each time."""

    RUN = "lmbucket.training.language.speed:run"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers > 1:
            raise LmbucketError("speed times one process; leave out --workers")
        if not 0 < self.seconds < 3600:
            raise LmbucketError(f"seconds must be above 0 and below 3600, not {self.seconds!r}")
