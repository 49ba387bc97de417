"""Runs a scheduler, a server and workers on loopback, and ends them all together."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import IO, Any

import msgspec

from lmbucket.errors import Interrupted, LmbucketError, log
from lmbucket.threads import thread_count
from lmbucket.training.resolution import convert_settings
from lmbucket.training.settings import RunSettings
from lmbucket.training.signals import deferred_signals

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_ABOUT_THE_RUN = ("run_folder", "keeper", "monitor", "run", "group")  # modules
_SERVE = "import lmbucket.backend"  # a scheduler or server runs inside MXNet's import
_WORK = "from lmbucket.training.parallel.supervisor import work; work(*sys.argv[1:])"


@dataclass(frozen=True)
class _Member:
    name: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def outcome(self) -> dict[str, Any]:
        self.output.seek(0)
        lines = [line for line in self.output if line.startswith(b"{") and line.endswith(b"}\n")]
        return msgspec.json.decode(lines[-1]) if lines else {}

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.output.close()


def cluster_environment(workers: int) -> dict[str, str]:
    """Returns the DMLC variables of a job on loopback, with a port that is free now."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    return {
        "DMLC_PS_ROOT_URI": LOOPBACK,
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": LOOPBACK,
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(workers),
    }


def inherited_environment() -> dict[str, str]:
    """Returns this process's environment, without what would make KVStore listen elsewhere.

    KVStore binds `PORT`, which hosting services set for web servers, and every address under
    `DMLC_USE_KUBERNETES`.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name != "PORT" and not name.startswith("DMLC_")
    }


def _start(name: str, call: list[str], environment: dict[str, str], stack: ExitStack) -> _Member:
    """Starts a member, which `stack` ends. `call` is Python code and then its arguments.

    The code runs on our own import path; `-m` would search the current folder.
    """
    code, *arguments = call
    output = tempfile.TemporaryFile()  # noqa: SIM115  (closed when the member ends)
    process = subprocess.Popen(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {code}",
            *arguments,
        ],
        env={**inherited_environment(), **environment, "DMLC_ROLE": name.split()[0]},
        stdin=subprocess.DEVNULL,
        stdout=output,
        start_new_session=True,  # Ctrl-C is for the supervisor, which tells the workers alone
        preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL)),
    )
    member = _Member(name, process, output)
    stack.callback(member.end)
    return member


def _check_alive(members: list[_Member]) -> None:
    for member in members:
        code = member.process.poll()
        if not code:
            continue
        if "error" in member.outcome():
            raise LmbucketError(member.outcome()["error"])
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise LmbucketError(
            f"{member.name} (process {member.process.pid}) {how}, so the job was ended; "
            "the same command resumes it from its last checkpoint"
        )


def worker_contexts(ctx: str, workers: int) -> list[str]:
    """Returns each worker's `ctx`. Several GPUs are shared out, so that each has its own."""
    names = [name.strip() for name in ctx.split(",")]
    if len(names) == 1 or not all(name.startswith("gpu") for name in names):
        return [ctx] * workers
    if len(names) % workers or len(set(names)) < len(names):
        raise LmbucketError(
            f"{workers} workers cannot each have as many GPUs of their own from {ctx}; change "
            "--workers or --ctx"
        )
    per_worker = len(names) // workers
    starts = range(0, len(names), per_worker)
    return [",".join(names[start : start + per_worker]) for start in starts]


def supervise(settings: RunSettings) -> dict[str, Any]:
    values = {name: value for name, value in settings.as_json().items() if name in settings.given}
    if "-" in values.values():
        raise LmbucketError("workers cannot share standard input; `prepare` it into a store first")
    environment = cluster_environment(settings.workers)
    threads = settings.threads or max(1, thread_count() // settings.workers)
    shape = f"{type(settings).__module__}:{type(settings).__qualname__}"
    calls = [
        [_WORK, shape, msgspec.json.encode(values | {"ctx": ctx}).decode(), str(number)]
        for number, ctx in enumerate(worker_contexts(settings.ctx, settings.workers))
    ]
    with ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        serving = {**environment, "OMP_NUM_THREADS": "1"}
        services = [_start(role, [_SERVE], serving, stack) for role in ("scheduler", "server")]
        working = {**environment, "OMP_NUM_THREADS": str(threads)}
        workers = [_start(f"worker {n}", call, working, stack) for n, call in enumerate(calls)]
        told = False
        while any(worker.process.poll() != 0 for worker in workers):
            if signals and not told:
                told = True
                for worker in workers:
                    worker.process.send_signal(signal.SIGTERM)
            if told and any(worker.process.poll() == -signal.SIGTERM for worker in workers):
                raise Interrupted("stopped outside training, with nothing to save", signals[0])
            _check_alive(workers + services)
            time.sleep(0.05)
        outcomes = [worker.outcome() for worker in workers]
    if "stopped" in outcomes[0]:
        message, number = outcomes[0]["stopped"]
        raise Interrupted(message, signals[0] if signals else number)
    return next(outcome["result"] for outcome in outcomes if outcome["result"])


def work(shape: str, settings: str, number: str) -> None:
    """Runs a worker, whose one line of standard output tells the supervisor how it ended."""
    handler = logging.StreamHandler()
    if number != "0":  # notices about the data would come once from each worker
        handler.addFilter(lambda record: record.module in _ABOUT_THE_RUN)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    outcome: dict[str, Any]
    try:
        parsed: Any = convert_settings(msgspec.json.decode(settings), resolve_name(shape))
        outcome = {"result": resolve_name(parsed.RUN)(parsed)}
    except (LmbucketError, OSError) as error:
        outcome = {"error": str(error)}
    except Interrupted as stop:
        outcome = {"stopped": [str(stop), stop.signal_number]}
    except Exception:
        outcome = {"error": f"worker {number} failed:\n{traceback.format_exc()}"}
    print(msgspec.json.encode(outcome).decode(), flush=True)
    os._exit(2 if "error" in outcome else 0)  # an ordinary exit would wait for the other workers
