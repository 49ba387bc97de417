"""A run from start to end: claim the folder, resume or begin, train, and leave the results."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lmbucket.backend import mx, parse_contexts
from lmbucket.batching.state import as_json, describe_changes
from lmbucket.devices import clear_failures
from lmbucket.errors import LmbucketError, log
from lmbucket.models.folder import WEIGHTS, Model, read_model
from lmbucket.randomness import draws_checksum
from lmbucket.reports.progress import Progress
from lmbucket.training.identity import Identity, fingerprints, is_of_fit, require_same
from lmbucket.training.job import Job, Result
from lmbucket.training.learner import Learner
from lmbucket.training.loop import Loop
from lmbucket.training.parallel.group import WorkerGroup
from lmbucket.training.settings import RunSettings
from lmbucket.training.state import run_folder
from lmbucket.training.state.keeper import Keeper
from lmbucket.training.state.run_folder import PARAMETERS, RunRecord


def _model_opens(folder: Path) -> bool:
    try:
        read_model(folder, [mx.cpu()])
    except LmbucketError:
        return False
    return True


def _require_workers_agree(settings: RunSettings, job: Job, loop: Loop, identity: Identity) -> None:
    """Raises if this worker differs from the leader: it would fall out of step, or miscount."""
    group = loop.learner.group
    setup = {
        "patience": settings.patience,
        "checkpoint_every": settings.checkpoint_every,
        "steps": loop.schedule.stop,
        "shards": group.size,
        "NumPy's random draws": draws_checksum(),
        **identity,
        "test data": fingerprints(job.test),
    }
    leaders_setup = group.from_leader(lambda: setup, dict)
    if changes := describe_changes(leaders_setup, setup):
        raise LmbucketError(
            f"worker {group.rank} differs from worker 0: {'; '.join(changes)}. "
            "Give every worker the same files and the same command"
        )


def _earlier_result(
    settings: RunSettings, job: Job, loop: Loop, identity: Identity
) -> Result | None:
    """Returns this run's result if it has ended. Raises if the folder holds another run's work."""
    folder = settings.folder
    record = run_folder.read_record(folder)
    has_model = (folder / WEIGHTS).exists() or (folder / PARAMETERS).exists()
    has_checkpoint = bool(run_folder.Checkpoints(folder).paths())
    if record is None or not (has_model or has_checkpoint):
        return None
    require_same(record.identity, identity, loop.schedule, folder)
    result = record.result
    is_fit = is_of_fit(identity)  # which must load its block even if it has ended
    if (
        result
        and not is_fit
        and record.tested_on == fingerprints(job.test)
        and _model_opens(folder)
    ):
        as_patient = settings.patience == record.settings["patience"]
        long_enough = result["steps"] >= loop.schedule.stop
        if long_enough or (result["stopped_early"] and as_patient):
            log.info("%s is finished; raise --epochs to train it further", folder)
            return result
    if not has_checkpoint and is_fit:
        raise LmbucketError(f"{folder} has no checkpoint to go on from; choose another out")
    if not has_checkpoint:
        raise LmbucketError(
            f"{folder} has a model but no checkpoint to go on from; train it further with "
            f"--init {folder} and another --out"
        )
    return None


def new_loop(settings: RunSettings, job: Job, group: WorkerGroup) -> Loop:
    learner = Learner(job.task, job.optimizer(settings, group.contexts), group, settings.seed)
    return Loop(
        learner,
        job.schedule(settings),
        partial(job.validate, learner),
        Progress(),
        settings.log_every,
        settings.patience,
        job.runs_ahead,
    )


def _report(
    settings: RunSettings, job: Job, loop: Loop, identity: Identity, result: Result
) -> None:
    from lmbucket.reports.page import write_report  # Matplotlib is slow to load

    record = RunRecord(settings.as_json(), identity, result, fingerprints(job.test))
    tables = {"Model": identity["network"], "Settings": record.settings, **job.tables()}
    vocabulary = job.model.tokenizer.vocabulary if isinstance(job.model, Model) else None
    history = loop.progress.history
    write_report(settings.folder, result, history, job.data, vocabulary, job.samples, tables)
    run_folder.write_record(settings.folder, record)


def run_training(settings: RunSettings, build: Callable[[list[mx.Context]], Job]) -> Result:
    """Trains the job that `build` makes for some contexts, and returns its result.

    Workers other than the leader return {}.
    """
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
        loop = new_loop(settings, job, group)
        identity = as_json(settings.identity() | job.identity())
        _require_workers_agree(settings, job, loop, identity)
        result = group.from_leader(
            lambda: _earlier_result(settings, job, loop, identity), dict | None
        )
        if result is None:
            facts = job.begin(settings, loop)
            keeper = Keeper(settings, job, loop, identity)
            keeper.resume()
            keeper.run()
            result, weights = job.conclude(loop, keeper.best_weights)
            result |= facts
            if group.leads:
                job.publish(folder, weights)
                _report(settings, job, loop, identity, result)
    group.leave()
    return result if group.leads else {}
