"""What an encoder is asked about: texts, pairs or lists of words, from Python or from files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError
from lmbucket.inference.text_options import RecordOptions
from lmbucket.models.classifier import Classifier
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.conll import CONLL_SUFFIXES, ConllFile
from lmbucket.text.lines import Line, Record, file_lines
from lmbucket.text.reader import Reading, ReadOptions, plain_suffix
from lmbucket.text.sources import data_files
from lmbucket.text.tables import is_missing, is_number
from lmbucket.text.tagged import word_list

TEXT_B, WORDS = "text_b", "words"


class Question(NamedTuple):
    text: str
    place: str  # for messages
    text_b: str | None = None
    words: list[str] | None = None  # if it came divided; the text is then those with spaces between
    source: Line | None = None  # if it is from a file

    @property
    def size(self) -> int:
        return len(self.text) + len(self.text_b or "")


def _question(
    text: Any, other: Any, classifier: Classifier | None, place: str, source: Line | None = None
) -> Question:
    """`other` is a tagger's list of words, or else the second text. It may be None."""
    text, other = (None if is_missing(value) else value for value in (text, other))
    if classifier and classifier.tags_words:
        if other is None and isinstance(text, str):
            return Question(text, place, source=source)
        words = word_list(text if other is None else other, "its text or words", place)
        return Question(" ".join(words), place, words=words, source=source)
    if not isinstance(text, str) or not isinstance(other, str | None):
        wrong = other if isinstance(text, str) else text
        raise LmbucketError(f"{place}: {wrong!r:.60} is not text; make it a string")
    text_b = other if other and other.strip() else None
    if classifier:
        classifier.require_input(text_b is not None, place)
    return Question(text, place, text_b, source=source)


def listed_questions(items: Iterable[Any], classifier: Classifier | None) -> Iterator[Question]:
    """An item is a text; or for a classifier a pair, a list of words or a record's mapping."""
    if isinstance(items, os.PathLike | bytes | Mapping) or not isinstance(items, Iterable):
        raise LmbucketError(f"give a text or a list of texts, not {type(items).__name__}")
    for number, item in enumerate(items, 1):
        text, other = item, None
        if classifier and isinstance(item, Mapping):
            text, other = item.get("text"), item.get(WORDS if classifier.tags_words else TEXT_B)
        elif classifier and not classifier.tags_words and _is_pair(item):
            text, other = item
        yield _question(text, other, classifier, f"text {number}")


def _is_pair(item: Any) -> bool:
    return isinstance(item, Sequence) and not isinstance(item, str | bytes) and len(item) == 2


def read_questions(
    source: str, options: RecordOptions, classifier: Classifier | None, field_b: str | None = None
) -> Iterator[Question]:
    """Yields one for each line of plain text, blank or not, and for each record."""
    if field_b and classifier and classifier.tags_words:
        raise LmbucketError("a tagger reads one text; leave out --field-b")
    for path in data_files(source):
        is_named_conll = options.format is None and plain_suffix(path) in CONLL_SUFFIXES
        if options.format != "conll" and not is_named_conll:
            yield from _record_questions(path, options, classifier, field_b)
            continue
        if field_b or (classifier and classifier.pairs):
            raise LmbucketError(f"{path} is read as CoNLL, which holds no pairs; give a table")
        yield from _conll_questions(path, options)


def _conll_questions(path: Path, options: RecordOptions) -> Iterator[Question]:
    is_default = options.field == RecordOptions.field
    if not options.header or not (is_default or (options.field.isdecimal() and int(options.field))):
        raise LmbucketError(
            f"{path} is read as CoNLL; give --field only as a column's number, and no --no-header"
        )
    file = ConllFile(None if is_default else int(options.field), has_tags=False)
    for words, _, line in file.sentences(file_lines(path, options.encoding), BadRecords()):
        yield Question(" ".join(words), line.place, words=words, source=line)


def _reading(options: RecordOptions, classifier: Classifier | None, field_b: str | None) -> Reading:
    fields, optional = [options.field], []
    if classifier and classifier.tags_words:
        if options.field == RecordOptions.field:
            fields = optional = [options.field, WORDS]
    elif classifier:
        fields.append(field_b or TEXT_B)
        optional = [] if field_b or classifier.pairs else [TEXT_B]
    return Reading(
        fields,
        ReadOptions(encoding=options.encoding, format=options.format),
        BadRecords(),
        header=None if options.header else False,
        has_optional_column=not options.header,
        keeps_blanks=True,
        optional=optional,
    )


def _record_questions(
    path: Path, options: RecordOptions, classifier: Classifier | None, field_b: str | None
) -> Iterator[Question]:
    reading = _reading(options, classifier, field_b)
    for entry in _without_blanks_before_records(chain.from_iterable(reading.files(path))):
        if isinstance(entry, Line):
            if field_b:
                raise LmbucketError(f"{path} is plain text, which has no field {field_b!r}")
            if classifier and classifier.tags_words and options.format is None:
                _refuse_tagged_line(entry, classifier)
            yield _question(entry.text, None, classifier, entry.place, entry)
        elif entry.values or entry.header:  # an empty row of a table of one column is a text
            line, count = entry.source, len(reading.fields)
            text, other, *_ = *(entry.values[:count] or [""]), None
            for cell in entry.values[count:]:
                _require_label(cell, classifier, line)
            if text is None and other is None:
                raise LmbucketError(f"{line.place} has no {' or '.join(reading.fields)}; add it")
            yield _question(text, other, classifier, line.place, line)


def _without_blanks_before_records(entries: Iterator[Line | Record]) -> Iterator[Line | Record]:
    """Blank lines at a file's start are texts only if the file turns out to be plain text."""
    blanks: list[Line | Record] = []
    for entry in entries:
        if isinstance(entry, Record):
            return chain([entry], entries)
        blanks.append(entry)
        if entry.text.strip():
            break
    return chain(blanks, entries)


def _require_label(cell: str, classifier: Classifier | None, line: Line) -> None:
    """A last column that is passed over must not be half of the question."""
    if not is_number(cell) and not (classifier and cell.strip() in classifier.labels):
        remedy = "add a header that names the columns"
        if classifier and classifier.pairs is None and not classifier.tags_words:
            remedy += ", or for a second text give --field-b text_b"
        raise LmbucketError(f"{line.place}: {cell!r:.60} may be a label or more text; {remedy}")


def _refuse_tagged_line(line: Line, classifier: Classifier) -> None:
    cells = line.text.split()
    if line.number <= 3 and len(cells) > 1 and cells[-1] in classifier.labels:
        raise LmbucketError(
            f"{line.place}: {line.text!r:.60} may be a sentence, or a word with its tag; give "
            "--format text or --format conll"
        )
