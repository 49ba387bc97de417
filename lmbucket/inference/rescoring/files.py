"""The files of a folder of lists or references, in the order of their jobs."""

import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path

from lmbucket.text.lines import Line
from lmbucket.text.sources import data_files

_FIRST_LINES = 300  # fairseq's log comes before its lists


def job_order(path: Path) -> list[list[int | str]]:
    """Returns a key that sorts job 2 before job 10."""
    split_names = (re.split("([0-9]+)", name) for name in path.parts)
    return [
        [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
        for pieces in split_names
    ]


def job_files(source: str | Path) -> list[Path]:
    return sorted(data_files(source), key=job_order)


def first_lines(lines: Iterator[Line]) -> tuple[list[str], Iterator[Line]]:
    """Looks ahead in a file, for telling its format.

    It returns the starts of the first lines that are not blank, and all the lines from the first of
    those on.
    """
    for first in lines:
        if first.text.strip():
            ahead, lines = tee(chain([first], lines))
            texts = (line.text.strip()[:1000] for line in islice(ahead, _FIRST_LINES))
            return [text for text in texts if text], lines
    return [], lines
