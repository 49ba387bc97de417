"""Sentences of words with a tag each: CoNLL columns, or JSON and Parquet with two lists."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.conll import ConllFile, Sentence
from lmbucket.text.lines import Line, Record
from lmbucket.text.normalisation import has_half_surrogate
from lmbucket.text.reader import Reading, ReadOptions
from lmbucket.text.sources import place
from lmbucket.text.tables import label_text

_FORMATS = ("conll", "jsonl", "json", "parquet")

Column = str | int | None  # a JSON field's name, or a column's number from 1


def word_list(value: Any, name: str, where: str) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(word, str) for word in value):
        raise LmbucketError(f"{where}: {name} is {value!r:.60}; make it a list of strings")
    if any(map(has_half_surrogate, value)):
        raise LmbucketError(f"{where}: {name} holds half of a surrogate pair; remove it")
    return list(value)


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
