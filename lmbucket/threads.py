"""How many threads the kernels and MXNet use."""

import os

from loky import cpu_count

from lmbucket.errors import require_integer

_VARIABLE = "OMP_NUM_THREADS"


def thread_count() -> int:
    """Returns the chosen count, or else the cores that affinity and a container's quota allow."""
    chosen = os.environ.get(_VARIABLE, "")
    return int(chosen) if chosen.isdigit() and int(chosen) > 0 else cpu_count()


def use_threads(count: int | None = None) -> None:
    """Sets the thread count. The kernels follow at once; MXNet reads it once, when it loads."""
    chosen = thread_count() if count is None else require_integer("threads", count)
    os.environ[_VARIABLE] = str(chosen)
