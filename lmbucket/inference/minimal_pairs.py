"""How often a model prefers the acceptable sentence of a pair."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.inference.scoring import TextScorer
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.tables import read_rows
from lmbucket.ticker import ticking


def _placed_rows(
    source: Any, columns: Sequence[str], bad: BadRecords, **file_options: Any
) -> Iterator[tuple[Any, str]]:
    """Returns each row of a file or an iterable, with its place for messages."""
    if not isinstance(source, str | os.PathLike):
        return ((row, f"pair {number}") for number, row in enumerate(source, 1))
    if columns[0] == columns[1]:
        raise LmbucketError(f"--good and --bad both name {columns[0]!r}; name two columns")
    names = list(dict.fromkeys(columns))
    rows = read_rows(os.fspath(source), names, bad=bad, as_written=True, **file_options)
    return (([row.values[name] for name in columns], row.place) for row in rows)


def _whole_pairs(rows: Iterable[tuple[Any, str]], bad: BadRecords) -> Iterator[Sequence[str]]:
    for row, place in rows:
        is_whole = isinstance(row, list | tuple) and len(row) in (2, 3)
        if is_whole and all(isinstance(text, str) and text.strip() for text in row[:2]):
            yield row
        else:
            bad.meet(
                LmbucketError(f"{place} needs a good sentence and a bad one; add what is missing")
            )


def _rates(counts: Counter[str]) -> dict[str, Any]:
    return {"pairs": counts["pairs"], "accuracy": counts["right"] / counts["pairs"]}


def judge_pairs(
    scorer: TextScorer,
    source: Any,
    columns: Sequence[str],
    encoding: str | None,
    bad: BadRecords,
    *,
    header: bool = True,
    format: str | None = None,
) -> dict[str, Any]:
    """Returns the accuracy on the pairs, overall and by group. A tie is wrong.

    `columns` are the good sentence, the bad one, and perhaps the group.
    """
    placed = _placed_rows(source, columns, bad, encoding=encoding, header=header, format=format)
    rows, copies = tee(_whole_pairs(placed, bad))
    scores = scorer.texts(text for row in copies for text in row[:2])
    total: Counter[str] = Counter()
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    # The scores come first: an error in reading reaches us through them.
    for good, poor, row in ticking(zip(scores, scores, rows, strict=True), "pairs scored"):
        outcome = {
            "pairs": 1,
            "right": good.logprob > poor.logprob,
            "ties": good.logprob == poor.logprob,
        }
        total.update(outcome)
        if len(row) == 3:
            groups[str(row[2])].update(outcome)
        if good.unknown or poor.unknown:
            total["with_unknown"] += 1
    if not total:
        raise LmbucketError("there are no pairs to score; add some")
    report = _rates(total)
    report["ties"] = int(total["ties"])
    report["with_unknown"] = total["with_unknown"]
    if bad.count:
        report["bad_records"] = bad.count
    report["groups"] = {name: _rates(counts) for name, counts in groups.items()}
    return report
