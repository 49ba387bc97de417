"""Keeps the records of a pool that are most like a model's own text."""

import math
import os
import re
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import tee
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.inference.entries import file_passages, is_pipe, listed_passages
from lmbucket.inference.scoring import Score, TextScorer
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.lines import Record
from lmbucket.text.normalisation import clean
from lmbucket.text.paragraphs import joined
from lmbucket.text.reader import Reading, ReadOptions
from lmbucket.text.sources import is_store
from lmbucket.ticker import ticking


class _Candidate(NamedTuple):
    text: str
    written: str  # the whole record
    header: str | None


@dataclass(frozen=True)
class Selection:
    """Iterate over it for the kept records as they came, each table's header before its rows.

    `scores` and `is_kept` have an entry for each record that is not blank. Lower is better.
    """

    scores: np.ndarray
    is_kept: np.ndarray
    summary: dict[str, Any]
    _again: Callable[[], Iterable[_Candidate]]

    def __iter__(self) -> Iterator[str]:
        header, count = None, 0
        for count, candidate in enumerate(self._again(), 1):
            if count <= len(self.is_kept) and self.is_kept[count - 1]:
                if candidate.header not in (None, header):
                    yield (header := str(candidate.header))
                yield candidate.written
        if count != len(self.is_kept):
            raise LmbucketError("the input changed after it was scored; select from it again")


def _quota(keep: int | str) -> Callable[[int], int]:
    found = re.fullmatch(r"(\d{1,18})|(\d{1,3}(?:\.\d{1,18})?)\s*%", str(keep).strip())
    if not found or not (int(found[1]) if found[1] else 0 < Fraction(found[2]) <= 100):
        raise LmbucketError(
            f"keep must be a number of records or a share such as 10%, not {keep!r}"
        )
    if found[1]:
        return lambda _: int(found[1])
    return lambda records: max(1, math.floor(records * Fraction(found[2]) / 100 + Fraction(1, 2)))


def _candidates(source: Any, reading: Reading, join_lines: bool) -> Iterator[_Candidate]:
    if not isinstance(source, str | os.PathLike):
        passages = listed_passages(source)
    elif is_store(os.fspath(source)):
        store = Store.open(os.fspath(source))
        assert store.tokenizer is not None
        passages = listed_passages(map(store.tokenizer.decode, store))
    else:
        passages = file_passages(source, reading, join_lines)
    for passage in passages:
        text, _, _, read = passage[0]
        if isinstance(read, Record) and text.strip():
            yield _Candidate(text, read.source.text, read.header)
        elif read is not None and join_lines and text.strip():
            lines = [entry.text for entry in passage]
            yield _Candidate(joined(lines), "\n".join([*lines, ""]), None)
        elif text.strip():
            yield _Candidate(text, text, None)


class _Spool:
    """What can be read only once waits on disk for its turn to be printed."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def noting(self, candidates: Iterable[_Candidate]) -> Iterator[_Candidate]:
        for candidate in candidates:
            self._file.write(msgspec.json.encode(candidate._replace(text="")) + b"\n")
            yield candidate

    def again(self) -> Iterator[_Candidate]:
        self._file.seek(0)
        return (msgspec.json.decode(line, type=_Candidate) for line in self._file)


def _cost(own: TextScorer, score: Score, general: TextScorer | None, other: Score | None) -> float:
    """In nats a character."""
    (spelling, unknown), characters = own.spelling(score), len(clean(score.text)) + 1
    cost = spelling - score.logprob
    if general and other:
        # Junk is as hard to spell for one model as for the other, and must not come out even.
        cost -= general.spelling(other)[0] * max(0, 1 - unknown / characters) - other.logprob
    return cost / characters


def select(
    own: TextScorer, general: TextScorer | None, source: Any, keep: int | str, options: ReadOptions
) -> Selection:
    quota, join_lines = _quota(keep), own.scorer.tokenizer.rules.join_lines
    bad = BadRecords(options.skip_bad_records)

    def read(bad: BadRecords) -> Iterator[_Candidate]:
        return _candidates(source, Reading([options.field], options, bad), join_lines)

    def again() -> Iterator[_Candidate]:
        return spool.again() if spool else read(BadRecords(bad.skips, is_quiet=True))

    spool = _Spool() if not isinstance(source, str | os.PathLike) or is_pipe(source) else None
    texts: Iterator[str] = (each.text for each in (spool.noting(read(bad)) if spool else read(bad)))
    others: Iterator[Score] = iter(())
    if general:
        texts, copies = tee(texts)
        others = general.texts(copies)
    costs = array("d")
    for score in ticking(own.texts(texts), "records scored"):
        costs.append(_cost(own, score, general, next(others, None)))
    if not (scores := np.asarray(costs)).size:
        raise LmbucketError("the input is empty but for blank lines; add text")
    best, is_kept = (
        np.argsort(scores, kind="stable")[: quota(len(scores))],
        np.zeros(len(scores), bool),
    )
    is_kept[best] = True
    summary = {"records": len(scores), "kept": len(best), "cutoff": float(scores[best[-1]])}
    summary |= {"mean_kept": float(scores[best].mean()), "mean": float(scores.mean())}
    return Selection(
        scores, is_kept, summary | ({"bad_records": bad.count} if bad.count else {}), again
    )
