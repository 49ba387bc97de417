"""A fit as the Job of a run: with a user's iterators, block and optimizer."""

import math
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import length_hint
from pathlib import Path
from typing import Any

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import write_atomically
from lmbucket.kernels.native import variant
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.folder import MANIFEST, NO_MODEL, WEIGHTS, Model, save_model
from lmbucket.models.forms.gluonnlp import write_params
from lmbucket.models.weights import Arrays, set_weights
from lmbucket.reports.progress import Metrics
from lmbucket.training.identity import Identity
from lmbucket.training.job import Job, Result
from lmbucket.training.learner import Learner, StepResult
from lmbucket.training.loop import Loop, Turn
from lmbucket.training.module.batches import Splitter, tasks_of
from lmbucket.training.module.bucketed_block import BucketedBlock
from lmbucket.training.module.fitting import Fit
from lmbucket.training.module.python_state import layers
from lmbucket.training.module.stored_model import NotStorable, stored_model
from lmbucket.training.module.task import ModuleTask
from lmbucket.training.module.update import TrainerOptimizer
from lmbucket.training.optimizer import LearningRateSchedule, Optimizer
from lmbucket.training.settings import RunSettings
from lmbucket.training.state.run_folder import PARAMETERS


@dataclass(frozen=True)
class _TrainersRate(LearningRateSchedule):
    trainer: Any = None

    def rate(self, steps_done: int, plateaus: int = 0) -> float:
        return float(self.trainer.learning_rate)


@dataclass(frozen=True)
class FitJob(Job):
    task: ModuleTask
    model: Any  # a Model, or why the block cannot be stored as one
    stream: Any  # the Fit, which saves and loads its place as a stream does
    graphs: Mapping[str, str | None] = field(default_factory=dict)  # as `digests` gives them
    fused_model: Model | None = None  # which is stored in its place, once it has been checked

    runs_ahead = False  # callbacks read each step's loss

    @property
    def fit(self) -> Fit:
        return self.stream

    def identity(self) -> Identity:
        held_out = {name: getattr(data, "fingerprint", None) for name, data in self.valid.items()}
        return {
            "architecture": "own",
            "network": self._network(),
            "loss": {name or "labels": loss.describe() for name, loss in self.task.losses.items()},
            "training data": getattr(self.fit.epochs.train, "fingerprint", None),
            "validation data": held_out,
            "eval_metric": {
                name: type(metric).__name__ for name, metric in self.task.task_metrics.items()
            },
        }

    def _network(self) -> dict[str, Any]:
        """Returns what tells this block from another, whatever names Gluon has given its parts."""
        bucketed = self.task.bucketed
        for name, parameter in bucketed.parameters.items():
            if parameter._deferred_init:
                raise LmbucketError(
                    f"{name} is never used, so it has no shape to store; remove it, or give it "
                    "in_units"
                )
        shapes = {name: parameter.shape for name, parameter in bucketed.parameters.items()}
        kinds = [type(layer).__name__ for _, layer in layers(bucketed.block) if not layer._children]
        return {"layers": " ".join(kinds), **self.graphs, **shapes}

    def optimizer(self, settings: RunSettings, contexts: list[mx.Context]) -> Optimizer:
        module = self.fit.module
        task = self.task
        fuses = all(runs_kernels(ctx, settings.kernels) for ctx in module.contexts)
        optimizer = TrainerOptimizer(module.trainer, task.bucketed.parameters, settings.clip, fuses)
        task.tracks_rows = optimizer.fuses and len(module.contexts) == 1 and not task.accumulates
        return optimizer

    def schedule(self, settings: RunSettings) -> LearningRateSchedule:
        return _TrainersRate(0.0, trainer=self.fit.module.trainer)

    def steps(self, loop: Loop) -> int | None:
        epochs = self.fit.epochs
        settings = self.fit.settings
        known = [count for count in (length_hint(epochs.train), epochs.limit) if count]
        if not known:
            return None
        return math.ceil(min(known) / settings.accumulate) * settings.num_epoch

    def begin(self, settings: RunSettings, loop: Loop) -> Result:
        self.fit.loop = loop
        loop.progress.step = self.fit.module.steps
        if settings.out is not None:
            self.fit.state_dict()  # what cannot be saved should say so now
        return {}

    def turns(self, accumulate: int) -> Generator[Turn, None, None]:
        return self.fit.turns(accumulate)

    def after(self, turn: Turn, result: StepResult | None) -> None:
        self.fit.after(turn, result)

    def validate(self, learner: Learner) -> Metrics:
        return self.fit.validate()

    def publish(self, folder: Path, weights: Arrays) -> None:
        """Writes the weights for `block.load_parameters`, and a model if the block can be one."""
        bucketed = self.task.bucketed
        our_names = {parameter: name for name, parameter in bucketed.parameters.items()}
        arrays = {
            name: mx.nd.array(weights[our_names[parameter]], dtype=parameter.dtype)
            for name, parameter in bucketed.block._collect_params_with_prefix().items()
            if parameter in our_names
        }
        write_params(folder / PARAMETERS, arrays)
        if reason := self._why_no_model():
            for name in (MANIFEST, WEIGHTS):  # an earlier checkpoint's would now be out of date
                (folder / name).unlink(missing_ok=True)
            advice = f"Load {PARAMETERS} into your block, and use BucketingModule"
            write_atomically(folder / NO_MODEL, f"{reason}. {advice}\n")
        else:
            save_model(folder, self._model_to_store(), weights)
            (folder / NO_MODEL).unlink(missing_ok=True)

    def _why_no_model(self) -> str:
        if isinstance(self.model, str):
            return self.model
        # What is stored is the graph for prediction, so it must agree with the block as trained.
        reason = self.task.bucketed.fault_in_prediction(self.fit.latest_part, fuses=False)
        return f"it has no graph, since {reason}" if reason else ""

    def _model_to_store(self) -> Model:
        bucketed, part = self.task.bucketed, self.fit.latest_part
        if self.fused_model and not bucketed.fault_in_prediction(part, fuses=True):
            return self.fused_model
        return self.model

    def conclude(self, loop: Loop, best_weights: Arrays) -> tuple[Result, Arrays]:
        """Returns the result and the best weights, which go into the block only under patience."""
        progress = loop.progress
        fit = self.fit
        fit.module.steps = progress.step
        fit.module.history = fit.history
        if loop.patience is not None and progress.best_step != progress.step:
            set_weights(self.task.block, best_weights, "the best weights")
        result = progress.summary(len(fit.history))
        result |= {"stopped_early": loop.stopped_early, "valid": progress.best or {}, "test": {}}
        on_kernels = any(": kernels" in swap for swap in fit.swaps)
        result["kernels"] = variant() if on_kernels else "stock"
        return result, best_weights

    def tables(self) -> dict[str, Mapping[str, Any]]:
        return {"Operators": dict(swap.split(": ", 1) for swap in self.fit.swaps)}


def digests(bucketed: BucketedBlock, split: Splitter, data: Any) -> dict[str, str | None]:
    """Returns the digest of each task's graph, or None where it has none."""
    graphs: dict[str, str | None] = {}
    for name, iterator in tasks_of(data).items():
        graphs[name or "graph"] = None
        with suppress(LmbucketError):  # a step will say what is wrong, if anything is
            example = split.example(name, iterator)
            trace = bucketed.trial_trace(example) if example else "its data is not described"
            # Folders hold digests of loops that depend on what else their process had built.
            if not isinstance(trace, str) and not any(node.subgraphs for node in trace.graph.nodes):
                graphs[name or "graph"] = trace.graph.digest
    return graphs


def fit_job(fit: Fit, graphs: Mapping[str, str | None]) -> FitJob:
    epochs = fit.epochs
    model: Model | str = "it is not kept"
    fused_model = None
    if fit.settings.out is not None:
        example = fit.examples.get("")
        try:
            model = stored_model(fit.task, epochs.train, example)
        except NotStorable as reason:
            model = str(reason)
        if isinstance(model, Model) and example and fit.task.bucketed.can_fuse(example):
            with suppress(NotStorable):
                fused_model = stored_model(fit.task, epochs.train, example, plain=model)
    summaries = {
        name or "data": data.summary()
        for name, data in epochs.tasks.items()
        if hasattr(data, "summary")
    }
    return FitJob(
        fit.task,
        model,
        fit,
        epochs.held_out_tasks,
        data=summaries,
        graphs=graphs,
        fused_model=fused_model,
    )
