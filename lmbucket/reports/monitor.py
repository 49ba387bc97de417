"""What a run shows while it goes: the progress bar, metrics.jsonl and TensorBoard events."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
from rich import progress as bars
from rich.console import Console

from lmbucket.errors import LmbucketError, log
from lmbucket.files.atomic import write_atomically
from lmbucket.reports.progress import Metrics, Progress

METRICS = "metrics.jsonl"
_SECONDS_BETWEEN_WRITES = 10.0


def describe(metrics: Metrics) -> str:
    sources = []
    for source, figures in metrics.items():
        shown = [f"{name} {figures[name]:.5g}" for name in figures if name not in ("nll", "tokens")]
        sources.append(f"{source}: {', '.join(shown)}")
    return "; ".join(sources)


def _scalars(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            yield prefix + name, value


class Monitor:
    """Shows a run's progress. Without a terminal, a line every few seconds replaces the bar."""

    def __init__(self, folder: Path, progress: Progress, stop: int | None) -> None:
        self._folder = folder
        self._progress = progress
        self._stop = stop
        self._console = Console(stderr=True)
        self._bar = bars.Progress(
            bars.BarColumn(20),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=stop, completed=progress.step)
        self._start_time = time.monotonic()
        self._start_step = progress.step
        self._start_tokens = progress.tokens
        self._start_seconds = progress.seconds
        self._drawn = self._written = time.monotonic()
        self._loss = 0.0
        self._board: Any = None
        self._boarded = progress.step, True  # the last record written: its step, and if an epoch

    @contextmanager
    def open(self, tensorboard: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if tensorboard:
                try:
                    from tensorboardX import SummaryWriter
                except ImportError as error:
                    raise LmbucketError("--tensorboard needs `pip install tensorboardX`") from error
                # Events past the checkpoint belong to steps that are about to be taken again.
                place = str(self._folder / "tensorboard")
                purge = self._progress.step + 1
                self._board = stack.enter_context(SummaryWriter(place, purge_step=purge))
            if self._console.is_terminal:
                stack.enter_context(self._bar)
            yield

    def _status(self, epoch: int) -> str:
        progress = self._progress
        speed = (progress.tokens - self._start_tokens) / (progress.seconds - self._start_seconds)
        steps = str(progress.step)
        eta = ""
        if self._stop is not None:
            elapsed = time.monotonic() - self._start_time
            seconds_per_step = elapsed / (progress.step - self._start_step)
            left = timedelta(seconds=round(seconds_per_step * max(self._stop - progress.step, 0)))
            steps += f"/{self._stop}"
            eta = f"  {left} left"
        return f"epoch {epoch + 1}  step {steps}  loss {self._loss:.3f}  {speed:,.0f} tokens/s{eta}"

    def stepped(self, epoch: int, losses: Mapping[str, tuple[float, float]]) -> None:
        loss = sum(total / count for total, count in losses.values() if count)
        self._loss += (loss - self._loss) / min(20, self._progress.step - self._start_step)
        now = time.monotonic()
        if self._console.is_terminal and now - self._drawn > 0.25:
            status = self._status(epoch)
            self._drawn = now
            self._bar.update(
                self._task, completed=self._progress.step, description=status, refresh=True
            )
        if now - self._written > _SECONDS_BETWEEN_WRITES:
            self.write_metrics()
            if not self._console.is_terminal:
                log.info(self._status(epoch))

    def ended_epoch(self, epoch: int) -> None:
        record = self._progress.history[-1]
        losses = ", ".join(f"{loss:.3f}" for loss in record["train"].values())
        line = f"epoch {epoch + 1}: training loss {losses}"
        if record["valid"]:
            line += f"; validation on {describe(record['valid'])}"
            if not self._progress.stale_epochs:
                line += " (best)"
        if self._console.is_terminal:
            self._console.print(line, markup=False, highlight=False)
        else:
            log.info(line)

    def write_metrics(self) -> None:
        # Written whole from the history, so a resumed run repeats no record.
        history = self._progress.history
        write_atomically(self._folder / METRICS, msgspec.json.Encoder().encode_lines(history))
        if self._board:
            self._write_new_events()
        self._written = time.monotonic()

    def _write_new_events(self) -> None:
        for record in self._progress.history:
            place = (record["step"], record["kind"] == "epoch")
            if place > self._boarded:
                self._boarded = place
                for name, value in _scalars(record, f"{record['kind']}/"):
                    self._board.add_scalar(name, value, record["step"])
