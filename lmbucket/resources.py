"""The memory that this process may use, within its control groups' limits."""

import math
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lmbucket.errors import LmbucketError

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _numbers(path: Path, pattern: str = r"^(\d+)") -> list[int]:
    """Returns the numbers that `pattern` captures: none if the file is absent, "max" or -1."""
    with suppress(OSError):
        match = re.search(pattern, path.read_text(), re.MULTILINE)
        return list(map(int, match.groups())) if match else []
    return []


def _memory_groups() -> Iterator[Path]:
    """Yields the folders of this process's group and of those above it, under version 1 or 2."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # version 2 has one tree for them all
                mounts = {""}
            elif "memory" in controllers.split(","):
                mounts = {controllers, "memory"}
            else:
                continue
            group = Path(path.lstrip("/"))
            for mount in mounts:
                yield from (_GROUPS / mount / folder for folder in (group, *group.parents))


def free_memory() -> float:
    """Returns the free bytes. Swap counts, and so do cached files, which the system gives up."""
    free_kib = _numbers(Path("/proc/meminfo"), r"(?s)^MemAvailable:\s*(\d+).*^SwapFree:\s*(\d+)")
    limits = [1024 * sum(free_kib) if any(free_kib) else math.inf]
    for group in _memory_groups():
        held = sum(_numbers(group / "memory.stat", r"^(?:anon|total_rss) (\d+)"))
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [limit - held for limit in _numbers(group / name)]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        mapped_kib = sum(_numbers(Path("/proc/self/status"), r"^VmSize:\s*(\d+)"))
        limits.append(address_space - 1024 * mapped_kib)
    return min(limits)


def require_memory(needed: float, job: str, remedy: str, free: float | None = None) -> None:
    """Refuses a job that cannot fit.

    `needed` is a low estimate, in bytes, so that what could run is never refused.
    """
    if free is None:
        free = free_memory()
    if needed > free:
        raise LmbucketError(
            f"{job} needs at least {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are "
            f"free; {remedy}"
        )


def keep_freed_arrays() -> None:
    """Has glibc reuse freed arrays of up to 30 MB, where it would fault each in again.

    Its limit for that rises to the size of any larger block that is freed, so this frees one.
    """
    bytes(30 * 2**20)
