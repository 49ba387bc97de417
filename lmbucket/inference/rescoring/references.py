"""The right texts for n-best lists."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.inference.rescoring import fairseq, json_lists
from lmbucket.inference.rescoring.files import first_lines, job_files
from lmbucket.inference.rescoring.lists import (
    Id,
    NbestLists,
    checked_id,
    checked_text,
    required,
    some_ids,
)
from lmbucket.inference.rescoring.nbest import FORMATS, read_nbest, recognised
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.inference.rescoring.reference_lines import (
    Entry,
    keyed_entries,
    require_unquoted,
    seem_to_have_ids,
    table_cells,
)
from lmbucket.text.json_lines import looks_like_json
from lmbucket.text.lines import Line, file_lines

_DEFAULTS = ListOptions()
_REFERENCE_FIELD = re.compile(r'"(reference|output|ref)"\s*:')
_BY_LINE = "; or if the lines hold only words, give --references-by line"


def _holds_lists(path: Path, encoding: str | None) -> bool:
    start, lines = first_lines(file_lines(path, encoding))
    name = recognised(start) if start else None
    if name == "fairseq":
        return any(fairseq.HYPOTHESIS_LINE.match(line.text) for line in lines)
    is_json = name in ("array", "mlm-scoring", "jsonl")
    return is_json and any(_REFERENCE_FIELD.search(line.text) for line in lines)


def lists_with_references(source: Any, options: ListOptions) -> NbestLists | None:
    """Returns the lists in a file or a folder, or None if it holds references alone."""
    if isinstance(source, Mapping):
        return None
    files = [path for path in job_files(source) if path.is_file()]  # a pipe is read only once
    if not any(_holds_lists(path, options.encoding) for path in files):
        return None
    return read_nbest(source, replace(options, format=None, costs=(), acoustic_scale=None))


def _by_line(source: Any, lines: list[Line], ids: Sequence[Id], is_declared: bool) -> dict[Id, str]:
    """Returns the references by id, from a line for each list in turn."""
    filled = [line for line in lines if line.text.strip()]
    if len(filled) == len(ids):
        lines = filled
    elif len(lines) < len(ids) or any(line.text.strip() for line in lines[len(ids) :]):
        raise LmbucketError(
            f"{source} has {len(filled):,} references for {len(ids):,} n-best lists; give one line "
            "for each list, or write `ID TEXT` to cover only some"
        )
    elif not is_declared:
        blank = next(line for line in lines if not line.text.strip())
        raise LmbucketError(
            f"{blank.place} is blank, which leaves {len(filled):,} references for {len(ids):,} "
            "n-best lists. It may be an empty reference (give --references-by line), or a line "
            "may be missing elsewhere (add it)"
        )
    # Moses numbers its lists by input line, whatever order they were written in.
    order = sorted(ids) if all(isinstance(key, int) for key in ids) else ids
    return {
        key: checked_text(line.text, line.place) for key, line in zip(order, lines, strict=False)
    }


def _by_id(
    entries: Iterable[Entry], ids: Sequence[Id], is_declared: bool, other_reading: str = ""
) -> dict[Id, str]:
    """Returns the references of the lists in `ids`, and refuses what may be another set's.

    `is_declared` says that the user has asked for ids, and `other_reading` ends the messages.
    """
    references: dict[Id, str] = {}
    places: dict[Id, str] = {}
    for given, text, place in entries:
        key = checked_id(given, place)
        if key in references:
            raise LmbucketError(
                f"{place}: id {key!r} has a second reference; remove one{other_reading}"
            )
        references[key] = checked_text(text, place)
        places[key] = place
    listed = set(ids)
    strays = [key for key in references if key not in listed]
    missing = [key for key in ids if key not in references]
    if not strays:
        return references
    problem = f"{places[strays[0]]}: there is no n-best list for {some_ids(strays)}"
    if missing and not (is_declared and len(missing) < len(ids)):
        remedy = "check that the files belong together"
        if len(missing) < len(ids):
            remedy += ", and if so give --references-by id to use the ids that match"
        raise LmbucketError(
            f"{problem}, and no reference for {some_ids(missing)}; {remedy}{other_reading}"
        )
    if not is_declared and all(isinstance(key, int) for key in ids):
        raise LmbucketError(
            f"{problem}. Every set is numbered alike, so these may be another set's references "
            "(give the right ones), or the lists may be a part of theirs (give --references-by id)"
        )
    log.warning(
        "warning: there is no n-best list for %s, which are left out of the rates", some_ids(strays)
    )
    return {key: text for key, text in references.items() if key in listed}


def _json_entries(files: Iterable[list[Line]]) -> Iterable[Entry]:
    for lines in files:
        start, filled = first_lines(iter(lines))
        is_array = start and FORMATS["array"].fits(start)
        read = json_lists.array_records if is_array else json_lists.line_records
        for record, place in read(filled):
            key, text = required(record, ("id", "text"), place)
            yield Entry(key, text, place)


def _named_by_file(files: Mapping[Path, list[Line]], names: Collection[str]) -> list[Entry]:
    """Returns an entry for each file, if most are named after a list, as `utt3.txt`.

    It returns none if a file holds more than one reference.
    """
    texts = {
        path: [line.text for line in file if line.text.strip()] for path, file in files.items()
    }
    are_single_lines = all(len(lines) <= 1 for lines in texts.values())
    if not are_single_lines or 2 * sum(path.stem in names for path in files) <= len(files):
        return []
    return [Entry(path.stem, "".join(lines), str(path)) for path, lines in texts.items()]


def _from_files(source: Any, ids: Sequence[Id], options: ListOptions) -> dict[Id, str]:
    files = {path: list(file_lines(path, options.encoding)) for path in job_files(source)}
    lines = [line for file in files.values() for line in file]
    filled = [line for line in lines if line.text.strip()]
    names = set(map(str, ids))
    by_id = options.references_by == "id"
    if options.references_by == "line":
        return _by_line(source, table_cells(lines), ids, is_declared=True)
    if looks_like_json(" ".join(line.text for line in filled[:3])):
        return _by_id(_json_entries(files.values()), ids, by_id)
    has_ids = seem_to_have_ids(filled, names)
    if not has_ids and Path(source).is_dir() and (entries := _named_by_file(files, names)):
        return _by_id(entries, ids, by_id, _BY_LINE)
    if by_id or has_ids:
        other_reading = _BY_LINE if not by_id and len(filled) <= len(ids) <= len(lines) else ""
        keyed = keyed_entries(filled, names, by_id, other_reading)
        references = _by_id(keyed, ids, by_id, other_reading)
        reading = "id"
    else:
        references = _by_line(source, table_cells(lines), ids, is_declared=False)
        reading = "line"
    if not by_id:
        require_unquoted(references.values(), source, reading)
    return references


def read_references(
    source: Any, ids: Sequence[Id], options: ListOptions = _DEFAULTS
) -> dict[Id, str]:
    """Returns references for some or all of `ids`.

    The source has them by id, or as one plain line for each list in turn.
    """
    if isinstance(source, Mapping):
        entries = [Entry(key, text, f"reference {key!r}") for key, text in source.items()]
    elif lists := lists_with_references(source, options):
        entries = [Entry(key, text, str(source)) for key, text in lists.references.items()]
    else:
        return _from_files(source, ids, options)
    if options.references_by == "line":
        raise LmbucketError("these references have ids; leave out --references-by line")
    return _by_id(entries, ids, options.references_by == "id")
