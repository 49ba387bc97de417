"""Starts a training function in the right kind of process: this one, workers, or a server."""

import logging
import os
import sys
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.threads import thread_count, use_threads
from lmbucket.training.settings import RunSettings
from lmbucket.training.supervisor import supervise

_ROLES = ("worker", "server", "scheduler")
_NEEDED = ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER")

log = logging.getLogger(__name__)


def launch(function: str, settings: RunSettings) -> dict[str, Any]:
    """Call "module:function" with the settings. It is named so that MXNet loads after this."""
    role = os.environ.get("DMLC_ROLE")
    if role is None and settings.workers > 1:
        return supervise(function, settings)
    before = thread_count()
    use_threads(settings.threads)
    try:
        return _join(role, function, settings) if role else resolve_name(function)(settings)
    finally:
        use_threads(before)


def _join(role: str, function: str, settings: RunSettings) -> dict[str, Any]:
    if role not in _ROLES:
        raise unknown_choice("DMLC_ROLE", role, _ROLES)
    if missing := [name for name in _NEEDED if not os.environ.get(name)]:
        raise LmbucketError(
            f"DMLC_ROLE is set, but not {', '.join(missing)}; set them too, or unset DMLC_ROLE"
        )
    if role != "worker":
        import_module("lmbucket.backend")  # serves inside MXNet's import, and exits there
        return {}
    try:
        return resolve_name(function)(settings)
    except (LmbucketError, OSError) as error:
        log.error("lmbucket: %s", error)
        sys.stderr.flush()
        os._exit(2)  # an ordinary exit would wait for the other workers
