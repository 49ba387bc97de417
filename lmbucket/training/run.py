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
from lmbucket.training.identity import Identity, fingerprints, require_same
from lmbucket.training.job import Job, Result
from lmbucket.training.learner import Learner
from lmbucket.training.loop import Loop
from lmbucket.training.parallel.group import WorkerGroup
from lmbucket.training.settings import RunSettings
from lmbucket.training.state import run_folder
from lmbucket.training.state.keeper import Keeper
from lmbucket.training.state.run_folder import PARAMETERS, RunRecord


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
    own |= {"NumPy's random draws": draws_checksum()}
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
    has_model = (folder / WEIGHTS).exists() or (folder / PARAMETERS).exists()
    has_checkpoint = bool(run_folder.Checkpoints(folder).paths())
    if record is None or not (has_model or has_checkpoint):
        return None
    require_same(record.identity, identity, loop.schedule, folder)
    result = record.result
    is_fit = identity["architecture"] == "own"  # which must load its block even if it has ended
    if result and not is_fit and record.tested_on == fingerprints(job.test) and _opens(folder):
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
        loop = new_loop(settings, job, group)
        identity = as_json(settings.identity() | job.identity())
        _agree(settings, job, loop, identity)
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
