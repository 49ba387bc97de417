"""Pictures: a run's learning curves and speed, and a corpus's lengths against its buckets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import atomic_path
from lmbucket.rounding import ceil_div

History = Sequence[Mapping[str, Any]]
Series = dict[str, list[tuple[int, float]]]
_COLUMNS = 2
_FORMATS = ("png", "svg", "pdf")
_MARK = "Lengths and buckets, by lmbucket"


def _panels(history: History) -> dict[str, tuple[Series, Series]]:
    """Returns for each source its training losses and its validation loss."""
    panels: dict[str, tuple[Series, Series]] = {}
    for record in history:
        for source, metrics in record.get("valid", {}).items():
            _, validation = panels.setdefault(source, ({}, {}))
            validation.setdefault("validation", []).append((record["step"], metrics["loss"]))
    for record in history:
        if record["kind"] != "steps":
            continue
        for name, loss in record["train"].items():
            source, _, kind = name.rpartition("/")
            source = source or next(iter(panels), "text")  # a lone stream has no name
            label = f"training, {kind.replace('_', ' ')}"
            training, _ = panels.setdefault(source, ({}, {}))
            training.setdefault(label, []).append((record["step"], loss))
    return panels


def curves_figure(history: History) -> Figure:
    panels = _panels(history)
    rows = ceil_div(len(panels) + 1, _COLUMNS)
    figure = Figure(figsize=(10, 3.4 * rows), layout="constrained")
    for number, (source, (train, valid)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, number, ylabel="loss")
        for label, points in {**train, **valid}.items():
            marker = "o" if label in valid or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, linewidth=1.3, label=label)
        axes.set_title(source, loc="left", parse_math=False)
        axes.legend(frameon=False)
    steps = [record for record in history if record["kind"] == "steps"]
    speeds = [record["tokens_per_second"] for record in steps]
    axes = figure.add_subplot(rows, _COLUMNS, len(panels) + 1, ylabel="tokens a second")
    axes.plot([record["step"] for record in steps], speeds, marker="o" if len(steps) == 1 else "")
    axes.set_title("speed", loc="left")
    axes.set_ylim(0, 1.1 * max(speeds, default=1))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in figure.axes:
        axes.set(xlabel="step", xlim=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def length_figure(summary: Mapping[str, Any]) -> Figure:
    """Draws a `SentenceStream.summary()`. It needs no display, and leaves pyplot's state alone."""
    width = summary["length_histogram"]["width"]
    counts = summary["length_histogram"]["counts"]
    buckets = summary["buckets"]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    # Halves, so that a bar stands over its length and a line just after its bucket's last.
    edges = np.arange(len(counts) + 1) * width - 0.5
    axes.stairs(counts, edges, fill=True, color="#4477aa", label="sentences")
    axes.vlines(
        np.add(buckets, 0.5),
        0,
        1,
        transform=axes.get_xaxis_transform(),
        colors="#cc6633",
        linestyles="dashed",
        linewidths=0.9,
        label="bucket limits",
    )
    name = "1 bucket" if len(buckets) == 1 else f"{len(buckets):,} buckets"
    axes.set_title(f"{name}, {summary['padding_share']:.1%} padding", loc="left")
    axes.set(xlabel="length in tokens, with the end-of-sentence", ylabel="sentences", xlim=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def picture_format(path: str | Path) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise LmbucketError(f"cannot draw {path}: end its name in .png, .svg or .pdf")
    return suffix


def require_replaceable(path: str | Path) -> None:
    """Refuses a path that holds anything but a plot of ours, which says so in its metadata."""
    if Path(path).exists() and not (
        Path(path).is_file() and _MARK.encode() in Path(path).read_bytes()
    ):
        raise LmbucketError(
            f"{path} exists, and is no plot of lengths; choose another --plot, or give --force"
        )


def save_length_plot(summary: Mapping[str, Any], path: str | Path) -> None:
    with atomic_path(path) as partial:
        length_figure(summary).savefig(
            partial, format=picture_format(path), dpi=130, metadata={"Title": _MARK}
        )
