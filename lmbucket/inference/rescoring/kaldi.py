"""Kaldi's `nbest-to-linear`: an archive of texts, with archives of costs beside it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from more_itertools import all_unique

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.archives import (
    Archive,
    RankedEntry,
    numbers_for,
    ranked_blocks,
    read_archive,
)
from lmbucket.inference.rescoring.files import first_lines
from lmbucket.inference.rescoring.lists import Block, checked_hypothesis, checked_id
from lmbucket.inference.rescoring.moses import BAR
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.lines import Line, file_lines

_KEY = re.compile(r"(.+)-(\d{1,18})")
_ACOUSTIC_SCALE = 0.1
# The names that Kaldi's scripts give these files. Of several in one place, the first is meant.
_TEXTS = ("words_text", "text", "words")
_ACOUSTIC_COSTS = ("ac_cost", "acwt")
_LM_COSTS = ("lm_cost", "lmwt.withlm", "lmwt")
_ENDINGS = ("", ".txt", ".gz", ".txt.gz")


def is_kaldi(start: Sequence[str]) -> bool:
    """Returns whether a file that begins with these lines is Kaldi's text."""
    return BAR not in start[0] and _KEY.fullmatch(start[0].split()[0]) is not None


def _job_of(path: Path, names: Sequence[str]) -> str | None:
    """Returns what stands before one of these names: "nbest.1." for `nbest.1.text.gz`."""
    bare = path.name.removesuffix(".gz").removesuffix(".txt")
    for name in names:
        if bare.endswith(name):
            return bare.removesuffix(name)
    return None


def _beside(text: Path, names: Sequence[str]) -> Path | None:
    """Returns the file of one of these names that belongs with a text, if there is one.

    That may be `ac_cost`, `ac_cost.txt.gz`, or for `nbest.1.text`, `nbest.1.ac_cost`.
    """
    for job in (_job_of(text, _TEXTS) or "", f"{text.stem}.", ""):
        for name in names:
            for ending in _ENDINGS:
                path = text.with_name(job + name + ending)
                if path.is_file():
                    return path
    return None


def job_texts(files: Sequence[Path], encoding: str | None) -> list[Path]:
    """Returns each job's text in a folder that also holds costs, alignments and logs."""
    texts = []
    for path in files:
        if _job_of(path, _TEXTS) is not None and _beside(path, _TEXTS) == path:
            start, _ = first_lines(file_lines(path, encoding))
            if start and is_kaldi(start):
                texts.append(path)
    if not texts:
        return []
    jobs = {(text.parent, _job_of(text, _TEXTS)) for text in texts}
    used = {_beside(text, _ACOUSTIC_COSTS) for text in texts}
    for path in files:
        job = _job_of(path, _ACOUSTIC_COSTS)
        is_unclaimed = job is not None and (path.parent, job) not in jobs and path not in used
        if is_unclaimed and any(line.text.strip() for line in file_lines(path, encoding)):
            raise LmbucketError(
                f"{path} has no text beside it; add that job's words_text, with lines such as "
                "`utt-1 the words`"
            )
    return texts


def _named_costs(costs: Sequence[str]) -> dict[str, Path]:
    """Returns the files of --costs by name, the acoustic one first."""
    paths = [Path(cost) for cost in costs]

    def is_named(path: Path, names: Sequence[str]) -> bool:
        return any(name in path.name for name in names)

    acoustic = [path for path in paths if is_named(path, _ACOUSTIC_COSTS)]
    if not acoustic:  # then it is the first that is not named as a language model's
        acoustic = [path for path in paths if not is_named(path, _LM_COSTS)][:1]
    if len(acoustic) != 1 or not all_unique(path.name for path in paths):
        raise LmbucketError(
            f"--costs names {', '.join(map(str, paths))}; give one file of acoustic costs, such as "
            "ac_cost, and the other costs under different names"
        )
    return {path.name: path for path in acoustic + paths}


def _costs_beside(text: Line) -> dict[str, Path]:
    acoustic = _beside(text.path, _ACOUSTIC_COSTS)
    lm = _beside(text.path, _LM_COSTS)
    if not acoustic:
        raise LmbucketError(
            f"{text.place}: Kaldi's text needs its costs; put ac_cost and lm_cost beside it, or "
            "name them with --costs"
        )
    if not lm:
        raise LmbucketError(
            f"{text.place}: there is no lm_cost beside {acoustic}. It may be elsewhere (name both "
            f"with --costs), or the first pass may have had none (give --costs {acoustic})"
        )
    return {"ac_cost": acoustic, "lm_cost": lm}


def _require_words(texts: Archive, first: Line) -> None:
    words = "".join(line.text for line in texts.values()).replace(" ", "")
    if words.isdigit() and "words_text" not in first.path.name:
        raise LmbucketError(
            f"{first.place}: these may be words' numbers (turn them into text with int2sym.pl), "
            "or spoken digits (name the file words_text)"
        )


def _entries(texts: Archive, options: ListOptions) -> Iterator[RankedEntry]:
    first = next(iter(texts.values()))
    files = _named_costs(options.costs) if options.costs else _costs_beside(first)
    _require_words(texts, first)
    scale = _ACOUSTIC_SCALE if options.acoustic_scale is None else options.acoustic_scale
    columns = [list(numbers_for(texts, path, options.encoding)) for path in files.values()]
    for (key, line), *costs in zip(texts.items(), *columns, strict=True):
        parts = _KEY.fullmatch(key)
        if not parts:
            raise LmbucketError(
                f"{line.place}: {key!r:.60} is not UTTERANCE-N; write `utt-1 the words`"
            )
        score = -scale * costs[0] - sum(costs[1:])
        features = dict(zip(files, costs, strict=True))
        hypothesis = checked_hypothesis(line.text, score, line.place, features)
        utterance = checked_id(parts[1], line.place)
        yield RankedEntry(line.path, utterance, int(parts[2]), hypothesis, line.place)


def read_kaldi(lines: Iterable[Line], options: ListOptions) -> Iterator[Block]:
    """Returns the lists in these lines, which may be those of several jobs' texts."""
    jobs = [read_archive(job) for _, job in groupby(lines, lambda line: line.path)]
    if options.costs and len(jobs) > 1:
        raise LmbucketError(
            f"--costs is for one text, and there are {len(jobs)}; put each job's ac_cost and "
            "lm_cost beside its text"
        )
    return ranked_blocks([entry for texts in jobs for entry in _entries(texts, options)])
