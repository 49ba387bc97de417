"""Learning curves and speed, drawn from a run's history."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

History = Sequence[Mapping[str, Any]]
Series = dict[str, list[tuple[int, float]]]
_COLUMNS = 2


def _panels(history: History) -> dict[str, tuple[Series, Series]]:
    """For each source, its training losses and its validation loss."""
    panels: dict[str, tuple[Series, Series]] = {}
    for record in history:
        for source, metrics in record.get("valid", {}).items():
            points = panels.setdefault(source, ({}, {}))[1].setdefault("validation", [])
            points.append((record["step"], metrics["loss"]))
    for record in history:
        for name, loss in record["train"].items() if record["kind"] == "steps" else ():
            source, _, kind = name.rpartition("/")
            source = source or next(iter(panels), "text")  # a lone stream has no name
            label = f"training, {kind.replace('_', ' ')}"
            points = panels.setdefault(source, ({}, {}))[0].setdefault(label, [])
            points.append((record["step"], loss))
    return panels


def curves_figure(history: History) -> Figure:
    panels = _panels(history)
    rows = -(-(len(panels) + 1) // _COLUMNS)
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
    axes.plot([record["step"] for record in steps], speeds, marker="o" * (len(steps) == 1))
    axes.set_title("speed", loc="left")
    axes.set_ylim(0, 1.1 * max(speeds, default=1))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in figure.axes:
        axes.set(xlabel="step", xlim=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
