"""Results to standard output. A user's text stays text there: no control code, cell or formula."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from lmbucket.reports.progress import format_value

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def visible(text: str) -> str:
    """Returns the text on one line, with control characters written as Python would."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def visible_lines(text: str) -> str:
    return "\n".join(map(visible, text.split("\n")))


def cell(text: str) -> str:
    """Returns the text as a column between tabs.

    A leading space keeps a spreadsheet from seeing a formula.
    """
    text = visible(" ".join(text.split()))
    if text.startswith('"'):
        return '"{}"'.format(text.replace('"', '""'))
    return f" {text}" if text.startswith(("=", "+", "-", "@")) else text


def figures_cell(figures: Iterable[tuple[str, float]]) -> str:
    """Returns one column that holds each token or word with its figure."""
    return cell(" ".join(f"{name}:{figure:.3f}" for name, figure in figures))


def print_record(text: str, flush: bool = False) -> None:
    """Prints the text exactly as it is, unless a terminal would obey it."""
    print(visible_lines(text) if sys.stdout.isatty() else text, flush=flush)


def visible_json(written: str) -> str:
    """Returns the same JSON, with nothing left in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", written)


def print_json(result: Any, flush: bool = False) -> None:
    print(visible_json(msgspec.json.encode(result).decode()), flush=flush)


def print_lines(name: str, items: Iterable[object], as_json: bool) -> None:
    """Prints one item a line, or a JSON object with the list under `name`."""
    lines = list(map(str, items))
    if as_json:
        print_json({name: lines})
    else:
        print("\n".join(map(visible, lines)))


def print_result(result: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    """Prints one JSON object, or a line for each field."""
    if as_json:
        print_json(result)
        return
    width = max(map(len, result), default=0)
    for name, value in result.items():
        label = f"{indent}{name.replace('_', ' '):<{width}}"
        if isinstance(value, Mapping):
            if value:
                print(visible(f"{indent}{name}"))
            print_result(value, as_json=False, indent=indent + "  ")
        elif value not in (None, []):
            print(visible(f"{label}  {format_value(value)}"))
