"""One call of `fit` as the loop sees it: its turns, callbacks and validation, and its state."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.state import State, as_json, describe_changes
from lmbucket.errors import LmbucketError, log
from lmbucket.models.perplexity import perplexity
from lmbucket.models.weights import Arrays, get_weights
from lmbucket.numpy_mode import as_classic
from lmbucket.reports.progress import Metrics
from lmbucket.training.identity import resume_error
from lmbucket.training.learner import StepResult
from lmbucket.training.loop import Loop, Turn
from lmbucket.training.module.batches import Part
from lmbucket.training.module.epochs import Epochs, Served
from lmbucket.training.module.evaluating import Evaluator
from lmbucket.training.module.saved_numbers import numbers_of, restored
from lmbucket.training.module.settings import FitSettings
from lmbucket.training.module.task import LOSS

BatchCallback = Callable[[mx.model.BatchEndParam], None]
EpochCallback = Callable[[int, Any, dict[str, Any], dict[str, Any]], None]


@dataclass(frozen=True)
class Callbacks:
    batch_end: Sequence[BatchCallback]
    epoch_end: Sequence[EpochCallback]


class _RunningLoss(mx.metric.EvalMetric):
    """What callbacks see when no metric was asked for. It needs no logits."""

    def add(self, total: float, count: float) -> None:
        self.sum_metric += total
        self.global_sum_metric += total
        self.num_inst += int(count)
        self.global_num_inst += int(count)

    def _value(self, total: float, count: int) -> tuple[str, float]:
        mean = total / count if count else np.nan
        value = perplexity(total, count) if self.name == "perplexity" else None
        return self.name, mean if value is None else value

    def get(self) -> tuple[str, float]:
        return self._value(self.sum_metric, self.num_inst)

    def get_global(self) -> tuple[str, float]:
        return self._value(self.global_sum_metric, self.global_num_inst)


class Fit:
    """One call of `fit`: it gives the loop its turns, calls the callbacks and validates.

    `module` is the BucketingModule, whose `steps`, `history` and `trainer` the callbacks read.
    """

    loop: Loop  # once the run begins

    def __init__(
        self,
        module: Any,
        evaluator: Evaluator,
        epochs: Epochs,
        settings: FitSettings,
        eval_metric: Any,
        callbacks: Callbacks,
    ) -> None:
        self.module = module
        self.epochs = epochs
        self.settings = settings
        self._evaluator = evaluator
        self._eval_metric = eval_metric
        self._callbacks = callbacks
        self.task = evaluator.task(epochs.tasks, eval_metric)
        self.task.accumulates = settings.accumulate > 1
        examples = (evaluator.split.example(name, data) for name, data in epochs.tasks.items())
        self.examples: dict[str, Part] = {part.bucket.task: part for part in examples if part}
        self._metrics = {name: self._callback_metric(name) for name in self.task.losses}
        self.history: list[dict[str, Any]] = []
        self.best_weights: Arrays = {}  # only for patience, and only where no folder has them
        self.earlier_swaps: list[str] = []  # from before a resume
        self._first_rates = self._rates()
        self._served: list[Served] = []
        self._norm = 0.0

    def _callback_metric(self, task: str) -> mx.metric.EvalMetric:
        if task in self.task.task_metrics:
            return self.task.task_metrics[task]
        name = "perplexity" if self.task.losses[task].is_softmax else "loss"
        return _RunningLoss(name, has_global_stats=True)

    def turns(self, accumulate: int) -> Generator[Turn, None, None]:
        self.module.steps = self.loop.progress.step
        self.module.history = self.history
        if len(self.history) >= self.settings.num_epoch:
            log.info("%s is finished; raise num_epoch to train it further", self.settings.out)
        while len(self.history) < self.settings.num_epoch:
            epoch = len(self.history)
            if not self.epochs.served:
                self.task.nlls = {}
                for metric in self._metrics.values():
                    metric.reset()
            for group in self.epochs.rest_of_epoch(accumulate):
                self._served = group
                batches = [served.for_the_loop() for served in group]
                if any(map(self.task.tokens, batches)):
                    yield Turn(epoch, batches)
                    continue
                for batch in batches:  # there is nothing to learn, but states go on
                    if batch.parts[0].continues is not None:
                        self.task.total(batch.parts)
                yield Turn(epoch, [])
            self.task.carried.clear()
            yield Turn(epoch, [], ends_epoch=True)

    @property
    def latest_part(self) -> Part | None:
        return self._served[-1].parts[0] if self._served else None

    def _sums(self) -> dict[str, tuple[float, float]]:
        """Returns the summed loss and the count of each task that this epoch has trained."""
        sums = self.loop.progress.epoch_sums
        keys = {task: f"{task}/{LOSS}" for task in self.epochs.tasks}
        return {task: sums[key] for task, key in keys.items() if key in sums}

    def after(self, turn: Turn, result: StepResult | None) -> None:
        self.module.steps = self.loop.progress.step
        if turn.ends_epoch:
            self._end_epoch(turn.epoch)
            self.task.bucketed.tracer.traces.clear()  # a callback may have changed a global
            return
        if result:
            self._norm = result.norm
            for name, metric in self._metrics.items():
                if isinstance(metric, _RunningLoss) and f"{name}/{LOSS}" in result.losses:
                    metric.add(*result.losses[f"{name}/{LOSS}"])
        for number, task, batch, _ in self._served:
            nll, tokens = self._sums().get(task, (0.0, 0))
            local_variables = {
                "self": self.module,
                "batch": batch,
                "data_batch": batch,
                "nll": nll,
                "tokens": tokens,
                "epoch": turn.epoch,
                "history": self.history,
            }
            metric = self._metrics[task]
            for callback in self._callbacks.batch_end:
                callback(mx.model.BatchEndParam(turn.epoch, number, metric, local_variables))

    def _end_epoch(self, epoch: int) -> None:
        bucketed = self.task.bucketed
        settings = self.settings
        if settings.patience and settings.out is None and not self.loop.progress.stale_epochs:
            self.best_weights = get_weights(bucketed.block)
        if not self._callbacks.epoch_end:
            return
        trace = bucketed.trial_trace(self.examples[""]) if "" in self.examples else "several tasks"
        symbol = None if isinstance(trace, str) else trace.symbol
        statistics = [] if symbol is None else symbol.list_auxiliary_states()
        placed = [parameter for parameter in bucketed.parameters.values() if parameter._data]
        arrays = {parameter.name: as_classic(parameter.list_data()[0]) for parameter in placed}
        arguments = {name: array for name, array in arrays.items() if name not in statistics}
        for callback in self._callbacks.epoch_end:
            callback(epoch, symbol, arguments, {name: arrays[name] for name in statistics})

    def validate(self) -> Metrics:
        progress = self.loop.progress
        epochs = self.epochs
        sums = self._sums()
        if not sums:
            raise LmbucketError(
                f"epoch {len(self.history) + 1} had no real label; check the data, invalid_label "
                "and ignore_label"
            )
        result = self.task.results(sums)
        valid = {}
        if progress.recent_sums:
            progress.record_steps(len(self.history), self.loop.schedule.rate(0), self._norm)
        if epochs.held_out_tasks:
            limit = epochs.held_out_limit
            scores, sums = self._evaluator.score(epochs.held_out, self._eval_metric, limit)
            result |= {f"valid_{name}": value for name, value in scores.items()}
            for name, task_scores in scores.get("tasks", {"": scores}).items():
                loss, count = sums[name]
                valid[name or "data"] = task_scores | {"loss": loss / count}
        self.history.append(result)
        if self.settings.out is None:  # or the run's monitor says it
            log.info("epoch %d: %s", len(self.history), result)
        return valid

    def _rates(self) -> dict[str, dict[str, Any]]:
        """Returns each parameter's `grad_req` and multipliers, which callbacks may change."""
        return as_json(
            {
                name: {
                    "grad_req": "null" if parameter.grad_req == "null" else "write",
                    "lr_mult": float(parameter.lr_mult),
                    "wd_mult": float(parameter.wd_mult),
                }
                for name, parameter in self.task.bucketed.parameters.items()
            }
        )

    def _restore_rates(self, first: Mapping[str, Any], latest: Mapping[str, Any]) -> None:
        if self._first_rates not in (first, latest):
            changes = describe_changes(first, self._first_rates)
            raise resume_error(self.settings.out, "other settings", changes, "out")
        self._first_rates = dict(first)
        for name, parameter in self.task.bucketed.parameters.items():
            rates = latest[name]
            parameter.lr_mult, parameter.wd_mult = rates["lr_mult"], rates["wd_mult"]
            if (rates["grad_req"] == "null") != (parameter.grad_req == "null"):
                parameter.grad_req = rates["grad_req"]

    @property
    def swaps(self) -> list[str]:
        return list(
            dict.fromkeys([*self.earlier_swaps, *map(str, self.task.bucketed.notices.swaps)])
        )

    def state_dict(self) -> dict[str, Any]:
        return as_json(
            {
                **self.epochs.state_dict(),
                "history": self.history,
                "optimizer": numbers_of(self.module.trainer.optimizer),
                "metrics": {name: numbers_of(metric) for name, metric in self._metrics.items()},
                "nll": self.task.nll_sums(),
                "rates": [self._first_rates, self._rates()],
                "no graph": self.task.bucketed.no_graph,
                "swaps": self.swaps,
            }
        )

    def load_state_dict(self, state: State) -> None:
        if "rates" in state:
            self._restore_rates(*state["rates"])
        self.epochs.load_state_dict(state, len(state["history"]))
        self.history = state["history"]
        self.earlier_swaps = state.get("swaps", [])
        restored(self.module.trainer.optimizer, state["optimizer"])
        for name, metric in self._metrics.items():
            restored(metric, state["metrics"][name])
        self.task.nlls = {name: [tuple(sums)] for name, sums in state.get("nll", {}).items()}
        self.task.bucketed.no_graph |= state.get("no graph", {})
