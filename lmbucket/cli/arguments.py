"""Flags from a dataclass."""

import io
import re
from contextlib import redirect_stderr
from typing import TypeVar

import tyro

from lmbucket.errors import LmbucketError

T = TypeVar("T")


def _split_lists(argv: list[str]) -> list[str]:
    """Lets `--buckets 10,20` and `--buckets=10,20` stand for `--buckets 10 20`."""
    words = []
    in_list = False
    for word in argv:
        if word.startswith("--"):
            in_list = word.partition("=")[0] == "--buckets"
        words += word.replace(",", " ").replace("=", " ").split() if in_list else [word]
    return words


def _unboxed(box: str) -> str:
    """Returns tyro's complaint on one line, without its box and its colours."""
    lines = re.findall(r"│(.*)│", re.sub(r"\x1b\[[\d;]*m", "", box)) or [box]
    text = " ".join(" ".join(lines).replace("─", "").split())
    return text.partition("For full helptext")[0].rstrip(" .")


def parse(command: str, flags_class: type[T], argv: list[str]) -> T:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(flags_class, prog=f"lmbucket {command}", args=_split_lists(argv))
    except SystemExit as stop:
        # tyro draws a box around every complaint, those of a dataclass's own checks included.
        cause = stop.__context__
        while cause is not None:
            if isinstance(cause, LmbucketError):
                raise cause from None
            cause = cause.__context__
        if stop.code:
            raise LmbucketError(f"{_unboxed(complaint.getvalue())}; see --help") from None
        raise
