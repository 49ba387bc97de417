"""The Gluon counterpart of `mx.mod.BucketingModule`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from lmbucket.backend import Contexts, NDArray, mx, parse_contexts
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.kernels.native import Precision, require_trainable, usable_precision
from lmbucket.models.graphs.report import Swap
from lmbucket.numpy_mode import in_current_mode
from lmbucket.randomness import keyed_seed
from lmbucket.training.module.batches import Splitter, tasks_of
from lmbucket.training.module.bucketed_block import BucketedBlock
from lmbucket.training.module.calling import Caller, takes
from lmbucket.training.module.epochs import Epochs
from lmbucket.training.module.evaluating import Evaluator
from lmbucket.training.module.fitting import BatchCallback, Callbacks, EpochCallback, Fit
from lmbucket.training.module.iterables import IterableIter, as_data_iter, require_epochs
from lmbucket.training.module.job import digests, fit_job
from lmbucket.training.module.parameters import any_deferred
from lmbucket.training.module.saved_numbers import settings_of
from lmbucket.training.module.settings import FitSettings
from lmbucket.training.module.start_token import require_start_token
from lmbucket.training.module.stored_names import keep_stored_names
from lmbucket.training.module.task import dropout_seed, require_tasks
from lmbucket.training.module.update import is_outdated, new_trainer
from lmbucket.training.module.windows import using_begin_state
from lmbucket.training.parallel.group import WorkerGroup
from lmbucket.training.run import new_loop, run_training

_DEFAULT_OPTIMIZER: tuple[Any, dict[str, Any]] = ("adam", {})


class BucketingModule:
    """Fits, scores and predicts with a block of your own. Padding is never counted.

    `block(*data)` returns a row of logits for each label, with the labels' axes or those flattened.
    States may come as further arguments or as one list. It may return its new states after the
    logits, which are carried from one window of a WindowIter to the next. If it has a `bucket_key`
    or a `task` attribute, that is set for each batch. Or give a block for each task, as a dict;
    they may share layers.

    The data is a DataIter, or a DataLoader or other iterable of batch-major `(*inputs, label)`.

    On a CPU, the C kernels stand in for the layers that they can; `swaps` says which. A graph
    is used only once it has given plain Gluon's losses and gradients on a few rows.
    `kernels=True` refuses a block that cannot be traced, and False runs stock operators.
    `precision` is that of the kernels' matrix products, in fitting, scoring and predicting.
    `loss` is a Gluon loss, or a dict of them by task; it is the softmax's if left out.
    `invalid_label` marks padding for data that does not say what its own is. A label that equals
    `ignore_label` never counts.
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
        ignore_label: int | None = None,
        precision: Precision = "float32",
    ) -> None:
        self.contexts = parse_contexts(ctx)
        is_on_cpus = all(map(is_host, self.contexts))
        if kernels and not (hybridize and is_on_cpus):
            raise LmbucketError("kernels=True needs a CPU and hybridize=True; leave out kernels")
        if usable_precision(precision) != "float32" and (kernels is False or not is_on_cpus):
            raise LmbucketError(f"precision {precision} needs the kernels and a CPU; leave it out")
        self._bucketed = BucketedBlock(Caller(block), hybridize, kernels, precision)
        for name, label in (("invalid_label", invalid_label), ("ignore_label", ignore_label)):
            if not isinstance(label, Real | None):
                raise LmbucketError(f"{name} must be one number, not {label!r}")
        self.block = self._bucketed.block
        self.invalid_label = invalid_label
        self.ignore_label = ignore_label
        self.history: list[dict[str, Any]] = []  # of the latest `fit`, as it goes
        self.seed = require_integer("seed", seed, 0)
        self.loss = loss
        self.steps = 0
        self._trainer: mx.gluon.Trainer | None = None
        self._made_from = [_DEFAULT_OPTIMIZER]  # the arguments of `fit` that keep this trainer
        self._optimizer_settings: dict[str, Any] = {}  # as they were when it was first used

    @property
    def trainer(self) -> mx.gluon.Trainer:
        """The Trainer: Adam's, until `fit` names another optimizer. You may assign your own."""
        if self._trainer is None:
            optimizer, settings = self._made_from[0]
            self._trainer = new_trainer(self.block, self.contexts, optimizer, settings)
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: "mx.gluon.Trainer | None") -> None:
        if trainer is not None:
            trainer._kvstore_params["update_on_kvstore"] = False  # clipping comes before the update
            self._made_from = [self._made_from[0], _DEFAULT_OPTIMIZER]
        self._trainer = trainer
        self._optimizer_settings = {}

    @property
    def swaps(self) -> list[Swap]:
        """What the batches so far ran on, and why not on the kernels. Print each to read it."""
        return list(self._bucketed.notices.swaps)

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
        batch_end_callback: BatchCallback | Sequence[BatchCallback] | None = None,
        out: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        accumulate: int = 1,
        patience: int | None = None,
        epoch_end_callback: EpochCallback | Sequence[EpochCallback] | None = None,
    ) -> list[dict[str, Any]]:
        """Minimises the mean loss of each step's real labels, from where `train_data` stands.

        Returns what `score` would for each epoch's training batches, and `score(eval_data,
        eval_metric)` under "valid_" names. A step has `accumulate` batches, and `clip` limits its
        gradient's global norm. `patience` stops after that many epochs in a row that are no better
        on `eval_data`, and leaves the best weights in the block. A second call goes on from the
        first, and keeps the optimizer's state if its settings are the same.

        With `out` the run is kept in that folder, and the same call resumes it, also with a fresh
        block; `num_epoch` is then the whole run's.
        """
        require_trainable(self._bucketed.precision)
        if patience is not None and eval_data is None:
            raise LmbucketError("patience goes by validation; give eval_data")
        if isinstance(train_data, Mapping):
            raise LmbucketError("train_data is a dict; for several tasks, use a MultiTaskIter")
        self._choose_trainer(optimizer, optimizer_params)
        settings = FitSettings(
            out=None if out is None else Path(out),
            checkpoint_every=checkpoint_every,
            num_epoch=num_epoch,
            num_batch=num_batch,
            accumulate=accumulate,
            patience=patience,
            clip=clip,
            seed=self.seed,
            kernels=self._bucketed.kernels is not False,
            contexts=len(self.contexts),
            invalid_label=self.invalid_label,
            ignore_label=self.ignore_label,
            precision=self._bucketed.precision,
            optimizer_settings=self._optimizer_settings,
        )
        # A run in a folder shuffles alike however it was resumed, and a second fit shuffles anew.
        data_seed = keyed_seed(self.seed, "data", index=self.steps if out is None else 0)
        train = as_data_iter(train_data, data_seed)
        held_out = None if eval_data is None else as_data_iter(eval_data, self.seed)
        require_epochs("train_data", train, 1 if num_batch else num_epoch)
        # Data that is both trained on and validated on is read more than once in any case.
        require_epochs(
            "eval_data", held_out, num_epoch + 1 if eval_data is train_data else num_epoch
        )
        require_start_token(self.block, train, held_out)
        for named in (self.loss, eval_metric):
            require_tasks(named, list(tasks_of(train)))
        if settings.out is not None:
            keep_stored_names(self.block, settings.out)
        evaluator = self._evaluator(initializer or mx.init.Xavier())
        self._bucketed.no_graph.clear()  # the block may have been mended
        self._bucketed.notices.begin_fit()
        graphs = {} if out is None else digests(self._bucketed, evaluator.split, train)
        callbacks = Callbacks(_listed(batch_end_callback), _listed(epoch_end_callback))
        with using_begin_state(self._bucketed.caller, train, held_out):
            epochs = Epochs(train, held_out, num_batch, evaluator.split, out is not None)
            self._run(Fit(self, evaluator, epochs, settings, eval_metric, callbacks), graphs)
        return self.history

    def _choose_trainer(self, optimizer: Any, settings: Mapping[str, Any] | None) -> None:
        """Keeps the Trainer if it was made from these arguments, and otherwise makes a new one."""
        settings = dict(settings or {})
        chosen = optimizer, settings
        if chosen not in self._made_from or is_outdated(self._trainer, self.block):
            self.trainer = new_trainer(self.block, self.contexts, optimizer, settings)
            self._made_from = [chosen]
        if not self._optimizer_settings:
            self._optimizer_settings = settings_of(self.trainer.optimizer)

    def _run(self, fit: Fit, graphs: Mapping[str, str | None]) -> None:
        bucketed = self._bucketed
        settings = fit.settings
        if any_deferred(bucketed.parameters):
            fit.task.reseed(dropout_seed(self.seed, self.steps + 1))
        for training in (True, False):
            for example in fit.examples.values():
                bucketed.initialize_deferred(example, training)
        job = fit_job(fit, graphs)
        try:
            if settings.out is not None:
                run_training(settings, lambda _: job)
            else:
                loop = new_loop(settings, job, WorkerGroup(self.contexts[:1]))
                job.begin(settings, loop)
                loop.run(job.turns(settings.accumulate), job)
                job.conclude(loop, fit.best_weights)
        finally:
            fit.task.stop_accumulating()
        for example in fit.examples.values():
            bucketed.caller.allow_export(example.bucket, example.data)

    def score(
        self, eval_data: Any, eval_metric: Any = None, num_batch: int | None = None
    ) -> dict[str, Any]:
        """Returns totals over a whole epoch's real labels: tokens, nll (the sum) and perplexity
        under the softmax, and the mean loss if the module was given one.

        `eval_metric`, anything that `mx.metric.create` takes, sees those labels and their
        probabilities alone, and adds its values under its own names. Of a MultiTaskIter or a dict
        of iterators, each task is read once, whatever the sampler, and reported under "tasks".
        """
        data = as_data_iter(eval_data, self.seed)
        require_start_token(self.block, data)
        with using_begin_state(self._bucketed.caller, data):
            return self._evaluator().score(data, eval_metric, num_batch)[0]

    def iter_predict(
        self, eval_data: Any, num_batch: int | None = None, *, has_labels: bool | None = None
    ) -> Iterator[tuple[NDArray, Any]]:
        """Yields each batch's logits, in its layout and without its filler rows, and the batch.

        `has_labels` says whether an iterable's batches end with one. It is needed only where the
        block could take their last array as an input.
        """
        data = self._data_to_predict(eval_data, has_labels)
        with using_begin_state(self._bucketed.caller, data):
            for prediction in self._evaluator().predictions(data, num_batch):
                batch = prediction.batch
                yield in_current_mode(prediction.outputs), getattr(batch, "item", batch)

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        *,
        in_order: bool = False,
        has_labels: bool | None = None,
    ) -> list[NDArray]:
        """Returns a list of the logits that `iter_predict` yields.

        With `in_order`, they come an example at a time, without padding, and in the order of the
        sentences or the dataset.
        """
        if not in_order:
            batches = self.iter_predict(eval_data, num_batch, has_labels=has_labels)
            return [logits for logits, _ in batches]
        if num_batch is not None:
            raise LmbucketError("in_order needs every example; leave out num_batch")
        data = self._data_to_predict(eval_data, has_labels)
        return [in_current_mode(answer) for answer in self._evaluator().in_order(data)]

    def _data_to_predict(self, eval_data: Any, has_labels: bool | None) -> Any:
        data = as_data_iter(eval_data, self.seed)
        require_start_token(self.block, data)
        for task, iterator in tasks_of(data).items():
            if isinstance(iterator, IterableIter):
                iterator.resolve_labels(
                    has_labels, partial(takes, self._bucketed.caller.head(task))
                )
            elif has_labels is not None:
                raise LmbucketError("a DataIter keeps its labels apart; leave out has_labels")
        return data

    def _evaluator(self, initializer: mx.init.Initializer | None = None) -> Evaluator:
        self._place_parameters(initializer)
        split = Splitter(self.contexts, self.invalid_label, self.ignore_label)
        return Evaluator(self._bucketed, split, self.loss)

    def _place_parameters(self, initializer: mx.init.Initializer | None) -> None:
        self._bucketed.refresh()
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


def _listed(callbacks: Any) -> list[Any]:
    return [callbacks] if callable(callbacks) else list(callbacks or ())
