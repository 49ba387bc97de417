"""One spelling for text that looks the same."""

import re
import unicodedata
from itertools import groupby

import regex

# unicodedata orders a run of combining marks in quadratic time, so long runs are ordered first.
_LONG_RUN = 256
_MANY_MARKS = regex.compile(rf"(?<!\p{{M}})\p{{M}}{{{_LONG_RUN},}}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _in_canonical_order(run: regex.Match) -> str:
    marks = "".join(unicodedata.normalize("NFD", mark) for mark in run[0])
    # A mark of class 0 keeps its place, and no other moves past it.
    groups = groupby(marks, lambda mark: unicodedata.combining(mark) == 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)


def has_half_surrogate(text: str) -> bool:
    """Returns whether it holds a lone surrogate, as a Python or JSON string can and no file can."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def normalise(text: str) -> str:
    if text.isascii():
        return text
    if len(text) >= _LONG_RUN:
        if unicodedata.is_normalized("NFC", text):  # it stops at the first marks out of order
            return text
        text = _MANY_MARKS.sub(_in_canonical_order, text)
    return unicodedata.normalize("NFC", text)


def clean(text: str) -> str:
    """Returns the text in NFC, with one plain space between words."""
    return " ".join(normalise(text).split())
