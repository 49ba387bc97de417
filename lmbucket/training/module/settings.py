"""The arguments of `fit` as a run's settings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, require_integers
from lmbucket.training.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class FitSettings(RunSettings):
    """The learning rate, its schedule and the weight decay are those of Gluon's Trainer."""

    num_epoch: int = 1
    num_batch: int | None = None
    contexts: int = 1  # the task splits a batch over them, so the loop sees only one
    invalid_label: int | None = None
    ignore_label: int | None = None
    precision: str = "float32"
    optimizer_settings: dict[str, Any] = field(default_factory=dict)
    worker_timeout: Any = None  # it works alone

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, np.generic):  # which a run's JSON cannot hold
                object.__setattr__(self, name, value.item())
        require_integers(self, "num_epoch", "num_batch")
        if self.clip is not None and not self.clip > 0:
            raise LmbucketError(f"clip must be above 0, or None, not {self.clip!r}")
        if self.out is None and self.checkpoint_every is not None:
            raise LmbucketError("checkpoint_every needs a folder to save in; give out")
        require_integers(self, "accumulate", "patience", "checkpoint_every")

    def _named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def identity(self) -> dict[str, Any]:
        shared = self._named(
            "seed", "contexts", "clip", "num_batch", "accumulate", "invalid_label", "ignore_label"
        )
        return {"optimizer": self.optimizer_settings, **shared}

    def as_json(self) -> dict[str, Any]:
        optimizer = dict(self.optimizer_settings)
        shown = self._named(
            "seed",
            "clip",
            "num_epoch",
            "num_batch",
            "accumulate",
            "patience",
            "checkpoint_every",
            "precision",
        )
        shown["optimizer"] = optimizer.pop("name")
        return shown | optimizer
