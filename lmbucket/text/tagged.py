"""Sentences of words with a tag each: CoNLL columns, or JSON and Parquet with two lists."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError, log, require_choice
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.headers import column_name
from lmbucket.text.lines import Line, Record
from lmbucket.text.normalisation import has_half_surrogate
from lmbucket.text.paragraphs import paragraphs
from lmbucket.text.reader import Reading, ReadOptions
from lmbucket.text.sources import place
from lmbucket.text.tables import label_text

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_FORMATS = ("conll", "jsonl", "json", "parquet")
_NEW_DOCUMENT = "-DOCSTART-"
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's number for a contraction or an empty node
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form", "text"}
_TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "entity"}

Column = str | int | None  # a JSON field's name, or a column's number from 1


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # empty if they were not asked for
    source: Line  # its first


def word_list(value: Any, name: str, where: str) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(word, str) for word in value):
        raise LmbucketError(f"{where}: {name} is {value!r:.60}; make it a list of strings")
    if any(map(has_half_surrogate, value)):
        raise LmbucketError(f"{where}: {name} holds half of a surrogate pair; remove it")
    return list(value)


def _cells(line: Line) -> list[str]:
    """Only a tab or a plain space divides, since a word may be a no-break space."""
    text = line.text.rstrip(" \t")
    if "\t" in text:
        return [cell.strip(" ") for cell in text.split("\t")]
    return re.split(" +", text.lstrip(" "))


def _is_comment(line: Line, last: Line) -> bool:
    """The word "#" is written as the `last` line of its sentence is, and a comment is not."""
    if not line.text.startswith("# ") or "\t" in line.text:
        return False
    width = len(_cells(line))
    if "\t" in last.text or width != len(_cells(last)):
        return True
    return width > 2 and (line is last or "=" in line.text)


@dataclass
class ConllFile:
    """Reads one file. The word is in the first column and the tag in the last, unless named."""

    words: int | None = None
    tags: int | None = None
    has_tags: bool = True
    _first: Line | None = None  # whose number of columns all lines must have

    def sentences(self, lines: Iterable[Line], bad: BadRecords) -> Iterator[Sentence]:
        for run in paragraphs(lines):
            filled = [line for line in run if isinstance(line, Line) and line.text.strip()]
            if not filled:
                continue
            uncommented = dropwhile(partial(_is_comment, last=filled[-1]), filled)
            rows = [line for line in uncommented if _cells(line)[0] != _NEW_DOCUMENT]
            if rows and self._first is None:
                rows = self._begin(rows)
            try:
                if rows:
                    yield self._sentence(rows)
            except LmbucketError as error:
                bad.meet(error)

    def _begin(self, rows: list[Line]) -> list[Line]:
        """Checks the first sentence's columns, and returns its lines without any header."""
        self._first, cells = rows[0], _cells(rows[0])
        needed = max(self.words or 1, self.tags or 1, 2 if self.has_tags else 1)
        if len(cells) < needed:
            raise LmbucketError(
                f"{rows[0].place}: {len(cells)} of the {needed} columns that are needed; put a "
                "word on each line, with a tab or a space before its tag"
            )
        if len(cells) > 2 and self.words is None and re.fullmatch(r"[01](-\d+)?", cells[0]):
            raise LmbucketError(
                f"{rows[0].place}: the first column may hold the words or their numbers; give the "
                "columns' own numbers, as in `words = 2` and `tags = 4`, or --field 2"
            )
        names = list(map(column_name, cells))
        if not (_WORD_HEADINGS.intersection(names) and _TAG_HEADINGS.intersection(names)):
            return rows
        for what, number, default, headings in (
            ("words", self.words, names[0], _WORD_HEADINGS),
            ("tags", self.tags if self.has_tags else 1, names[-1], _TAG_HEADINGS),
        ):
            if number is None and default not in headings:
                raise LmbucketError(
                    f"{rows[0].place}: this header puts the {what} in another column; give the "
                    "columns' numbers, as in `words = 2` and `tags = 1`"
                )
        log.info("%s: skipped, a header", rows[0].place)
        return rows[1:]

    def _sentence(self, rows: list[Line]) -> Sentence:
        assert self._first is not None
        width = len(_cells(self._first))
        words, tags = [], []
        for line in rows:
            cells = _cells(line)
            if len(cells) != width:
                raise LmbucketError(
                    f"{line.place}: the number of columns is {len(cells)}, and on line "
                    f"{self._first.number} it is {width}; mend the line"
                )
            if width > 2 and self.words not in (None, 1) and _NO_WORD.fullmatch(cells[0]):
                continue
            words.append(cells[(self.words or 1) - 1])
            if self.has_tags:
                tags.append(label_text(cells[(self.tags or width) - 1], "tag", line))
        return Sentence(words, tags, rows[0])


def _record_sentence(record: Record, names: list[str]) -> Sentence:
    line, (words, tags) = record.source, record.values
    words = word_list(words, names[0], line.place)
    if not isinstance(tags, list) or len(tags) != len(words):
        raise LmbucketError(
            f"{line.place}: {len(words)} words, and {names[1]} is {tags!r:.60}; give a list with "
            "one tag for each word"
        )
    return Sentence(words, [label_text(tag, "tag", line) for tag in tags], line)


def _record_sentences(
    entries: Iterable[Line | Record], names: list[str], bad: BadRecords
) -> Iterator[Sentence]:
    for record in entries:
        try:
            if isinstance(record, Record) and record.values:
                yield _record_sentence(record, names)
        except LmbucketError as error:
            bad.meet(error)


def read_tagged(
    path: Path,
    bad: BadRecords,
    words: Column = None,
    tags: Column = None,
    *,
    encoding: str | None = None,
    format: str | None = None,
) -> Iterator[Sentence]:
    """Yields the sentences of a file, without those that have no words."""
    if format is not None:
        require_choice("format for tagging:", format, _FORMATS)
    options = ReadOptions(encoding=encoding, format="text" if format == "conll" else format)
    names = [str(words or "words"), str(tags or "tags")]
    for entries in Reading(names, options, bad, has_tables=False).files(path):
        filled = (entry for entry in entries if isinstance(entry, Record) or entry.text.strip())
        first = next(filled, None)
        if first is None:
            raise LmbucketError(f"{place(path)} has only blank lines; check the path")
        rest: Iterator[Any] = chain([first], entries)
        if isinstance(first, Record):
            sentences = _record_sentences(rest, names, bad)
        elif isinstance(words, str) or isinstance(tags, str):
            raise LmbucketError(
                f"{place(path)} is read as CoNLL, whose columns have no names; give `words` and "
                "`tags` as numbers, counted from 1"
            )
        else:
            sentences = ConllFile(words, tags).sentences(rest, bad)
        yield from (sentence for sentence in sentences if sentence.words)
