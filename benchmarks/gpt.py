"""A decoder beside transformers, CTranslate2 and llama.cpp: scoring, generating and training."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.gpt_work import (
    BATCH_SIZE,
    MODELS,
    NEW_TOKENS,
    RATE,
    WEIGHT_BYTES,
    prompts,
    sentences,
)
from benchmarks.training import steps

TRANSFORMERS, CTRANSLATE2 = "benchmarks.peers.transformers_gpt", "benchmarks.peers.ctranslate2_gpt"
LLAMA_CPP = "benchmarks.peers.llama_cpp_gpt"
WORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "scoring": ("scoring", {}),
    "generating-1": ("generating", {"count": 1}),
    "generating-16": ("generating", {"count": 16}),
    "training": ("training", {"layers": 4, "hidden": 256}),
    "fine-tuning": ("fine_tuning", {}),
}
MEMORY = "memory"


def surprisals(scores: list[Any]) -> list[float]:
    return [surprisal for score in scores for _, surprisal in score.per_token]


def scoring(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    from lmbucket import load_model

    loaded, texts = load_model(f"hf:{MODELS[model]}", **options), sentences(corpora)
    np.save(answers, surprisals(loaded.score(texts, per_token=True)))
    while scores := loaded.score(texts):
        yield sum(score.tokens for score in scores)


def generating(corpora: str, answers: str, model: str, count: int, **options: Any) -> Iterator[int]:
    from lmbucket import load_model

    loaded, given = load_model(f"hf:{MODELS[model]}", **options), prompts(corpora, model, count)
    lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
    while texts := loaded.generate(given, temperature=0, **lengths):
        np.save(answers, texts)
        yield count * NEW_TOKENS


def fine_tuning(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    text, start = str(Path(corpora, "ptb.valid.txt")), f"hf:{MODELS[model]}"
    return steps(train=text, init=start, batch_size=BATCH_SIZE, lr=RATE, **options)


def training(corpora: str, answers: str, **options: Any) -> Iterator[int]:
    return steps(train=str(Path(corpora, "ptb.train.txt")), model="gpt", **options)


def contestants(work: str, corpora: str, folder: str, model: str) -> dict[str, harness.Contestant]:
    function, options = WORKS[work]
    found: dict[str, tuple[str, dict[str, Any]]] = {
        "lmbucket": (f"benchmarks.gpt:{function}", {}),
        "transformers": (f"{TRANSFORMERS}:{function}", {"onednn": False}),
        "transformers, oneDNN": (f"{TRANSFORMERS}:{function}", {"onednn": True}),
    }
    if work != "training":
        options = {**options, "model": model}
    if work not in ("training", "fine-tuning"):
        harness.isolated(f"{TRANSFORMERS}:convert_to_ctranslate2", model=model, out=f"{folder}/ct2")
        for name, mkl in (("CTranslate2, oneDNN", False), ("CTranslate2, MKL", True)):
            found[name] = f"{CTRANSLATE2}:{function}", {"folder": f"{folder}/ct2", "mkl": mkl}
        harness.isolated(f"{LLAMA_CPP}:write_ggufs", model=model, folder=folder)
        found["llama.cpp"] = f"{LLAMA_CPP}:{function}", {"folder": folder}
    for name, (_, own) in found.items():
        own |= {"corpora": corpora, "answers": f"{folder}/{name}.npy", **options}
    return {**found, MEMORY: ("benchmarks.peak:bandwidth", {})}


def _difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.dtype.kind == "U":
        return f"{(ours != theirs).sum()} texts"
    return f"{np.abs(ours - theirs).max():.1e}"


def first_score(model: str) -> str:
    command = [sys.executable, "-m", "lmbucket", "score", f"hf:{MODELS[model]}"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Hello world!\n")
        process.stdin.flush()
        process.stdout.readline()
        seconds, status = (
            time.perf_counter() - began,
            Path(f"/proc/{process.pid}/status").read_text(),
        )
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    return f"From the command to the first score: {seconds:.1f} s, at a peak of {peak:,.0f} MB"


def main() -> None:
    parser = harness.parser(__doc__, rounds=4)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    arguments, rows = parser.parse_args(), []
    for work in arguments.works:
        with tempfile.TemporaryDirectory() as folder:
            figures = harness.steady_rates(
                contestants(work, arguments.corpora, folder, arguments.model), arguments.rounds
            )
            answers = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
        bandwidth, ours = figures.pop(MEMORY)["rate"], figures["lmbucket"]["rate"]
        for name, own in figures.items():
            gap = _difference(answers[name], answers["transformers"]) if answers else ""
            speed = f"{own['rate']:,.1f}", f"{ours / own['rate']:.2f}x"
            rows.append([work, name, *speed, f"{own['peak_mb']:,.0f}", gap])
        if count := WORKS[work][1].get("count"):
            share = ours / count * WEIGHT_BYTES[arguments.model] / bandwidth
            print(f"{work}: weights are read at {share:.0%} of {bandwidth / 1e9:.1f} GB/s")
    harness.print_table(["Work", "Run by", "Tokens/s", "Our lead", "Peak MB", "Differs by"], rows)
    print(f"\n{first_score(arguments.model)}")


if __name__ == "__main__":
    main()
