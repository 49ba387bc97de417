"""Training speed and memory on Penn Treebank, in steady state: batch 32, SGD, the full softmax."""

import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import harness, workload

PTB_WORDS = 10_001
MODELS: dict[str, dict[str, Any]] = {
    "lstm-200": {"model": "lstm", "hidden": 200},
    "gru-200": {"model": "gru", "hidden": 200},
    "lstm-650": {"model": "lstm", "hidden": 650},
    "awd-600": {"model": "awd_lstm_lm_600"},
}
PEAK = "peak"


def steps(**options: Any) -> Iterator[int]:
    """The tokens of the training loop's own steps, with its prefetching, for any settings."""
    from lmbucket.training.language.settings import TrainSettings
    from lmbucket.training.language.speed import step_tokens, timed_loop
    from lmbucket.training.loop import stream_turns
    from lmbucket.training.resolution import resolve_settings

    loop, job = timed_loop(resolve_settings(TrainSettings, options))
    yield from step_tokens(loop, stream_turns(job.stream))


def time_steps(batches: int, **options: Any) -> dict[str, float]:
    began, taken = time.perf_counter(), steps(**options)
    next(taken)
    return {"start": time.perf_counter() - began, **workload.tokens_per_second(taken, int, batches)}


def ours(corpora: str, **options: Any) -> Iterator[int]:
    plain = {"layers": 2, "tie": False, "dropout": 0.0} if "hidden" in options else {}
    return steps(train=str(Path(corpora, "ptb.train.txt")), optimizer="sgd", **plain, **options)


def flops_a_token(model: str, hidden: int | None = None) -> int:
    """Two for a multiply-add, and two products backward for each one forward."""
    widths = [hidden] * 3 if hidden else [200, 600, 600, 200]
    body = sum((below + width) * width for below, width in pairwise(widths))
    return 6 * ((3 if model == "gru" else 4) * body + widths[-1] * PTB_WORDS)


def contestants(name: str, corpora: str) -> dict[str, harness.Contestant]:
    options = {"corpora": corpora, **MODELS[name]}
    found = {
        "lmbucket": ("benchmarks.training:ours", options),
        PEAK: ("benchmarks.peak:flops", {}),
        "PyTorch": ("benchmarks.peers.pytorch_lm:training", options),
        "PyTorch, oneDNN output layer": (
            "benchmarks.peers.pytorch_lm:training",
            {**options, "onednn": True},
        ),
    }
    if "hidden" in options:
        found["mx.mod.BucketingModule"] = "benchmarks.peers.mxnet_lm:bucketing_module", options
    return found


def main() -> None:
    parser = harness.parser(__doc__, rounds=15)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments, rows = parser.parse_args(), []
    for model in arguments.models:
        figures = harness.steady_rates(contestants(model, arguments.corpora), arguments.rounds)
        peak, lead = figures.pop(PEAK)["rate"], figures["lmbucket"]["rate"]
        for name, own in figures.items():
            share = f"{own['rate'] * flops_a_token(**MODELS[model]) / peak:.0%} of {peak / 1e9:.0f}"
            speed = f"{own['rate']:,.0f}", f"{lead / own['rate']:.2f}x"
            rows.append([model, name, *speed, share, f"{own['peak_mb']:,.0f}"])
    header = ["Model", "Run by", "Tokens/s", "Our lead", "Share of the peak GFLOP/s", "Peak MB"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
