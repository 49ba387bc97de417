"""Run as a new process: load the states in a folder, and write down what follows each."""

import json
import sys
from itertools import islice
from pathlib import Path

import lmbucket  # noqa: F401  (on a current NumPy, MXNet imports only after it)
from tests.contracts.subjects import Run, subjects


def remainders(subject, states):
    """For each state, the events that follow, up to the place of the last state and one beyond."""
    return [
        list(islice(Run(subject).load(state).events(), len(states) - stop))
        for stop, state in enumerate(states)
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    states = json.loads((folder / "states.json").read_text())
    found = {name: remainders(own, states[name]) for name, own in subjects(folder).items()}
    (folder / "remainders.json").write_text(json.dumps(found))
