"""Starts a run in the right kind of process: this one, workers, or a server."""

import os
import sys
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from lmbucket.errors import LmbucketError, log, require_choice
from lmbucket.threads import thread_count, use_threads
from lmbucket.training.language.settings import TrainSettings
from lmbucket.training.parallel.supervisor import supervise
from lmbucket.training.pretraining.settings import PretrainSettings
from lmbucket.training.resolution import resolve_settings
from lmbucket.training.settings import RunSettings

_ROLES = ("worker", "server", "scheduler")
_NEEDED = ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER")


def train(**settings: Any) -> dict[str, Any]:
    """Runs `lmbucket train`, with its flags as keywords. Returns what `--json` prints."""
    return launch(resolve_settings(TrainSettings, settings))


def pretrain(**settings: Any) -> dict[str, Any]:
    """Runs `lmbucket pretrain`, with its flags as keywords. Returns what `--json` prints."""
    return launch(resolve_settings(PretrainSettings, settings))


def launch(settings: RunSettings) -> dict[str, Any]:
    role = os.environ.get("DMLC_ROLE")
    if role is None:
        settings.check()
        if settings.workers > 1:
            return supervise(settings)
    before = thread_count()
    use_threads(settings.threads)
    try:
        return _join(role, settings) if role else _run(settings)
    finally:
        use_threads(before)


def _run(settings: RunSettings) -> dict[str, Any]:
    # Imported late: MXNet reads its number of threads, and its role, as it loads.
    from lmbucket.numpy_mode import classic_mode

    with classic_mode():
        return resolve_name(settings.RUN)(settings)


def _join(role: str, settings: RunSettings) -> dict[str, Any]:
    """Takes a role in a distributed job that the DMLC variables describe."""
    require_choice("DMLC_ROLE", role, _ROLES)
    if missing := [name for name in _NEEDED if not os.environ.get(name)]:
        raise LmbucketError(
            f"DMLC_ROLE is set, but not {', '.join(missing)}; set them too, or unset DMLC_ROLE"
        )
    if role != "worker":
        import_module("lmbucket.backend")  # serves inside MXNet's import, and exits there
        return {}
    try:
        settings.check()
        return _run(settings)
    except (LmbucketError, OSError) as error:
        log.error("lmbucket: %s", error)
        sys.stderr.flush()
        os._exit(2)  # an ordinary exit would wait for the other workers
