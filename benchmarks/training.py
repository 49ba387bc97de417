"""Training speed and memory on Penn Treebank: 2 layers, untied, batch 32, SGD, no dropout."""

import time
from pathlib import Path
from typing import Any

from benchmarks import harness, sgemm, workload

PTB_WORDS = 10_001
CONTESTANTS = {
    "lmbucket": "benchmarks.training:ours",
    "PyTorch, allocator tuned": "benchmarks.peers.pytorch_lm:training",
    "PyTorch, as installed": "benchmarks.peers.pytorch_lm:training_as_installed",
    "mx.mod.BucketingModule": "benchmarks.peers.mxnet_lm:bucketing_module",
    "Gluon, StandardRNN": "benchmarks.peers.mxnet_lm:gluon",
}


def time_steps(batches: int, **options: Any) -> dict[str, float]:
    """The training loop's own steps and prefetching, for any settings of `train`."""
    began = time.perf_counter()
    from lmbucket.backend import mx
    from lmbucket.batching.prefetch import prefetch
    from lmbucket.training.language_job import language_job
    from lmbucket.training.language_settings import TrainSettings
    from lmbucket.training.learner import Learner
    from lmbucket.training.team import Team

    settings = TrainSettings(**options)
    job = language_job(settings, [mx.cpu()])
    learner = Learner(job.task, settings, Team([mx.cpu()]))

    def step(batch: Any) -> int:
        learner.step([batch], job.stream.position, settings.resolved("lr") / 10)
        return job.task.tokens(batch)

    source = prefetch(job.stream)
    step(next(source))
    return {
        "start": time.perf_counter() - began,
        **workload.tokens_per_second(source, step, batches),
    }


def ours(corpora: str, width: int, batches: int) -> dict[str, float]:
    text = str(Path(corpora, "ptb.train.txt"))
    model = {"hidden": width, "layers": 2, "tie": False, "dropout": 0.0}
    return time_steps(batches, train=text, optimizer="sgd", **model)


def draw(results: dict[int, dict[str, dict[str, float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (width, figures) in zip(panels, results.items(), strict=True):
        names = list(CONTESTANTS)[::-1]
        colours = ["#4477aa" if name == "lmbucket" else "#bbbbbb" for name in names]
        bars = axes.barh(names, [figures[n]["tokens_per_second"] for n in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", label_type="center")
        limit = figures["sgemm"]["flops"] / sgemm.training_flops(width, 2, PTB_WORDS)
        axes.axvline(limit, color="#cc6633", linestyle="dashed", label="sgemm limit")
        axes.set(title=f"2 x {width} LSTM", xlabel="real tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].legend(loc="lower right", framealpha=1)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[200, 650])
    parser.add_argument("--batches", type=int, default=60, help="at width 200; fewer when wider")
    parser.add_argument("--chart", help="a picture file to draw the result in")
    arguments = parser.parse_args()
    results, rows = {}, []
    for width in arguments.widths:
        figures = results[width] = harness.in_turn(
            {"sgemm": "benchmarks.sgemm:rate", **CONTESTANTS},
            arguments.rounds,
            corpora=arguments.corpora,
            width=width,
            batches=arguments.batches * 200 // width,
        )
        peak, lead = figures["sgemm"]["flops"], figures["lmbucket"]["tokens_per_second"]
        for name in CONTESTANTS:
            speed = figures[name]["tokens_per_second"]
            share = speed * sgemm.training_flops(width, 2, PTB_WORDS) / peak
            cells = f"{speed:,.0f}", f"{lead / speed:.2f}x", f"{share:.0%} of {peak / 1e9:.0f}"
            rows.append([f"2 x {width}", name, *cells, f"{figures[name]['peak_mb']:,.0f}"])
    header = ["Model", "Run by", "Tokens/s", "Our lead", "Share of sgemm GFLOP/s", "Peak MB"]
    harness.print_table(header, rows)
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
