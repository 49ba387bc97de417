"""A run from start to end: claim the folder, resume or begin, train, and leave the results."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from lmbucket.backend import mx, parse_contexts
from lmbucket.batching.state import describe_changes
from lmbucket.devices import clear_failures, is_host
from lmbucket.errors import LmbucketError, log
from lmbucket.kernels.native import variant
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.folder import WEIGHTS, read_model, save_model
from lmbucket.models.weights import Arrays, set_weights
from lmbucket.reports.progress import Progress, mean_loss
from lmbucket.threads import thread_count
from lmbucket.training.dropout import make_dropout_repeatable
from lmbucket.training.job import Job
from lmbucket.training.learner import Learner
from lmbucket.training.loop import Loop, stream_turns
from lmbucket.training.optimizer import LearningRateSchedule, Optimizer
from lmbucket.training.parallel.group import WorkerGroup
from lmbucket.training.settings import RunSettings
from lmbucket.training.state import run_folder
from lmbucket.training.state.identity import Identity, fingerprints, identity_of, require_same
from lmbucket.training.state.keeper import Keeper
from lmbucket.training.state.run_folder import RunRecord

Result = dict[str, Any]


def _opens(folder: Path) -> bool:
    try:
        read_model(folder, [mx.cpu()])
    except LmbucketError:
        return False
    return True


def _agree(settings: RunSettings, job: Job, loop: Loop, identity: Identity) -> None:
    """Workers that differed in any of these would fall out of step, or count wrongly."""
    own = {name: getattr(settings, name) for name in ("patience", "checkpoint_every")}
    group = loop.learner.group
    own |= {"steps": loop.schedule.stop, "shards": group.size}
    own |= {**identity, "test data": fingerprints(job.test)}
    if changes := describe_changes(group.from_leader(lambda: own, dict), own):
        raise LmbucketError(
            f"worker {group.rank} differs from worker 0: {'; '.join(changes)}. "
            "Give every worker the same files and the same command"
        )


def _earlier_result(
    settings: RunSettings, job: Job, loop: Loop, identity: Identity
) -> Result | None:
    """The result of this very run, if it has ended. Refuses a folder with another run's work."""
    folder, record = settings.folder, run_folder.read_record(settings.folder)
    has_model = (folder / WEIGHTS).exists()
    has_checkpoint = bool(run_folder.Checkpoints(folder).paths())
    if record is None or not (has_model or has_checkpoint):
        return None
    require_same(record.identity, identity, loop.schedule, folder)
    result = record.result
    if result and record.tested_on == fingerprints(job.test) and _opens(folder):
        as_patient = settings.patience == record.settings["patience"]
        long_enough = result["steps"] >= loop.schedule.stop
        if long_enough or (result["stopped_early"] and as_patient):
            log.info("%s is finished; raise --epochs to train it further", folder)
            return result
    if not has_checkpoint:
        raise LmbucketError(
            f"{folder} has a model but no checkpoint to go on from; train it further with "
            f"--init {folder} and another --out"
        )
    return None


def _arithmetic(settings: RunSettings, job: Job, ctx: mx.Context) -> Result:
    """Which kernels the run takes, and in what precision; said once, as it starts."""
    kernels = variant() if runs_kernels(ctx, settings.kernels) else "stock"
    facts = {"kernels": kernels, "precision": "float32", **job.facts}
    partly = kernels != "stock" and job.task.uses_operators(ctx)
    said = kernels + " for the output layer and the update" * partly
    log.info("kernels: %s; precision: %s; threads: %d", said, facts["precision"], thread_count())
    return facts


def _conclude(loop: Loop, job: Job, best_weights: Arrays) -> Result:
    """Leave the best weights in the block, and measure them."""
    progress, stream = loop.progress, job.stream
    valid, step = progress.best, progress.best_step
    in_mid_epoch = stream.position != stream.epoch_start(stream.epoch_of(stream.position))
    if in_mid_epoch and progress.step != loop.schedule.horizon:
        # Kept out of the checkpoint, so that a pause leaves no mark on the rest of the run.
        latest = loop.validate()
        if not valid or mean_loss(latest) < mean_loss(valid):
            valid, step = latest, progress.step
    if step == progress.best_step:
        set_weights(job.model.block, best_weights, "the best weights")
    result = progress.summary(stream.epoch_of(stream.position))
    result |= {"best_step": step, "stopped_early": loop.stopped_early, "valid": valid}
    return result | {"test": loop.learner.measure(job.test)}


def new_loop(settings: RunSettings, job: Job, group: WorkerGroup) -> Loop:
    if not all(map(is_host, group.contexts)):
        job.task.block.apply(make_dropout_repeatable)
    learner = Learner(job.task, Optimizer(job.task.block, settings), group, settings.seed)
    schedule, validate = (
        LearningRateSchedule.of(settings, job.stream),
        partial(learner.measure, job.valid),
    )
    return Loop(
        learner, schedule, validate, Progress(), settings.log_every, settings.patience, True
    )


def run_training(settings: RunSettings, build: Callable[[list[mx.Context]], Job]) -> Result:
    """Train the job that `build` makes for some contexts. Workers but the leader return {}."""
    folder = settings.folder
    group = WorkerGroup(parse_contexts(settings.ctx), settings.worker_timeout)
    with (
        clear_failures("Any checkpoint is intact, and the same command resumes"),
        ExitStack() as stack,
    ):
        group.from_leader(lambda: stack.enter_context(run_folder.claim(folder)), None)
        job = build(group.contexts)
        settings = settings.with_rate_factor(job.rate_factor)
        if not job.valid and (settings.patience or settings.schedule == "plateau"):
            raise LmbucketError("--patience and --schedule plateau go by validation; give --valid")
        loop, identity = new_loop(settings, job, group), identity_of(settings, job)
        _agree(settings, job, loop, identity)
        result = group.from_leader(
            lambda: _earlier_result(settings, job, loop, identity), dict | None
        )
        if result is None:
            arithmetic = _arithmetic(settings, job, group.contexts[0])
            publish = partial(save_model, folder, job.model)
            check = partial(require_same, now=identity, schedule=loop.schedule, folder=folder)
            keeper = Keeper(settings, loop, identity, job.stream, publish, check)
            keeper.resume()
            turns = stack.enter_context(closing(stream_turns(job.stream, settings.accumulate)))
            keeper.run(turns, loop.schedule.stop)
            result = _conclude(loop, job, keeper.best_weights) | arithmetic
            if group.leads:
                from lmbucket.reports.page import write_report  # Matplotlib is slow to load

                save_model(folder, job.model)
                record = RunRecord(settings.as_json(), identity, result, fingerprints(job.test))
                tables = {"Model": identity["network"], "Settings": record.settings}
                history, vocabulary = loop.progress.history, job.model.tokenizer.vocabulary
                write_report(folder, result, history, job.data, vocabulary, job.samples, tables)
                run_folder.write_record(folder, record)
    group.leave()
    return result if group.leads else {}
