"""How many threads the kernels and MXNet use."""

import os

from loky import cpu_count

from lmbucket.errors import require_integer
from lmbucket.resources import cpu_quota

_VARIABLE = "OMP_NUM_THREADS"


def thread_count() -> int:
    """As chosen, or else the cores that this process may use, within its container's quota."""
    chosen = os.environ.get(_VARIABLE, "")
    return (
        int(chosen) if chosen.isdigit() and int(chosen) > 0 else int(min(cpu_count(), cpu_quota()))
    )


def use_threads(count: int | None = None) -> None:
    """Set the thread count. The kernels follow at once; MXNet reads it once, when it loads."""
    chosen = thread_count() if count is None else require_integer("threads", count)
    os.environ[_VARIABLE] = str(chosen)
