"""N-best lists in memory, and the checks that every reader of them makes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text.normalisation import clean

Id = int | str


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the first pass's; higher is better
    features: Mapping[str, float] = field(default_factory=dict, compare=False)
    # A Moses line's other fields as written: those up to its features, and those after its score.
    written: tuple[Sequence[str], Sequence[str]] | None = field(default=None, compare=False)


class NbestLists(dict[Id, list[Hypothesis]]):
    """By id, with the references that came with them."""

    def __init__(self) -> None:
        super().__init__()
        self.references: dict[Id, str] = {}

    def add(self, key: Any, place: str, *found: Hypothesis, reference: Any = None) -> None:
        self.setdefault(key := checked_id(key, place), []).extend(found)
        if reference is not None:
            self.references[key] = checked_text(reference, place)


def checked_text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise LmbucketError(f"{place}: the text must be a string, not {type(text).__name__}")
    if re.search("[\ud800-\udfff]", text):
        raise LmbucketError(f"{place}: the text holds half of a surrogate pair; remove it")
    return clean(text)


def checked_id(given: Any, place: str) -> Id:
    """0 and "0" are one id, so that lists and references may come in different formats."""
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bool) or not isinstance(given, int | str) or not str(given).strip():
        raise LmbucketError(f"{place}: the id must be a whole number or a name, not {given!r:.40}")
    name = checked_text(str(given), place)
    return int(name) if re.fullmatch("0|[1-9][0-9]{0,17}", name) else name


def as_number(given: Any) -> float:
    """NaN for what is none."""
    try:
        return math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def checked_score(given: Any, place: str) -> float:
    if not math.isfinite(number := as_number(given)):
        raise LmbucketError(f"{place}: the score {given!r:.40} is not a finite number like -12.5")
    return number


def hypothesis(text: Any, score: Any, place: str, features: Any = None) -> Hypothesis:
    if not isinstance(features or {}, Mapping):
        raise LmbucketError(f'{place}: write the features as {{"name": number, ...}}')
    own = {str(name): checked_score(value, place) for name, value in (features or {}).items()}
    return Hypothesis(checked_text(text, place), checked_score(score, place), own)


def required(record: Any, names: Sequence[str], place: str) -> list[Any]:
    missing = [name for name in names if not isinstance(record, Mapping) or name not in record]
    if missing:
        raise LmbucketError(f'{place}: "{missing[0]}" is missing; give {", ".join(names)}')
    return [record[name] for name in names]


def listed_hypotheses(given: Any, place: str) -> list[Hypothesis]:
    """From {"text", "score", "features"} objects or (text, score, features); those are optional."""
    if not isinstance(given, list | tuple) or not given:
        raise LmbucketError(f"{place}: the hypotheses must be a list of at least one")
    rows = [
        one if isinstance(one, list | tuple) and len(one) in (2, 3)
        else [*required(one, ("text", "score"), place), one.get("features")]
        for one in given
    ]  # fmt: skip
    return [hypothesis(text, score, place, *more) for text, score, *more in rows]


def some_ids(ids: Sequence[Any]) -> str:
    return ", ".join(map(str, ids[:5])) + f" and {len(ids) - 5:,} more" * (len(ids) > 5)
