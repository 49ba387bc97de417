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
from typing import Any

import msgspec
import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.inference.entries import Entry, is_pipe, listed_passages, source_passages
from lmbucket.inference.scoring import Score, TextScorer
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.normalisation import clean
from lmbucket.text.reader import Reading, UnitOptions
from lmbucket.text.writing import Copier, Copy, copied_lines
from lmbucket.ticker import ticking
from lmbucket.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Selection:
    """Iterate over it for the kept records as they came, with a table's header and the blank
    lines between documents. Records of several forms all come as JSON.

    `scores` and `is_kept` have an entry for each record that is not blank. Lower is better.
    """

    scores: np.ndarray
    is_kept: np.ndarray
    summary: dict[str, Any]
    _read_again: Callable[[], Iterable[Copy]]

    def __iter__(self) -> Iterator[str]:
        return copied_lines(self._kept())

    def _kept(self) -> Iterator[Copy]:
        count = 0
        for count, copy in enumerate(self._read_again(), 1):
            if count <= len(self.is_kept) and self.is_kept[count - 1]:
                yield copy
        if count != len(self.is_kept):
            raise LmbucketError("the input changed after it was scored; select from it again")


def _quota(keep: int | str) -> Callable[[int], int]:
    """Returns a function from the pool's number of records to the number to keep."""
    written = str(keep).strip()
    if re.fullmatch(r"\d{1,18}", written) and int(written) > 0:
        return lambda _: int(written)
    percent = re.fullmatch(r"(\d{1,3}(?:\.\d{1,18})?)\s*%", written)
    if percent and 0 < Fraction(percent[1]) <= 100:
        fraction = Fraction(percent[1]) / 100
        return lambda records: max(1, math.floor(records * fraction + Fraction(1, 2)))
    raise LmbucketError(f"keep must be a number of records or a share such as 10%, not {keep!r}")


class _Pool:
    """The input, which is read once for its texts and again for its records.

    What can be read only once waits on disk for its turn to be printed.
    """

    def __init__(self, source: Any, options: UnitOptions, tokenizer: Tokenizer) -> None:
        self._source = source
        self._options = options
        self._tokenizer = tokenizer
        self._is_path = isinstance(source, str | os.PathLike)
        self._forms: set[str] = set()
        self._spool = None
        if not self._is_path or is_pipe(source):
            self._spool = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        self.bad = BadRecords(options.skip_bad_records)

    def _read(self, bad: BadRecords, is_second: bool) -> Iterator[tuple[Entry, Copy]]:
        if not self._is_path:
            for (entry,) in listed_passages(self._source):
                if entry.text.strip():
                    yield entry, Copy(entry.text, "a string", None, 0)
            return
        options = self._options
        rules = self._tokenizer.rules
        unit = options.unit or rules.text_unit
        if rules.join_lines and unit == "line":
            unit = "paragraph"
        reading = Reading([options.field], options, bad, unit=unit, whole_records=is_second)
        copier = Copier(reading, as_json=is_second and len(self._forms) > 1)
        for (entry,) in source_passages(self._source, reading, self._tokenizer):
            if entry.text.strip():
                yield entry, copier(entry.text, entry.read, entry.document)

    def entries(self) -> Iterator[Entry]:
        for entry, copy in self._read(self.bad, is_second=False):
            self._forms.add(copy.form)
            if self._spool:
                self._spool.write(msgspec.json.encode(copy) + b"\n")
            yield entry

    def read_again(self) -> Iterator[Copy]:
        if self._spool:
            self._spool.seek(0)
            return (msgspec.json.decode(line, type=Copy) for line in self._spool)
        quiet = BadRecords(self.bad.skips, is_quiet=True)
        return (copy for _, copy in self._read(quiet, is_second=True))


def _cost(
    in_domain: TextScorer, score: Score, general: TextScorer | None, general_score: Score | None
) -> float:
    """Returns a text's cross-entropy in nats a character, less the general model's if any."""
    characters = len(clean(score.text)) + 1
    spelling = score.spelling_cost(in_domain.scorer.tokenizer)
    cost = spelling.nats - score.logprob
    if general and general_score:
        # Junk is as hard to spell for one model as for the other, and must not come out even.
        known_fraction = max(0, 1 - spelling.characters / characters)
        general_spelling = general_score.spelling_cost(general.scorer.tokenizer)
        cost -= general_spelling.nats * known_fraction - general_score.logprob
    return cost / characters


def select(
    in_domain: TextScorer,
    general: TextScorer | None,
    source: Any,
    keep: int | str,
    options: UnitOptions,
) -> Selection:
    """Scores the pool in `source`, and returns the `keep` records that cost least."""
    quota = _quota(keep)
    pool = _Pool(source, options, in_domain.scorer.tokenizer)
    passages: Iterator[list[Entry]] = ([entry] for entry in pool.entries())
    general_scores: Iterator[Score] = iter(())
    if general:
        passages, copies = tee(passages)
        general_scores = general.passages(
            ([entry._replace(ids=None)] for (entry,) in copies), is_paced=True
        )
    costs = array("d")
    for score in ticking(in_domain.passages(passages, is_paced=True), "records scored"):
        costs.append(_cost(in_domain, score, general, next(general_scores, None)))
    if not costs:
        raise LmbucketError("the input is empty but for blank lines; add text")
    scores = np.asarray(costs)
    best = np.argsort(scores, kind="stable")[: quota(len(scores))]
    is_kept = np.zeros(len(scores), bool)
    is_kept[best] = True
    summary = {
        "records": len(scores),
        "kept": len(best),
        "cutoff": float(scores[best[-1]]),
        "mean_kept": float(scores[best].mean()),
        "mean": float(scores.mean()),
    }
    if pool.bad.count:
        summary["bad_records"] = pool.bad.count
    return Selection(scores, is_kept, summary, pool.read_again)
