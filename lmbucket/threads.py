"""How many threads the kernels and MXNet use."""

import math
import os
from pathlib import Path

from lmbucket.errors import require_integer

_VARIABLE = "OMP_NUM_THREADS"


def available_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores


def thread_count() -> int:
    chosen = os.environ.get(_VARIABLE, "")
    return int(chosen) if chosen.isdigit() and int(chosen) > 0 else available_cores()


def use_threads(count: int | None = None) -> None:
    """Set the thread count. The kernels follow at once; MXNet reads it once, when it loads."""
    chosen = thread_count() if count is None else require_integer("threads", count)
    os.environ[_VARIABLE] = str(chosen)
