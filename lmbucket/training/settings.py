"""The settings of every training run. Each is a flag and a key of the TOML file."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import tyro

from lmbucket.batching.mixing.mix import UNUSED_BY, MixOptions
from lmbucket.errors import LmbucketError, refuse_settings, require_fractions, require_integers
from lmbucket.models.settings import check_settings
from lmbucket.tokenization.tokenizer import TEXT_RULES, TextOptions

DEFAULT_EPOCHS = 6
TOKENIZER_SETTINGS = ("tokenizer", "vocab", "max_vocab", "min_count")


class Rates(NamedTuple):
    lr: float
    clip: float
    weight_decay: float


@dataclass(frozen=True, kw_only=True)
class RunSettings(MixOptions, TextOptions):
    out: Path | None = None
    """The model folder. Running the same command again resumes from it."""
    config: Path | None = None
    """A TOML file of settings, which flags override."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float | None = None
    """The peak learning rate (default: 0.005, or 10 * (1 - momentum) for sgd; less for gpt)."""
    momentum: float = 0.0
    """For sgd."""
    clip: float | None = None
    """The largest gradient norm; 0 for no limit (default: 1, or 0.25 for sgd)."""
    weight_decay: float | None = None
    """Of the matrices: decoupled for adamw (default: 0.1), else in the gradient (default: 0)."""
    warmup: int | None = None
    """Steps over which the rate rises (default: 100, or a tenth of a shorter run)."""
    schedule: Literal["linear", "cosine", "plateau", "constant"] = "linear"
    """How the rate falls; plateau quarters it after each epoch that is no better."""
    accumulate: int = 1
    """Batches in a step."""
    epochs: int | None = None
    """The length of the run (default: 6, or --max-steps if that is given)."""
    max_steps: int | None = None
    """Stop after this many steps. Beside --epochs it pauses the run and keeps its schedule."""
    patience: int | None = None
    """Stop early after this many epochs in a row that are no better."""
    seed: int = 0
    threads: int | None = None
    """Threads in each process (default: all cores, shared between workers)."""
    ctx: str = "cpu"
    """The contexts that each batch is split over, such as gpu:0,gpu:1."""
    workers: int = 1
    """Processes that each batch is split over, on this machine."""
    worker_timeout: float = 600.0
    """Seconds that a worker waits for the others before it gives up."""
    kernels: bool = True
    """Use the C kernels on a CPU; --no-kernels runs stock MXNet operators."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, beside those by time and at each epoch's end."""
    checkpoint_minutes: float = 5.0
    """Minutes between checkpoints."""
    keep_checkpoints: int = 3
    log_every: int = 50
    """Steps between records in metrics.jsonl."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the model folder."""
    json: bool = False
    """Print the result as one JSON object."""
    init: str | None = None
    """Start from this model and its tokenizer: a folder, hf:OWNER/NAME or a zoo name."""
    network: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict)  # without a flag
    given: tyro.conf.Suppress[tuple[str, ...]] = ()  # the names that a recipe or a flag has set

    COMMAND: ClassVar[str]
    RUN: ClassVar[str]  # "module:function", named so that MXNet loads only once threads are set
    NETWORK_FLAGS: ClassVar[Any]  # the base class whose flags go to the architecture's Config

    def __post_init__(self) -> None:
        MixOptions.__post_init__(self)
        TextOptions.__post_init__(self)
        check_settings(self)
        require_integers(self, "accumulate", "epochs", "max_steps", "patience", "threads")
        require_integers(self, "workers", "checkpoint_every", "keep_checkpoints", "log_every")
        require_integers(self, "warmup", "seed", minimum=0)
        require_fractions(self, "momentum")
        for name in ("lr", "clip", "weight_decay", "worker_timeout", "checkpoint_minutes"):
            value = getattr(self, name)
            may_be_zero = name in ("clip", "weight_decay")
            if value is not None and not (0 < value < math.inf or (may_be_zero and value == 0)):
                bound = "at least 0" if may_be_zero else "above 0"
                raise LmbucketError(f"{name} must be a finite number {bound}, not {value!r}")

    @property
    def folder(self) -> Path:
        if self.out is None:
            raise LmbucketError("no model folder was named; give --out FOLDER")
        return Path(self.out).expanduser()

    @staticmethod
    def respelt(flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the flags with any other toolkit's names for settings turned into ours."""
        return dict(flags)

    @classmethod
    def displaced_by(cls, flags: Mapping[str, Any]) -> list[str]:
        """Returns the recipe's settings that would undo these flags, or be idle beside them."""
        rivals = {
            "steps_per_epoch": ["epoch_task"],
            "epoch_task": ["steps_per_epoch"],
            "tokenizer": [] if flags.get("tokenizer") in ("word", "char") else ["vocab"],
            "optimizer": [] if flags.get("optimizer") == "sgd" else ["momentum"],
            "vocab": ["max_vocab", "min_count"],
            "sampler": list(UNUSED_BY.get(str(flags.get("sampler")), ())),
            **cls._rivals(flags),
        }
        return [name for flag in flags for name in rivals.get(flag, ())]

    @classmethod
    def _rivals(cls, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        return {}

    def check(self) -> None:
        """Refuses settings that would be ignored. Call it once the recipe has been merged in."""
        if self.optimizer != "sgd":
            refuse_settings(self, ["momentum"], "only --optimizer sgd has a momentum")
        if self.init is not None:
            refuse_settings(self, TOKENIZER_SETTINGS, "--init fixes the model and its tokenizer")

    def held_out(self, corpora: Iterable[Any]) -> list[Path]:
        """Returns the paths that are never trained on, even if they lie in a training folder."""
        paths = [self.out, self.config]
        for corpus in corpora:
            paths += [corpus.valid, corpus.test]
        return [Path(path).expanduser() for path in paths if path is not None]

    def default_rates(self) -> Rates:
        if self.optimizer == "sgd":
            return Rates(10 * (1 - self.momentum), 0.25, 0.0)
        return Rates(5e-3, 1.0, 0.1 if self.optimizer == "adamw" else 0.0)

    @cached_property
    def rates(self) -> Rates:
        return self.default_rates()._replace(**self.given_of(Rates._fields))

    def with_rate_factor(self, factor: float) -> "RunSettings":
        """Returns the settings with the default learning rate multiplied by `factor`."""
        if factor == 1 or "lr" in self.given:
            return self
        return replace(self, lr=float(f"{self.rates.lr * factor:.2g}"), given=(*self.given, "lr"))

    def network_flags(self) -> list[str]:
        return [flag.name for flag in fields(self.NETWORK_FLAGS)]

    @cached_property
    def sizes(self) -> dict[str, Any]:
        """The settings that were given for the architecture."""
        return self.network | self.given_of(self.network_flags())

    def given_of(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if name in self.given}

    def identity(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must share. The job adds its own."""
        optimizer: str = self.optimizer
        if self.momentum:
            optimizer += f" with momentum {self.momentum}"
        shared = {
            name: getattr(self, name) for name in ("warmup", "schedule", "accumulate", "seed")
        }
        init = self.init and os.path.normpath(self.init)
        return {**self.rates._asdict(), "optimizer": optimizer, **shared, "init": init}

    def as_json(self) -> dict[str, Any]:
        """Returns the settings as keywords. One that the model chooses is None, unless given."""
        values = asdict(self)
        given = values.pop("given")
        chosen_by_model = self.network_flags()
        if self.init:
            chosen_by_model += ["model", "tokenizer", *TEXT_RULES]
        values |= {name: None for name in chosen_by_model if name not in given}
        values |= self.rates._asdict()
        return msgspec.json.decode(msgspec.json.encode(values, enc_hook=str))
