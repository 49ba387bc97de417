"""The machine's speed limits on all cores at once: multiply-adds, and reading memory."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lmbucket.threads import thread_count

TURNS = 500_000


def _compiled(name: str, *arguments: type) -> Callable[..., float]:
    """With the widest instructions that this CPU has."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/peak.so"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c")], check=True)
        function = getattr(ctypes.CDLL(f"{folder}/peak.so"), name)
    function.argtypes, function.restype = arguments, ctypes.c_double
    return function


def bandwidth() -> Iterator[float]:
    """Bytes, of an array that is far larger than any cache."""
    read = _compiled("read_memory", ctypes.c_void_p, ctypes.c_int64)
    parts = np.ones((32, 1 << 22), np.float32)
    with ThreadPoolExecutor(thread_count()) as pool:
        while True:
            yield sum(pool.map(lambda part: read(part.ctypes.data, len(part)), parts))


def flops(precision: str = "float32") -> Iterator[float]:
    run_tile = _compiled("run_tile", ctypes.c_int64, ctypes.c_int64)
    threads = thread_count()
    with ThreadPoolExecutor(threads) as pool:
        while True:  # many short tasks, so that a slower core does not hold up a faster one
            yield sum(pool.map(lambda _: run_tile(precision == "bf16", TURNS), range(50 * threads)))
