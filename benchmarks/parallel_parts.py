"""How far a training step could spread over many cores: its serial share, and its parts' tasks.

One core is enough to measure this. The kernels cut their work as for 64 threads, and a stand-in for
their pool runs the tasks in turn. It says nothing of memory's bandwidth, or of handing tasks over.
"""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import gpt, harness, own_block, training
from lmbucket.kernels import native

THREADS, ENOUGH_TASKS = 64, 32
WORKS = ("lstm-200", "lstm-650", "gpt", "own-block")


def counting_kernels(folder: str) -> tuple[native.Library, np.ndarray]:
    """Returns a build with that stand-in, and a view of its seconds by the number of tasks."""
    sources = (Path(native.__file__).parent / "csrc").glob("*.c")
    sources = [path for path in sources if path.name != "team.c"]
    sources.append(Path(__file__).with_name("counting_team.c"))
    flags = ["-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC", "-fvisibility=hidden"]
    built = f"{folder}/kernels.so"
    subprocess.run(["cc", *flags, *sources, "-lm", "-o", built], check=True)
    # The counters are no part of the kernels' interface.
    by_tasks = (ctypes.c_double * (THREADS + 1)).in_dll(ctypes.CDLL(built), "seconds_by_tasks")
    return native.load_library(built), np.ctypeslib.as_array(by_tasks)


def steps_of(work: str, corpora: str, precision: str) -> Iterator[int]:
    if work == "gpt":
        return gpt.training(corpora, "", **gpt.WORKS["training"][1], precision=precision)
    if work == "own-block":
        return own_block.ours(corpora, precision=precision)
    return training.ours(corpora, **training.MODELS[work], precision=precision)


def measure(steps: Iterator[int], by_tasks: np.ndarray, rounds: int) -> list[str]:
    """Steps that are cut for one thread and for many take turns, since a finer cut costs time."""
    for _ in range(rounds):  # to meet most shapes
        next(steps)
    by_tasks[:] = 0
    seconds, tokens = {1: 0.0, THREADS: 0.0}, {1: 0, THREADS: 0}
    for threads in [1, THREADS] * rounds:
        with patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
            began = time.perf_counter()
            tokens[threads] += next(steps)
            seconds[threads] += time.perf_counter() - began
    whole = seconds[1] * tokens[THREADS] / tokens[1]
    serial, coarse = seconds[THREADS] - by_tasks.sum(), by_tasks[:ENOUGH_TASKS].sum()
    return [f"{serial / whole:.1%}", f"{coarse / whole:.1%}", f"{seconds[THREADS] / whole:.2f}x"]


def main() -> None:
    parser = harness.parser(__doc__, rounds=30)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    rows = []
    os.environ["OMP_NUM_THREADS"] = "1"  # for MXNet
    with tempfile.TemporaryDirectory() as folder:
        kernels, by_tasks = counting_kernels(folder)
    with patch.object(native, "_build", lambda _: kernels):
        for work in arguments.works:
            steps = steps_of(work, arguments.corpora, arguments.precision)
            rows.append([work, *measure(steps, by_tasks, arguments.rounds)])
    header = ["Work", "On one thread", f"In under {ENOUGH_TASKS} tasks", "Work of the finer cut"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
