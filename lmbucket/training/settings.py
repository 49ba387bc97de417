"""The settings of every training run. Each is a flag and a key of the TOML file."""

import math
import os
from collections.abc import Container
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec

from lmbucket.errors import LmbucketError, require_integer, unknown_choice

DEFAULT_EPOCHS = 6
OPTIMIZER_DEFAULTS = {
    "adamw": {"lr": 5e-3, "clip": 1.0, "weight_decay": 0.1},
    "sgd": {"lr": 10.0, "clip": 0.25, "weight_decay": 0.0},
}
TOKENIZER_SETTINGS = ("tokenizer", "vocab", "max_vocab", "min_count")
SCHEDULES = ("linear", "cosine", "plateau", "constant")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    out: Path | None = None
    """The model folder. Running the same command again resumes from it."""
    config: Path | None = None
    """A TOML file of settings, which flags override."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float | None = None
    """The peak learning rate (default: 0.005 for adamw, 10 for sgd)."""
    clip: float | None = None
    """The largest gradient norm; 0 for no limit (default: 1 for adamw, 0.25 for sgd)."""
    weight_decay: float | None = None
    """Decoupled decay of the matrices (default: 0.1 for adamw, 0 for sgd)."""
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

    # These may change between the parts of a run. Data counts by its content, not its path.
    CHANGEABLE: ClassVar[frozenset[str]] = frozenset(
        {"out", "config", "epochs", "max_steps", "patience", "threads", "ctx", "workers"}
        | {"worker_timeout", "kernels", "checkpoint_every", "checkpoint_minutes"}
        | {"keep_checkpoints", "log_every", "tensorboard", "json"}
    )

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZER_DEFAULTS:
            raise unknown_choice("optimizer", self.optimizer, OPTIMIZER_DEFAULTS)
        if self.schedule not in SCHEDULES:
            raise unknown_choice("schedule", self.schedule, SCHEDULES)
        counts = ["accumulate", "epochs", "max_steps", "patience", "threads", "workers"]
        counts += ["checkpoint_every", "keep_checkpoints", "log_every", "warmup", "seed"]
        for name in counts:
            if (value := getattr(self, name)) is not None:
                require_integer(name, value, 0 if name in ("warmup", "seed") else 1)
        for name in ("lr", "clip", "weight_decay", "worker_timeout", "checkpoint_minutes"):
            value, may_be_zero = getattr(self, name), name in ("clip", "weight_decay")
            if value is not None and not (0 < value < math.inf or (may_be_zero and value == 0)):
                bound = "at least 0" if may_be_zero else "above 0"
                raise LmbucketError(f"{name} must be a finite number {bound}, not {value!r}")

    @property
    def folder(self) -> Path:
        if self.out is None:
            raise LmbucketError("no model folder was named; give --out FOLDER")
        return Path(self.out).expanduser()

    def resolved(self, name: str) -> float:
        """The value of lr, clip or weight_decay, with the optimizer's default filled in."""
        given = getattr(self, name)
        return OPTIMIZER_DEFAULTS[self.optimizer][name] if given is None else given

    def as_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return msgspec.json.decode(msgspec.json.encode(values, enc_hook=str))

    def refuse_beside_init(self, names: Container[str]) -> None:
        """A trained model brings its own, so a value other than the default would be ignored."""
        for field in fields(self):
            if field.name in names and getattr(self, field.name) != field.default:
                flag = field.name.replace("_", "-")
                raise LmbucketError(f"--init fixes the model and its tokenizer; leave out --{flag}")

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with the one that it continues."""
        resolved = {name: self.resolved(name) for name in OPTIMIZER_DEFAULTS[self.optimizer]}
        settings = {**self.as_json(), **resolved}
        for name in ("init", "tokenizer"):  # these may be paths
            if settings.get(name):
                settings[name] = os.path.normpath(settings[name])
        return {name: value for name, value in settings.items() if name not in self.CHANGEABLE}
