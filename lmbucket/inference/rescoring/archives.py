"""What Kaldi and ESPnet share: archives in text form, and hypotheses that carry their rank."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import all_unique, map_reduce

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import Block, Hypothesis, Id, checked_score, some_ids
from lmbucket.text.lines import Line, file_lines

Archive = dict[str, Line]  # by key, the rest of each line
_TENSOR = re.compile(r"tensor\(\[?([^,)\]]+).*\)")


class RankedEntry(NamedTuple):
    job: Path
    utterance: Id
    rank: int
    hypothesis: Hypothesis
    place: str


def read_archive(lines: Iterable[Line]) -> Archive:
    """Returns the lines by their first word, each with the rest of its text."""
    archive: Archive = {}
    for line in lines:
        if words := line.text.split(None, 1):
            key = words[0]
            if key in archive:
                raise LmbucketError(
                    f"{line.place}: {key} is also on line {archive[key].number}; remove one"
                )
            archive[key] = line._replace(text="".join(words[1:]).strip())
    return archive


def numbers_for(texts: Archive, path: Path, encoding: str | None) -> Iterator[float]:
    """Yields the number that belongs to each text, from the archive at `path`."""
    numbers = read_archive(file_lines(path, encoding))
    if missing := [key for key in texts if key not in numbers]:
        raise LmbucketError(
            f"{texts[missing[0]].place}: {path} has no line `ID NUMBER` for {some_ids(missing)}; "
            "do the files belong together?"
        )
    if extra := [key for key in numbers if key not in texts]:
        raise LmbucketError(
            f"{numbers[extra[0]].place}: there is no text for {some_ids(extra)}; do the files "
            "belong together?"
        )
    for key in texts:
        line = numbers[key]
        tensor = _TENSOR.fullmatch(line.text)
        yield checked_score(tensor[1] if tensor else line.text, line.place)


def ranked_blocks(entries: Sequence[RankedEntry]) -> Iterator[Block]:
    """Yields each utterance's hypotheses by rank.

    While no utterance has a rank twice, the jobs hold one decode, however it was cut. Otherwise
    each job's lists stay apart.
    """
    if all_unique((entry.utterance, entry.rank) for entry in entries):
        groups = list(map_reduce(entries, lambda entry: entry.utterance).values())
    else:
        groups = list(map_reduce(entries, lambda entry: (entry.job, entry.utterance)).values())
    for group in groups:
        group.sort(key=lambda entry: entry.rank)
        yield Block(group[0].utterance, group[0].place, [entry.hypothesis for entry in group])
