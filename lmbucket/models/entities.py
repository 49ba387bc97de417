"""Entities from their words' tags, by the rules of conlleval and of seqeval's default mode."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Begin, inside, end (or last) and single (or unit), and perhaps a type.
_TAG = re.compile(r"([BIELSU])(?:-(.+))?", re.DOTALL)


class Entity(NamedTuple):
    type: str
    start: int  # its first word
    end: int  # the word after its last


def marks_entities(labels: Iterable[str]) -> bool:
    """Returns False for other sets of tags, such as parts of speech."""
    return all(label == "O" or _TAG.fullmatch(label) for label in labels)


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """An inside or end tag that continues nothing begins an entity, as in the first CoNLL files."""
    entities: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        match = _TAG.fullmatch(tag)
        if match is None:
            is_open = False
            continue
        prefix, kind = match[1], match[2] or ""
        if is_open and prefix in "IEL" and entities[-1].type == kind:
            entities[-1] = entities[-1]._replace(end=place + 1)
        else:
            entities.append(Entity(kind, place, place + 1))
        is_open = prefix in "BI"
    return entities
