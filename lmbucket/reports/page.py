"""The page that a run leaves behind: one file, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lmbucket.files.atomic import write_atomically
from lmbucket.reports.figures import History, curves_figure, length_figure
from lmbucket.reports.progress import format_value
from lmbucket.tokenization.vocabulary import Vocabulary

Tables = Mapping[str, Mapping[str, Any]]
REPORT = "report.html"
CURVES = "curves.png"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
td, th { padding: .15rem .9rem; border-bottom: 1px solid #eee; text-align: right }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% }
"""
_RULES = {
    "sentence": "Each sentence starts from a fresh state, and is scored on its tokens and its end.",
    "stream": "The text is read as one stream, with the state carried from sentence to sentence.",
}


def _row(cells: Iterable[Any], tag: str) -> str:
    html = "".join(f"<{tag}>{escape(format_value(cell))}</{tag}>" for cell in cells)
    return f"<tr>{html}</tr>"


def _table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> str:
    head = _row(header, "th") if header else ""
    body = "".join(_row(row, "td") for row in rows)
    return f"<table>{head}{body}</table>"


def _side_by_side(columns: Tables) -> str:
    """Returns a table with a column for each mapping, and a row for each of their plain fields."""
    names = dict.fromkeys(
        name
        for column in columns.values()
        for name, cell in column.items()
        if not isinstance(cell, list | dict)
    )
    rows = [
        [name.replace("_", " "), *(column.get(name) for column in columns.values())]
        for name in names
    ]
    return _table(rows, ["", *columns] if any(columns) else ())


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _quality(result: Mapping[str, Any], vocabulary: Vocabulary | None) -> str:
    measured = {
        f"{source} ({split})": metrics
        for key, split in (("valid", "validation"), ("test", "test"))
        for source, metrics in result[key].items()
    }
    if not measured:
        return "<p>Nothing was held out for validation, so the model is the last one.</p>"
    terms = f"Measured on the model of step {result['best_step']:,}, the best on validation."
    if "context" in result:
        terms += (
            " Perplexity is exp(nll / tokens), without padding and with unknown words as one "
            f"token. {_RULES[result['context']]}"
        )
    if vocabulary is not None:
        terms += f" The vocabulary has {len(vocabulary):,} entries and hash {vocabulary.digest}."
    return f"{_side_by_side(measured)}<p>{escape(terms)}</p>"


def _data(data: Tables) -> str:
    parts = [_side_by_side(data)]
    for name, summary in data.items():
        if "length_histogram" in summary:
            picture = _image(_png(length_figure(summary)), "Lengths against buckets")
            parts.append(f"<h3>Lengths and buckets: {escape(name)}</h3>{picture}")
    return "".join(parts)


def write_report(
    folder: Path,
    result: Mapping[str, Any],
    history: History,
    data: Tables,
    vocabulary: Vocabulary | None,
    write_samples: Callable[[], list[str]],
    tables: Tables,
) -> None:
    curves = _png(curves_figure(history))
    write_atomically(folder / CURVES, curves)
    drawn = result.get("batches_drawn", {})
    shares = [(name, count, count / sum(drawn.values())) for name, count in drawn.items()]
    unknown = [
        (name, f"{report['unknown_rate']:.2%}", report["unknown_words"])
        for name, report in result.get("texts", {}).items()
    ]
    unknown_header = ("text", "share of its tokens", "commonest")
    samples = "".join(f"<li>{escape(text)}</li>" for text in write_samples())
    sections = {
        "Quality": _quality(result, vocabulary),
        "Learning curves and speed": _image(curves, "Loss and speed by step")
        + _side_by_side({"": result}),
        "Tasks drawn": _table(shares, ("task", "batches", "share")) if shares else "",
        "Where the data went": _data(data) if data else "",
        "Unknown words": _table(unknown, unknown_header) if unknown else "",
        "Samples": f"<ul>{samples}</ul>" if samples else "",
    }
    for name, table in tables.items():
        sections[name] = _table(row for row in table.items() if row[1] not in (None, [], {}))
    title = escape(f"lmbucket run: {folder.absolute().name}")
    body = "".join(f"<h2>{name}</h2>\n{html}\n" for name, html in sections.items() if html)
    page = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
    write_atomically(folder / REPORT, page.encode(errors="replace"))
