"""The cores and the memory that this process may use, within its control groups' limits."""

import math
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lmbucket.errors import LmbucketError

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _numbers(path: Path, pattern: str = r"^(\d+)") -> list[int]:
    """Nothing for a file that is not there, or that says "max" or -1."""
    with suppress(OSError):
        found = re.search(pattern, path.read_text(), re.MULTILINE)
        return list(map(int, found.groups())) if found else []
    return []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, under version 1 or 2."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, names, path = line.split(":", 2)
            if not names or controller in names.split(","):
                own = Path(path.lstrip("/"))
                for mount in dict.fromkeys([names, names and controller]):
                    yield from (_GROUPS / mount / each for each in (own, *own.parents))


def cpu_quota() -> float:
    quotas = [math.inf]
    for group in _groups("cpu"):
        found = _numbers(group / "cpu.max", r"^(\d+) (\d+)") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        quotas += [math.ceil(found[0] / found[1])] if len(found) == 2 else []
    return min(quotas)


def free_memory() -> float:
    """In bytes. Swap counts, and so do cached files, since the system gives those up."""
    machine = _numbers(Path("/proc/meminfo"), r"(?s)^MemAvailable:\s*(\d+).*^SwapFree:\s*(\d+)")
    limits = [1024 * sum(machine) or math.inf]
    for group in _groups("memory"):
        held = sum(_numbers(group / "memory.stat", r"^(?:anon|total_rss) (\d+)"))
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [most - held for most in _numbers(group / name)]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(
            addresses - 1024 * sum(_numbers(Path("/proc/self/status"), r"^VmSize:\s*(\d+)"))
        )
    return min(limits)


def require_memory(needed: float, job: str, remedy: str, free: float | None = None) -> None:
    """`needed` is a low estimate, in bytes, so that what could run is never refused."""
    if needed > (free := free_memory() if free is None else free):
        raise LmbucketError(
            f"{job} needs at least {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are "
            f"free; {remedy}"
        )
