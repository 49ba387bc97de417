"""Kills training on all cores at random moments, and compares the end with an unbroken run's."""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import harness
from lmbucket.files.tensors import read_tensors

SAMPLES = Path(__file__).parent.parent / "data" / "samples"
TEXTS = {split: str(SAMPLES / f"{split}.txt") for split in ("train", "valid")}
_FLAGS = [f"--{split}={path}" for split, path in TEXTS.items()]
_FLAGS += ["--layers=2", "--batch-size=8", "--checkpoint-every=3"]
# Python's arguments for each, before --epochs and --out. All have dropout.
MODELS = {
    "lstm": ["-m", "lmbucket", "train", "--hidden=96", *_FLAGS],
    "gpt": ["-m", "lmbucket", "train", "--model=gpt", "--hidden=64", *_FLAGS],
    "bert": ["-m", "lmbucket", "pretrain", "--units=64", *_FLAGS],
    "own-block": ["-m", "benchmarks.faults_block"],
}
EPOCHS_A_KILL = 3


def _start(out: Path, model: str, kills: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, *MODELS[model], f"--epochs={EPOCHS_A_KILL * kills}", f"--out={out}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=harness.environment(), **quiet)


def _finish(out: Path, model: str, kills: int) -> list[dict[str, bytes]]:
    """The best weights, and all of the last checkpoint: weights, optimizer and best so far."""
    process = _start(out, model, kills)
    complaint = process.communicate()[1].decode()
    if process.returncode:
        raise RuntimeError(complaint)
    files = out / "weights.safetensors", max(out.glob("checkpoints/step-*"))
    return [{name: a.tobytes() for name, a in read_tensors(file)[0].items()} for file in files]


def _wait_for(process: subprocess.Popen[bytes], happened: Callable[[], bool]) -> None:
    while not happened():
        if process.poll() is not None:
            raise RuntimeError(f"training ended before its kill: {process.communicate()[1]!r}")
        time.sleep(0.0002)


def _kill_once(out: Path, model: str, kills: int, moment: str, chance: random.Random) -> bool:
    """Whether the kill fell inside a save, which leaves a partial file."""
    before = set(out.glob("checkpoints/step-*"))
    with _start(out, model, kills) as process:

        def saving() -> bool:
            return any(out.rglob(f".*.{process.pid}.partial"))

        try:
            if moment != "start":
                _wait_for(process, lambda: bool(set(out.glob("checkpoints/step-*")) - before))
            time.sleep(chance.uniform(0, 1.5 if moment == "start" else 0.06))
            if moment == "save":
                _wait_for(process, saving)
        finally:
            process.kill()
    return saving()


def fault_run(folder: Path, model: str, kills: int, seed: int = 0) -> dict[str, object]:
    chance, moments = random.Random(seed), ("save", "step", "save", "step", "start")
    inside = sum(
        _kill_once(folder / "killed", model, kills, moments[kill % len(moments)], chance)
        for kill in range(kills)
    )
    same = _finish(folder / "killed", model, kills) == _finish(folder / "unbroken", model, kills)
    return {"model": model, "kills": kills, "inside a save": inside, "same bit for bit": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        results = [fault_run(Path(folder, m), m, arguments.kills) for m in arguments.models]
    harness.print_table(list(results[0]), [list(result.values()) for result in results])
    sys.exit(not all(result["same bit for bit"] for result in results))


if __name__ == "__main__":
    main()
