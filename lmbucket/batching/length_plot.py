"""A picture of sentence lengths against buckets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from lmbucket.atomic import atomic_path
from lmbucket.errors import LmbucketError

_FORMATS = ("png", "svg", "pdf")


def length_figure(summary: Mapping[str, Any]) -> Figure:
    """From `SentenceStream.summary()`. Needs no display, and leaves pyplot's state alone."""
    width, counts = (summary["length_histogram"][key] for key in ("width", "counts"))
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


def save_length_plot(summary: Mapping[str, Any], path: str | Path) -> None:
    with atomic_path(path) as partial:
        length_figure(summary).savefig(partial, format=picture_format(path), dpi=130)
