"""The Gluon counterpart of `mx.mod.BucketingModule`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmbucket.backend import Contexts, NDArray, mx, parse_contexts
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.models.graphs.program import Swap
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.batches import Part, epoch_batches, example, split_batch, tasks_of
from lmbucket.training.module.bucketed_block import BucketedBlock, Carried, keep_states
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.fitting import Callback, Fit, FitOptions
from lmbucket.training.module.kept_fit import FolderSettings, fit_in_folder
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.places import has_state, settings_of
from lmbucket.training.module.task import ModuleTask, by_task, new_metrics, require_tasks
from lmbucket.training.module.update import new_trainer

_DEFAULT_OPTIMIZER: tuple[Any, dict[str, Any]] = ("adam", {})


class BucketingModule:
    """Fits, scores and predicts with a block of your own. Padding is never counted.

    `block(*data)` returns a row of logits for each label, with the labels' axes or those flattened.
    States may come as further arguments or as one list. It may return its new states after the
    logits, which are carried from one window of a WindowIter to the next. A HybridBlock gets one
    graph a bucket, all over the same parameters. If it has a `bucket_key` or a `task` attribute,
    that is set for each. Or give a block for each task, as a dict; they may share layers.

    On a CPU, the C kernels stand in for the operators that they can; `swaps` says which.
    `kernels=True` also refuses a block that cannot be traced, and False runs stock operators.
    `loss` is a Gluon loss, or a dict of them by task; it is the softmax's if left out.
    `invalid_label` marks padding for iterators that do not say what theirs is.
    """

    def __init__(
        self,
        block: "mx.gluon.Block | Mapping[str, mx.gluon.Block]",
        ctx: Contexts = None,
        *,
        hybridize: bool = True,
        invalid_label: int | None = None,
        seed: int = 0,
        kernels: bool | None = None,
        loss: Any = None,
    ) -> None:
        self.contexts = parse_contexts(ctx)
        if kernels and not (hybridize and all(map(is_host, self.contexts))):
            raise LmbucketError("the kernels need a CPU and hybridize=True; leave out kernels")
        self._bucketed = BucketedBlock(Caller(block), hybridize, kernels)
        self.block, self.graphs = self._bucketed.block, self._bucketed.tracer.graphs
        self.invalid_label, self.seed = invalid_label, require_integer("seed", seed, 0)
        self.loss, self.steps = loss, 0
        self._trainer: mx.gluon.Trainer | None = None
        self._made_from = [_DEFAULT_OPTIMIZER]  # the arguments of `fit` that keep this trainer
        self._optimizer_settings: dict[str, Any] = {}  # as they were when it was first used

    @property
    def trainer(self) -> mx.gluon.Trainer:
        """Adam's, until `fit` names another optimizer. One of your own may be assigned."""
        if self._trainer is None:
            self._trainer = new_trainer(self.block, self.contexts, *self._made_from[0])
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: "mx.gluon.Trainer | None") -> None:
        if trainer is not None:
            trainer._kvstore_params["update_on_kvstore"] = False  # clipping comes before the update
            self._made_from = [self._made_from[0], _DEFAULT_OPTIMIZER]
        self._trainer, self._optimizer_settings = trainer, {}

    @property
    def swaps(self) -> list[Swap]:
        """What the batches so far ran on, and why not on the kernels. Print each to read it."""
        return list(self._bucketed.swaps)

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        *,
        eval_metric: Any = None,
        num_epoch: int = 1,
        num_batch: int | None = None,
        optimizer: "str | mx.optimizer.Optimizer" = "adam",
        optimizer_params: Mapping[str, Any] | None = None,
        initializer: mx.init.Initializer | None = None,
        clip: float | None = None,
        batch_end_callback: Callback | Sequence[Callback] | None = None,
        out: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> list[dict[str, Any]]:
        """Minimise the mean loss of each batch's real labels, from where `train_data` stands.

        Returns what `score` would for each epoch's training batches, and `score(eval_data,
        eval_metric)` under "valid_" names. `clip` limits the gradient's global norm. A second call
        goes on from the first, and keeps the optimizer's state if its settings are the same.

        With `out` the run is kept in that folder, and the same call resumes it, also with a fresh
        block; `num_epoch` is then the whole run's.
        """
        callbacks = [batch_end_callback] if callable(batch_end_callback) else batch_end_callback
        options = FitOptions(
            train_data, eval_data, eval_metric, num_epoch, num_batch, clip, callbacks or ()
        )
        if out is None and checkpoint_every is not None:
            raise LmbucketError("checkpoint_every needs a folder to save in; give out")
        tasks = tasks_of(train_data)
        for named in (self.loss, eval_metric):
            require_tasks(named, list(tasks))
        if (chosen := (optimizer, dict(optimizer_params or {}))) not in self._made_from:
            self.trainer = new_trainer(self.block, self.contexts, *chosen)
            self._made_from = [chosen]
        self._optimizer_settings = self._optimizer_settings or settings_of(self.trainer.optimizer)
        self._place_parameters(initializer or mx.init.Xavier())
        task = self._task(list(tasks))
        examples = [example(name, each, self.contexts[0]) for name, each in tasks.items()]
        examples = [(bucket, data) for bucket, data in examples if data]
        if any(each._deferred_init for each in self._bucketed.parameters.values()):
            task.reseed(task.begin_shard(self.seed, self.steps + 1, 0, self.contexts[0]))
        for bucket, data in examples:
            self._bucketed.materialise(bucket, data)
        fit = Fit(self, task, options)
        if out is None:
            fit.loop.run(fit.turns(), fit)
        else:
            settings = FolderSettings(Path(out).expanduser(), checkpoint_every)
            fit_in_folder(fit, settings, self._optimizer_settings)
        for bucket, data in examples:
            self._bucketed.caller.allow_export(bucket, data)
        return fit.history

    def score(
        self, eval_data: Any, eval_metric: Any = None, num_batch: int | None = None
    ) -> dict[str, Any]:
        """Over a whole epoch's real labels: tokens, nll (the sum) and perplexity under the softmax,
        and the mean loss if the module was given one.

        `eval_metric`, anything that `mx.metric.create` takes, sees those labels and their
        probabilities alone, and adds its values under its own names. Of a MultiTaskIter or a dict
        of iterators, each task is read once, whatever the sampler, and reported under "tasks".
        """
        return self._measure(eval_data, eval_metric, num_batch)[0]

    def iter_predict(
        self, eval_data: Any, num_batch: int | None = None
    ) -> Iterator[tuple[NDArray, Any]]:
        """Each batch's logits, in its layout and without its filler rows, and the batch."""
        carried: Carried = {}
        for batch, parts in self._evaluated(eval_data, num_batch):
            outputs, axis = [], parts[0].axis
            for part in parts:
                own = self._bucketed.plan(part, carried, training=False)[0](None)
                logits = own.whole().as_in_context(parts[0].ctx)
                keep_states(carried, part, own.states)
                if logits.shape[:-1] == (part.labels.size,):
                    logits = logits.reshape((*part.labels.shape, -1))
                if logits.shape[: part.labels.ndim] != part.labels.shape:
                    axis = 0  # one answer a row, for a batch without labels
                outputs.append(logits)
            if rows := sum(part.rows for part in parts) - (batch.pad or 0):
                yield mx.nd.concat(*outputs, dim=axis).slice_axis(axis, 0, rows), batch

    def predict(self, eval_data: Any, num_batch: int | None = None) -> list[NDArray]:
        """The logits of `iter_predict`, all held at once."""
        return [logits for logits, _ in self.iter_predict(eval_data, num_batch)]

    def _task(self, tasks: Sequence[str]) -> ModuleTask:
        losses = {name: LabelLoss(own) for name, own in by_task(self.loss, tasks, "loss").items()}
        return ModuleTask(self._bucketed, losses)

    def _place_parameters(self, initializer: mx.init.Initializer | None) -> None:
        self._bucketed.look_again()
        if initializer is not None:
            mx.random.seed(keyed_seed(self.seed, "weights"))
        for parameter in self.block.collect_params().values():
            if parameter._data is not None or parameter._deferred_init:
                if parameter.list_ctx() != self.contexts:
                    parameter.reset_ctx(self.contexts)
            elif initializer is None:
                raise LmbucketError(
                    f"{parameter.name} has no values yet; call fit, or load the block's parameters"
                )
            else:
                parameter.initialize(None, self.contexts, initializer)

    def _split(self, batch: Any, task: str, iterator: Any) -> list[Part]:
        return split_batch(batch, task, iterator, self.contexts, self.invalid_label)

    def _measure(
        self, data: Any, metric: Any, num_batch: int | None
    ) -> tuple[dict[str, Any], dict[str, tuple[float, float]]]:
        """The results, and by task the summed loss and its count."""
        names = list(tasks_of(data))
        task, sums = self._task(names), dict.fromkeys(names, (0.0, 0.0))
        task.task_metrics = new_metrics(metric, names)
        for _, parts in self._evaluated(data, num_batch):
            total, count = sums[name := parts[0].bucket.task]
            sums[name] = total + task.total(parts), count + sum(int(p.real.sum()) for p in parts)
        return task.results(sums), sums

    def _evaluated(self, data: Any, num_batch: int | None) -> Iterator[tuple[Any, list[Part]]]:
        self._place_parameters(None)
        for name, iterator in tasks_of(data).items():
            # A sampler may be in the middle of this task, so it is put back where it was.
            place = iterator.state_dict() if name and has_state(iterator) else None
            iterator.reset()
            for batch in epoch_batches(iterator, num_batch):
                if name:
                    batch.task = name
                yield batch, self._split(batch, name, iterator)
            if place is not None:
                iterator.load_state_dict(place)
