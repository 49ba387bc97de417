"""The right texts for n-best lists."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.inference.rescoring.lists import (
    Id,
    NbestLists,
    checked_id,
    checked_text,
    required,
    some_ids,
)
from lmbucket.inference.rescoring.moses import BAR
from lmbucket.inference.rescoring.nbest import read_nbest, recognised
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.json_lines import decode_json, looks_like_json
from lmbucket.text.lines import Line, file_lines, read_lines

_Entry = tuple[Any, Any, str]  # an id, its text and their place


def lists_with_references(source: Any, encoding: str | None) -> NbestLists | None:
    """If that is what a file holds, and not references alone."""
    if isinstance(source, Mapping) or not Path(source).is_file():
        return None
    kind, lines = recognised(file_lines(Path(source), encoding))
    if kind == "jsonl" and not any(re.search('"(reference|output)"\\s*:', n.text) for n in lines):
        return None
    return (
        None
        if kind in (None, "kaldi", "moses")
        else read_nbest(source, ListOptions(encoding=encoding))
    )


def _begin_with_ids(lines: Sequence[Line], ids: Sequence[Id]) -> bool:
    """As in Kaldi's `text`. A sentence may begin with a number, so one line does not decide."""
    firsts, names = [line.text.split()[0] for line in lines], set(map(str, ids))
    known = [word for word in firsts if word in names]
    if 2 * len(known) > len(firsts) or any(re.search(r"\d", w) and not w.isdigit() for w in known):
        return True
    # Then they are other ids than the lists', which must not pass for words.
    return len(set(firsts)) == len(firsts) > 1 and all(re.search(r"\D.*\d$", w) for w in firsts)


def _entry(line: Line) -> _Entry:
    text, place = line.text.strip(), line.place
    if text.startswith("{"):
        key, reference = required(decode_json(text, place), ("id", "text"), place)
        return key, reference, place
    if text.count(BAR) != 1:
        raise LmbucketError(f"{place} is not a reference; write `ID ||| TEXT`")
    return *text.partition(BAR)[::2], place


def _by_position(source: Any, lines: list[Line], ids: Sequence[Id]) -> dict[Id, str]:
    if len(lines) != len(ids):
        raise LmbucketError(
            f"{source} has {len(lines):,} references for {len(ids):,} n-best lists; give one line "
            "for each list, or write `ID TEXT` to cover only some"
        )
    # Moses numbers its lists by input line, whatever order they were written in.
    order = sorted(ids) if all(isinstance(key, int) for key in ids) else ids
    return {
        key: checked_text(line.text, line.place) for key, line in zip(order, lines, strict=True)
    }


def read_references(source: Any, ids: Sequence[Id], encoding: str | None = None) -> dict[Id, str]:
    """References for some or all of `ids`: by id, or one plain line for each list in turn."""
    entries: list[_Entry]
    if held := lists_with_references(source, encoding):
        entries = [(key, text, str(source)) for key, text in held.references.items()]
    elif isinstance(source, Mapping):
        entries = [(key, text, f"reference {key!r}") for key, text in source.items()]
    else:
        lines = list(read_lines(source, encoding))
        filled = [line for line in lines if line.text.strip()]
        if filled and (BAR in filled[0].text or looks_like_json(filled[0].text)):
            entries = list(map(_entry, filled))
        elif _begin_with_ids(filled, ids):
            split = ([*line.text.split(None, 1), ""] for line in filled)
            entries = [
                (own[0], own[1], line.place) for own, line in zip(split, filled, strict=True)
            ]
        else:
            return _by_position(source, lines if len(lines) == len(ids) else filled, ids)
    known, references, places = set(ids), dict[Id, str](), dict[Id, str]()
    for given, text, place in entries:
        if (key := checked_id(given, place)) in references:
            raise LmbucketError(f"{place}: id {key!r} has a second reference; remove one")
        references[key], places[key] = checked_text(text, place), place
    missing = [key for key in ids if key not in references]
    if extra := [key for key in references if key not in known]:
        raise LmbucketError(
            f"{places[extra[0]]}: id {extra[0]!r} has no n-best list"
            + f", nor have {some_ids(extra[1:])}" * bool(extra[1:])
            + f", and there is no reference for {some_ids(missing)}" * bool(missing)
            + "; do the files belong together?"
        )
    if missing:
        log.warning(
            "warning: there is no reference for %s, which are left out of the rates",
            some_ids(missing),
        )
    return references
