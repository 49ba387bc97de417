"""Where a run stands and what it has measured: the part of a checkpoint that is not arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

MOST_RECORDS = 20_000  # the history is in every checkpoint, so a longer one is thinned
Metrics = dict[str, dict[str, float]]  # by source, then by name
Sums = dict[str, tuple[float, float]]


def format_value(value: Any) -> str:
    """Returns a value as tables and terminals show it."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return ", ".join(value)
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 1000 else f"{value:.5g}"
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else str(value)


def mean_loss(metrics: Metrics) -> float:
    """Returns the loss by which the best model is chosen. Every source counts alike."""
    return fmean(figures["loss"] for figures in metrics.values())


def _means(sums: Sums) -> dict[str, float]:
    return {name.lstrip("/"): total / count for name, (total, count) in sums.items() if count}


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # in training steps alone
    drawn: dict[str, int] = field(default_factory=dict)  # batches, by source
    best: Metrics | None = None
    best_step: int = 0
    stale_epochs: int = 0  # in a row
    plateaus: int = 0  # stale epochs in all
    history: list[dict[str, Any]] = field(default_factory=list)
    epoch_sums: Sums = field(default_factory=dict)
    recent_sums: Sums = field(default_factory=dict)
    recent_from: tuple[int, float] = (0, 0.0)  # the tokens and seconds at the last record

    def count_step(self, sources: Sequence[str], tokens: int, seconds: float) -> None:
        self.step += 1
        self.tokens += tokens
        self.seconds += seconds
        for source in sources:
            self.drawn[source] = self.drawn.get(source, 0) + 1

    def add_losses(self, losses: Mapping[str, Any]) -> None:
        for sums in (self.epoch_sums, self.recent_sums):
            for name, (total, count) in losses.items():
                before = sums.get(name, (0.0, 0.0))
                sums[name] = before[0] + total, before[1] + count

    def _record(self, kind: str, epoch: int, **fields: Any) -> None:
        place = {"kind": kind, "step": self.step, "epoch": epoch + 1, "tokens": self.tokens}
        self.history.append({**place, "seconds": self.seconds, **fields})

    def record_steps(self, epoch: int, rate: float, norm: float) -> None:
        """Records the mean losses of the steps since the last such record."""
        if len(self.history) >= MOST_RECORDS:
            kept = (
                record
                for number, record in enumerate(self.history)
                if number % 2 or record["kind"] != "steps"
            )
            self.history = list(kept)
        speed = (self.tokens - self.recent_from[0]) / (self.seconds - self.recent_from[1])
        losses = _means(self.recent_sums)
        self.recent_sums = {}
        self.recent_from = self.tokens, self.seconds
        self._record(
            "steps", epoch, train=losses, lr=rate, gradient_norm=norm, tokens_per_second=speed
        )

    def record_epoch(self, epoch: int, valid: Metrics) -> None:
        """Records an epoch. With nothing held out, each counts as the best so far."""
        losses = _means(self.epoch_sums)
        self.epoch_sums = {}
        self._record("epoch", epoch, train=losses, valid=valid)
        if self.beats_best(valid):
            self.stale_epochs = 0
        else:
            self.stale_epochs += 1
            self.plateaus += 1

    def beats_best(self, valid: Metrics) -> bool:
        """Returns whether `valid` is the best so far, and if so records it with this step."""
        if self.best and mean_loss(valid) >= mean_loss(self.best):
            return False
        self.best = valid
        self.best_step = self.step
        return True

    def summary(self, epochs: int) -> dict[str, Any]:
        """Returns the fields with which a run's result begins."""
        summary: dict[str, Any] = {
            "steps": self.step,
            "epochs": epochs,
            "tokens": self.tokens,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "best_step": self.best_step,
        }
        if any(self.drawn):
            summary["batches_drawn"] = self.drawn
        return summary
