"""References in lines of text: where their ids stand, if they have any."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.moses import BAR
from lmbucket.text.lines import Line
from lmbucket.text.normalisation import clean
from lmbucket.text.reader import named_format

# What may follow a leading id, and then sclite's `the words (id)`.
_SPACE = " "
_TRN = "trn"
_LAYOUTS = (BAR, "\t", ",", ";", "|", " : ", ":", _SPACE, _TRN)
_COLUMN_SEPARATORS = ("\t", ",", ";", "|")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_STM_FIELDS = re.compile(r"[\dAB] \S+ \d+\.\d+ \d+\.\d+( |$)")  # channel, speaker, start and end
_ID_HEADING = re.compile(r"(\w+[_ -]?)?id|key|utt|utterance|name|file|filename", re.IGNORECASE)


class Entry(NamedTuple):
    id: Any
    text: Any
    place: str


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _split(line: Line, layout: str) -> tuple[str, str] | None:
    """Returns a line's id and the rest, or None if it does not have this layout."""
    if layout == _TRN:
        text, bracket, name = line.text.rstrip().rpartition("(")
        return (clean(name[:-1]), text) if bracket and name.endswith(")") else None
    if layout == _SPACE:
        name, _, text = clean(line.text).partition(" ")
        return name, text
    name, separator, text = line.text.partition(layout)
    return (_unquoted(clean(name)), text) if separator else None


def _list_name(name: str, names: Collection[str]) -> str | None:
    """Returns the list that an id stands for. 007 stands for 7, unless a list is called 007."""
    if name in names:
        return name
    unpadded = re.sub("^0+(?=[0-9]+$)", "", name)
    return unpadded if unpadded in names else None


def _could_be_id(name: str, names: Collection[str]) -> bool:
    return name in names or (" " not in name and re.search(r"\d", name) is not None)


def _ids_in(lines: Sequence[Line], layout: str) -> list[str]:
    splits = (_split(line, layout) for line in lines)
    return [name for name, _ in filter(None, splits)]


def seem_to_have_ids(lines: Sequence[Line], names: Collection[str]) -> bool:
    """Returns whether to read these lines as words alone might count ids as words.

    A sentence may begin with a number, so one line decides only with an id such as utt7.
    """
    if lines and BAR in lines[0].text:
        return True
    for layout in _LAYOUTS:
        ids = _ids_in(lines, layout)
        if 2 * sum(_could_be_id(name, names) for name in ids) > len(lines):
            return True
        if any(name in names and re.search(r"\d\D|\D\d", name) for name in ids):
            return True
    # Ids in a place where they are not read, such as the second column.
    cells = (re.split(r'[\s,;:|()"\[\]]+', line.text) for line in lines)
    named_lists = {
        cell for row in cells for cell in row if cell in names and re.search(r"\d", cell)
    }
    # One without a digit could be a word, unless it has a column to itself.
    columns = (re.split(r"[\t,;|]", line.text) for line in lines)
    for row in columns:
        if len(row) > 1:
            named_lists.update(cell for cell in map(str.strip, row) if cell in names)
    return 2 * len(named_lists) > max(len(lines), 2)


def _layout(lines: Sequence[Line], names: Collection[str]) -> str:
    """Returns the layout whose ids find the most lists."""
    if BAR in lines[0].text:
        return BAR
    fits = {}
    for layout in _LAYOUTS:
        ids = _ids_in(lines, layout)
        lists = {_list_name(name, names) for name in ids} - {None}
        fits[layout] = len(lists), sum(_could_be_id(name, names) for name in ids)
    best = max(fits, key=fits.__getitem__)
    if best != _TRN and fits[best][0] == fits[_TRN][0] > 0:
        raise LmbucketError(
            f"{lines[0].place}: these lines have ids both first and last, in brackets; keep one"
        )
    return best


def _cell(text: str, separator: str, line: Line, is_one_text: bool) -> str:
    """Returns the text that follows the id in a table's row."""
    text = text.strip().rstrip(separator).strip()
    # Between tabs, a spreadsheet quotes only a text with quotes in it; other quotes are words'.
    if _QUOTED.fullmatch(text) and (separator != "\t" or '""' in text or line.text[0] == '"'):
        return _unquoted(text)
    if separator in text and not is_one_text:
        raise LmbucketError(
            f"{line.place}: a second {separator!r} may begin another column (keep only the id and "
            "the text), or belong to the text (give --references-by id)"
        )
    return text


def table_cells(lines: Sequence[Line]) -> list[Line]:
    """Returns lines without ids as texts.

    In a file that is named as a table, each line is a cell, and may be quoted.
    """
    cells = []
    for line in lines:
        kind = named_format(line.path)
        text = line.text.strip()
        is_quoted = kind == "csv" or (kind == "tsv" and '""' in text)
        cells.append(line._replace(text=_unquoted(text)) if is_quoted else line)
    return cells


def require_unquoted(references: Collection[str], source: object, reading: str) -> None:
    """Refuses references that all stand in quotes.

    A text may be a quotation, but when all are, the program that wrote them is the likelier cause.
    """
    if len(references) > 1 and all(_QUOTED.fullmatch(text.strip("[], ")) for text in references):
        raise LmbucketError(
            f"{source}: every reference stands in quotes. They may be the file's (remove them), "
            f"or part of the words (give --references-by {reading})"
        )


def keyed_entries(
    lines: Sequence[Line], names: Collection[str], is_declared: bool, other_reading: str
) -> Iterator[Entry]:
    """Yields each line's id and text.

    `names` are the lists' ids, and `is_declared` says that the user has asked for ids.
    `other_reading` ends the message for a line without an id.
    """
    lines = [line for line in lines if line.text.strip(",; \t") and not line.text.startswith(";;")]
    layout = _layout(lines, names) if lines else _SPACE
    ids_have_digits = layout != BAR and all(re.search(r"\d", name) for name in names)
    for line in lines:
        name, text = _split(line, layout) or ("", "")
        if line is lines[0] and name not in names and _ID_HEADING.fullmatch(name):
            continue
        if not name or BAR in text or (ids_have_digits and not _could_be_id(name, names)):
            raise LmbucketError(
                f"{line.place} is not a reference with an id; write `ID TEXT`, `ID ||| TEXT` or "
                f"`TEXT (ID)`, the same on every line{other_reading}"
            )
        if layout in _COLUMN_SEPARATORS:
            text = _cell(text, layout, line, is_declared)
        if _STM_FIELDS.match(text):
            raise LmbucketError(
                f"{line.place}: an STM file's speakers and times are not read; write `ID TEXT`"
            )
        if layout == _TRN and re.search(r"\{[^{}/]*/[^{}]*\}", text):
            raise LmbucketError(
                f"{line.place}: sclite's alternatives, as in {{ a / b }}, are not read; keep one"
            )
        yield Entry(_list_name(name, names) or name, text, line.place)
