"""Lists in JSON: our records, HyPoradise's and mlm-scoring's."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from more_itertools import duplicates_everseen, sliced

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import (
    Block,
    checked_hypothesis,
    checked_id,
    checked_text,
    listed_hypotheses,
    neighbours_joined,
    required,
)
from lmbucket.text.json_arrays import array_elements
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import Line
from lmbucket.text.sources import place as place_of

Records = Iterator[tuple[Any, str]]  # each with its place


def line_records(lines: Iterable[Line]) -> Records:
    for line in lines:
        if text := line.text.strip():
            yield decode_json(text, line.place), line.place


def array_records(lines: Iterator[Line]) -> Records:
    first = next(lines)
    pieces = (part for line in chain([first], lines) for part in sliced(line.text + "\n", 1 << 16))
    return array_elements(pieces, first.path, first.number)


def _reference(given: Any, place: str) -> str | None:
    return None if given is None else checked_text(given, place)


def _hyporadise_block(record: dict[str, Any], place: str) -> Block:
    texts = record["input"]
    scores = record.get("score")
    has_scores = scores is not None
    if not has_scores and isinstance(texts, list):
        scores = [-rank for rank in range(len(texts))]  # the order is all that the first pass left
    if not (isinstance(texts, list) and isinstance(scores, list) and len(texts) == len(scores) > 0):
        raise LmbucketError(
            f'{place}: "input" and "score" must be lists of one length, and not empty'
        )
    hypotheses = [
        checked_hypothesis(text, score, place) for text, score in zip(texts, scores, strict=True)
    ]
    key = checked_id(record["id"], place) if "id" in record else None
    return Block(key, place, hypotheses, _reference(record.get("output"), place), has_scores)


def _entry(record: Any, place: str) -> tuple[Block, bool]:
    """Returns a record's block, and whether that is a single hypothesis rather than a list."""
    if isinstance(record, dict) and "input" in record and not {"hypotheses", "text"} & set(record):
        return _hyporadise_block(record, place), False
    (key,) = required(record, ("id",), place)
    hypotheses = listed_hypotheses(record.get("hypotheses", [record]), place)
    reference = _reference(record.get("reference"), place)
    return Block(checked_id(key, place), place, hypotheses, reference), "hypotheses" not in record


def read_records(records: Records) -> Iterator[Block]:
    return neighbours_joined(_entry(record, place) for record, place in records)


class _Object(dict[str, Any]):
    """A JSON object that remembers all its members, since a dict keeps one for each key."""

    def __init__(self, members: list[tuple[str, Any]]) -> None:
        super().__init__(members)
        self.members = members


def _mlm_scoring_block(key: str, entries: Any, place: str) -> Block:
    names = [name for name, _ in entries.members] if isinstance(entries, _Object) else []
    for name in duplicates_everseen(names):
        raise LmbucketError(f'{place}: "{name}" comes twice; rename or remove one')
    ranks = {name: int(name[4:]) for name in names if re.fullmatch(r"hyp_\d{1,9}", name)}
    if not ranks:
        raise LmbucketError(
            f'{place}: write "ID": {{"hyp_1": {{"score": -1.5, "text": "..."}}, ...}}'
        )
    ranked = [entries[name] for name in sorted(ranks, key=ranks.__getitem__)]
    reference = _reference(entries.get("ref"), place)
    return Block(checked_id(key, place), place, listed_hypotheses(ranked, place), reference)


def read_mlm_scoring(lines: Iterator[Line]) -> Iterator[Block]:
    first = next(lines)
    text = "\n".join(line.text for line in chain([first], lines))
    file = place_of(first.path)
    lists = decode_json(text, file, object_pairs_hook=_Object)
    if not isinstance(lists, _Object):
        raise LmbucketError(f"{file}: mlm-scoring's lists are one JSON object; check --format")
    for number, (key, entries) in enumerate(lists.members, 1):
        yield _mlm_scoring_block(key, entries, f"{file}, list {number} ({key!r:.60})")
