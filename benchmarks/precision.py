"""Each precision's speed beside the peers in theirs, and how far its scores are from float32's."""

import os
import pkgutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import encoder_work, encoders, gpt, harness, own_block, training
from benchmarks.gpt_work import MODELS
from lmbucket.kernels.native import library, uses_amx

Contestants = dict[str, harness.Contestant]
TRAINING = ("lstm-200", "lstm-650", "own-block", "gpt", "bert")
OURS = ("lmbucket", "BucketingModule")
SCORING = ("scoring", "pll", "generating-1")


def in_float32(work: str, corpora: str, folder: str, model: str) -> Contestants:
    """As the work's own benchmark sets them up."""
    if work in ("bert", "pll"):
        return encoders.contestants("4x256" if work == "bert" else work, corpora, folder)
    if work in training.MODELS:
        return training.contestants(work, corpora)
    if work == "own-block":
        return own_block.contestants(corpora)
    return gpt.contestants("training" if work == "gpt" else work, corpora, folder, model)


def other_precisions(name: str, work: str) -> list[str]:
    """Those that a contestant offers for the work, on this CPU."""
    bf16 = ["bf16"] if library().runs_bf16() else []
    if name in OURS:
        return [*bf16, "int16", "int8"] if work in SCORING else [*bf16, "int16"]
    if name in ("PyTorch", "transformers"):  # which take oneDNN for bf16 by themselves
        return bf16
    if name == "llama.cpp":  # its int8 is Q8_0
        return ["float16", "int8"]
    if name == "CTranslate2, MKL":  # elsewhere, its integers are several times slower than floats
        return ["int16", "int8"] if "GenuineIntel" in Path("/proc/cpuinfo").read_text() else []
    return ["int8"] if name == "CTranslate2, oneDNN" else []


def newest_instructions() -> str | None:
    """int16 is also timed without these, as an older CPU would run it."""
    if uses_amx():
        return "AMX"
    return "VNNI" if library().use_vnni(True) else None


def without(instructions: str, function: str, **options: Any) -> Iterator[int]:
    os.environ["LMBUCKET_AMX"] = "0"
    library().use_vnni(instructions != "VNNI")
    return pkgutil.resolve_name(function)(**options)


def _own_files(options: Mapping[str, Any], folder: str, label: str) -> dict[str, str]:
    return {key: f"{folder}/{label}.npy" for key in ("answers", "scores") if key in options}


def contestants(work: str, corpora: str, folder: str, model: str) -> Contestants:
    wanted = (*OURS, "PyTorch", "transformers", "CTranslate2", "llama.cpp")
    variants: Contestants = {}
    for name, (function, options) in in_float32(work, corpora, folder, model).items():
        if not name.startswith(wanted):
            continue
        for precision in ("float32", *other_precisions(name, work)):
            label = f"{name}, {precision}"
            files = _own_files(options, folder, label)
            variants[label] = function, {**options, **files, "precision": precision}
        if name in OURS and (instructions := newest_instructions()):
            label = f"{name}, int16 without {instructions}"
            own = {**options, **_own_files(options, folder, label), "precision": "int16"}
            own |= {"instructions": instructions, "function": function}
            variants[label] = "benchmarks.precision:without", own
    return variants


def token_error(folder: str, name: str) -> str:
    exact = np.load(Path(folder, "transformers, float32.npy"))
    return f"{np.abs(np.load(Path(folder, f'{name}.npy')) - exact).mean():.1e}"


def pseudo_likelihood_errors(corpora: str) -> list[list[Any]]:
    from lmbucket import load_model

    def surprisals(precision: Any) -> np.ndarray:
        model = load_model(f"hf:{encoder_work.BERT}", precision=precision)
        texts = encoder_work.sentences(corpora, 12)
        return np.array(gpt.surprisals(model.score(texts, pll="original", per_token=True)))

    exact = surprisals("float32")
    return [
        [precision, len(exact), f"{np.abs(surprisals(precision) - exact).mean():.1e}"]
        for precision in other_precisions("lmbucket", "pll")
    ]


def main() -> None:
    parser = harness.parser(__doc__, rounds=10)
    works = [*TRAINING, *SCORING]
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument(
        "--model", choices=MODELS, default="distilgpt2", help="that scores and generates"
    )
    arguments = parser.parse_args()
    for work in arguments.works:
        with tempfile.TemporaryDirectory() as folder:
            runners = contestants(work, arguments.corpora, folder, arguments.model)
            figures = harness.steady_rates(runners, arguments.rounds, warm_up=3)
            errors = {name: token_error(folder, name) for name in figures if work == "scoring"}
        base, rows = next(iter(figures.values()))["rate"], []
        for name, figure in figures.items():
            speed = f"{figure['rate']:,.1f}", f"{figure['rate'] / base:.2f}x"
            rows.append([work, name, *speed, f"{figure['peak_mb']:,.0f}", errors.get(name, "")])
        header = ["Work", "Run by", "Tokens/s", "Over our float32", "Peak MB", "Nats a token"]
        harness.print_table(header, rows)
    if "pll" in arguments.works:
        header = ["Pseudo-likelihoods in", "Tokens", "Nats a token"]
        harness.print_table(header, pseudo_likelihood_errors(arguments.corpora))


if __name__ == "__main__":
    main()
