"""N-best lists in memory, and the checks that every reader of them makes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text.normalisation import clean, has_half_surrogate

Id = int | str


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the first pass's; higher is better
    features: Mapping[str, float] = field(default_factory=dict, compare=False)
    # A Moses line's other fields as written: those up to its features, and those after its score.
    written: tuple[Sequence[str], Sequence[str]] | None = field(default=None, compare=False)
    # What the decoder ranked by, where that is not `score`.
    decoder_score: float | None = field(default=None, compare=False)

    def with_total(self, total: float) -> "Hypothesis":
        """Returns the hypothesis with `total` as its score, for a decoder that divides by length.

        A model's total can only be added to a total. The decoder's own score becomes a feature, so
        that tuning can go back to it.
        """
        features = {**self.features, "decoder_score": self.score}
        return replace(self, score=total, features=features, decoder_score=self.score)


@dataclass
class Block:
    """Hypotheses that stand together in a file under one id. As a rule, that is a whole list."""

    id: Id | None  # None for a record that has only its position
    place: str
    hypotheses: list[Hypothesis]
    reference: str | None = None
    has_scores: bool = True

    def extend(self, other: "Block") -> None:
        if other.reference is not None:
            if self.reference not in (None, other.reference):
                raise LmbucketError(
                    f"{other.place}: id {self.id!r} has another reference at {self.place}; give "
                    "different lists different ids"
                )
            self.reference = other.reference
        self.hypotheses += other.hypotheses


class NbestLists(dict[Id, list[Hypothesis]]):
    """The lists by id, with the references that came with them."""

    def __init__(self) -> None:
        super().__init__()
        self.references: dict[Id, str] = {}

    def hypotheses(self) -> list[Hypothesis]:
        """Returns the hypotheses of all lists, end to end."""
        return [hypothesis for hypotheses in self.values() for hypothesis in hypotheses]


def neighbours_joined(entries: Iterable[tuple[Block, bool]]) -> Iterator[Block]:
    """Yields the blocks, with each run of single hypotheses of one id joined into one.

    An entry is a block, and whether that is a single hypothesis.
    """
    run: Block | None = None
    for block, is_single in entries:
        if run and is_single and block.id == run.id:
            run.extend(block)
            continue
        if run:
            yield run
        run = block if is_single else None
        if not is_single:
            yield block
    if run:
        yield run


def checked_text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise LmbucketError(f"{place}: the text must be a string, not {type(text).__name__}")
    if has_half_surrogate(text):
        raise LmbucketError(f"{place}: the text holds half of a surrogate pair; remove it")
    return clean(text)


def checked_id(given: Any, place: str) -> Id:
    """Returns an id in its one form, in which 0 and "0" are the same.

    That lets lists and references come in different formats.
    """
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, int | str) or not str(given).strip():
        raise LmbucketError(f"{place}: the id must be a whole number or a name, not {given!r:.40}")
    name = checked_text(str(given), place)
    return int(name) if re.fullmatch("0|[1-9][0-9]{0,17}", name) else name


def as_number(given: Any) -> float:
    """Returns the value as a float, or NaN if it is no number."""
    try:
        return math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def checked_score(given: Any, place: str) -> float:
    """Returns a score. It may be infinite, which is how a decoder rules a hypothesis out."""
    number = as_number(given)
    if math.isnan(number):
        raise LmbucketError(f"{place}: the score {given!r:.40} is not a number like -12.5")
    return number


def checked_hypothesis(text: Any, score: Any, place: str, features: Any = None) -> Hypothesis:
    """Returns a hypothesis from what a file holds.

    A text of one line gets single spaces. One of several keeps its breaks and indentation.
    """
    cleaned = checked_text(text, place)
    text = text.strip() if "\n" in text.strip() else cleaned
    features = features or {}
    if not isinstance(features, Mapping):
        raise LmbucketError(f'{place}: write the features as {{"name": number, ...}}')
    numbers = {str(name): checked_score(value, place) for name, value in features.items()}
    return Hypothesis(text, checked_score(score, place), numbers)


def required(record: Any, names: Sequence[str], place: str) -> list[Any]:
    """Returns the record's values for these names, all of which it must have."""
    missing = [name for name in names if not isinstance(record, Mapping) or name not in record]
    if missing:
        raise LmbucketError(f'{place}: "{missing[0]}" is missing; give {", ".join(names)}')
    return [record[name] for name in names]


def listed_hypotheses(given: Any, place: str) -> list[Hypothesis]:
    """Returns hypotheses from {"text", "score", "features"} objects, or such tuples.

    The features may be left out.
    """
    if not isinstance(given, list | tuple) or not given:
        raise LmbucketError(f"{place}: the hypotheses must be a list of at least one")
    hypotheses = []
    for entry in given:
        if isinstance(entry, list | tuple) and len(entry) in (2, 3):
            text, score = entry[:2]
            features = entry[2] if len(entry) == 3 else None
        else:
            text, score = required(entry, ("text", "score"), place)
            features = entry.get("features")
        hypotheses.append(checked_hypothesis(text, score, place, features))
    return hypotheses


def some_ids(ids: Sequence[Any]) -> str:
    """Returns the first few ids, for a message."""
    shown = ", ".join(map(str, ids[:5]))
    return f"{shown} and {len(ids) - 5:,} more" if len(ids) > 5 else shown
