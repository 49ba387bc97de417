import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lmbucket import load_tokenizer
from lmbucket.files.tensors import read_tensors

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "data" / "samples"
TRAIN, VALID, TEST = (SAMPLES / f"{split}.txt" for split in ("train", "valid", "test"))
TINY = {"train": TRAIN, "valid": VALID, "hidden": 12, "batch_size": 25, "epochs": 2}


def flags(**settings):
    named = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    return [str(word) for name, value in named.items() for word in (name, value)]


def last_state(folder):
    """Every array of the newest checkpoint."""
    return read_tensors(max(folder.glob("checkpoints/step-*")))[0]


def assert_same_run(folder, other, tolerance=0.0):
    for read in (last_state, lambda each: read_tensors(each / "weights.safetensors")[0]):
        found, expected = read(folder), read(other)
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance, err_msg=name)
    # These start at zero, or at one, and two runs that had not moved would agree about anything.
    moved = [
        abs(array).max()
        for name, array in expected.items()
        if name.endswith(("2h_bias", "mix.bias"))
    ] or [abs(expected["last_norm.gamma"] - 1).max()]
    assert max(moved) > 10 * tolerance + 1e-6


def unigram_perplexity(folder, training, held_out):
    """Of add-one word counts, which is about where a fresh model starts."""
    tokenizer = load_tokenizer(folder)

    def targets(path):
        lines = filter(str.strip, path.read_text().splitlines())
        ending = tokenizer.vocabulary.eos_id
        return np.concatenate([[*ids, ending] for ids in tokenizer.encode_batch(list(lines))])

    counts = 1 + np.bincount(targets(training), minlength=len(tokenizer.vocabulary))
    return np.exp(-np.log(counts / counts.sum())[targets(held_out)].mean())


def records(folder, kind):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@contextmanager
def running(env=None, **settings):
    command = [sys.executable, "-m", "lmbucket", "train", "--json", *flags(**settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def wait_for_checkpoint(folder):
    wait_until(lambda: any(folder.glob("checkpoints/step-*")))


def write_mix(path, sampler, weights=("", "")):
    tables = zip(("stories", "notes"), (TRAIN, SAMPLES / "documents.txt"), weights, strict=True)
    path.write_text(
        f'sampler = "{sampler}"\nhidden = 12\nbatch-size = 16\nepochs = 2\n'
        + "".join(f'[corpora.{n}]\ntrain = "{p}"\nvalid = "{p}"\n{w}\n' for n, p, w in tables)
    )
    return path
