"""Runs contestants in turn, each in a process of its own, and prints the table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmbucket.threads import available_cores

_CALL = """
import json, pkgutil, re, sys
result = pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print("\\n" + json.dumps({"peak_mb": int(peak) / 1024, **result}))
"""


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--corpora",
        default=os.environ.get("LMBUCKET_CORPORA", "corpora"),
        help="the folder that `lmbucket data get` filled",
    )
    arguments.add_argument("--rounds", type=int, default=3)
    return arguments


def isolated(function: str, /, **arguments: Any) -> dict[str, Any]:
    """Call "module:function" in a new process on all cores; add "peak_mb" to its dict."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(available_cores())}
    command = [sys.executable, "-c", _CALL, function, json.dumps(arguments, default=str)]
    root = Path(__file__).parent.parent
    environment["PYTHONPATH"] = os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(command, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def in_turn(
    contestants: Mapping[str, str], rounds: int, /, **arguments: Any
) -> dict[str, dict[str, float]]:
    """Each contestant's median figures. Taking turns spreads the machine's drift over all."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, function in contestants.items():
            runs[name].append(isolated(function, **arguments))
    return {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for name, own in runs.items()
    }


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
