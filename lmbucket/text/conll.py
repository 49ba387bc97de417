"""CoNLL columns: a word on each line, and a blank line between sentences."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from lmbucket.errors import LmbucketError, log
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.cells import line_cells
from lmbucket.text.headers import column_name
from lmbucket.text.lines import Line
from lmbucket.text.paragraphs import paragraphs
from lmbucket.text.tables import label_text

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_NEW_DOCUMENT = "-DOCSTART-"
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's number for a contraction or an empty node
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form", "text"}
_TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "entity"}


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # empty if they were not asked for
    source: Line  # its first


def _cells(line: Line) -> list[str]:
    """Only a tab or a plain space divides, since a word may be a no-break space."""
    text = line.text.rstrip(" \t")
    if "\t" not in text:
        return re.split(" +", text.lstrip(" "))
    plain, unquoted = text.split("\t"), line_cells(text, "\t")  # as a spreadsheet saves them
    is_quoted = len(unquoted) == len(plain) and all(unquoted)
    return [cell.strip(" ") for cell in (unquoted if is_quoted else plain)]


def _has_tags_first(rows: list[Line]) -> bool:
    def holds_tags(column: int) -> bool:
        return all(re.fullmatch("O|[BIES]-.+", _cells(line)[column]) for line in rows)

    return len(rows) > 1 and holds_tags(0) and not holds_tags(-1)


def _column_error(line: Line, cause: str) -> LmbucketError:
    return LmbucketError(
        f"{line.place}: {cause}; give the columns' numbers, as in `words = 2` and `tags = 4`, or "
        "for `predict` --field 2"
    )


class ConllFile:
    """Reads one file. The word is in the first column and the tag in the last, unless named."""

    def __init__(
        self, words: int | None = None, tags: int | None = None, *, has_tags: bool = True
    ) -> None:
        self._words = words
        self._tags = tags
        self._has_tags = has_tags
        self._first: Line | None = None  # whose columns all lines must have
        self._is_numbered = False  # whether the first column counts the words, as in CoNLL-U
        self._last_cells = {"O", "#"}  # with which a word's line may end

    def sentences(self, lines: Iterable[Line], bad: BadRecords) -> Iterator[Sentence]:
        for run in paragraphs(lines):
            filled = [line for line in run if isinstance(line, Line) and line.text.strip()]
            if not filled:
                continue
            self._last_cells.update(_cells(line)[-1] for line in filled if line.text[0] != "#")
            uncommented = dropwhile(partial(self._is_comment, last=filled[-1]), filled)
            rows = [line for line in uncommented if _cells(line)[0] != _NEW_DOCUMENT]
            if rows and self._first is None:
                rows = self._begin(rows)
            try:
                if rows:
                    yield self._sentence(rows)
            except LmbucketError as error:
                bad.meet(error)

    def _is_comment(self, line: Line, last: Line) -> bool:
        """The word "#" has the columns of other words, and one of their tags."""
        if not line.text.startswith("# ") or "\t" in line.text:
            return False
        cells, other = _cells(line), self._first or last
        if "\t" in other.text or len(cells) != len(_cells(other)):
            return True
        if cells[-1] in self._last_cells:
            return False
        if line is last or "=" in line.text:
            return True
        raise LmbucketError(
            f"{line.place}: {line.text!r:.60} may be a comment, or the word # with a new tag; "
            "remove a comment, or put tabs between the columns"
        )

    def _begin(self, rows: list[Line]) -> list[Line]:
        """Checks the first sentence's columns, and returns its lines without any header."""
        first = self._first = rows[0]
        cells = _cells(first)
        needed = max(self._words or 1, self._tags or 1, 2 if self._has_tags else 1)
        if len(cells) < needed:
            raise LmbucketError(
                f"{first.place}: {len(cells)} of the {needed} columns that are needed; put a "
                "word on each line, with a tab or a space before its tag"
            )
        guesses_tags = self._has_tags and self._tags is None
        self._is_numbered = len(cells) > 2 and bool(re.fullmatch(r"[01](-\d+)?", cells[0]))
        if self._is_numbered and (self._words is None or (guesses_tags and len(cells) > 3)):
            raise _column_error(first, "the first column may hold the words or their numbers")
        if self._words is None and len(cells) > 1 and _has_tags_first(rows):
            raise _column_error(first, "the first column seems to hold the tags")
        if self._has_tags and (self._words or 1) == (self._tags or len(cells)):
            raise _column_error(first, "the words and the tags would come from one column")
        names = list(map(column_name, cells))
        if not (_WORD_HEADINGS.intersection(names) and _TAG_HEADINGS.intersection(names)):
            return rows
        if self._words is None and names[0] not in _WORD_HEADINGS:
            raise _column_error(first, "this header puts the words in another column")
        if guesses_tags and names[-1] not in _TAG_HEADINGS:
            raise _column_error(first, "this header puts the tags in another column")
        log.info("%s: skipped, a header", first.place)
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
            if width > 1 and ("\t" in line.text) != ("\t" in self._first.text):
                raise LmbucketError(
                    f"{line.place}: of this line and line {self._first.number}, one has tabs and "
                    "one has none; mend either, or remove it if it is a title"
                )
            if self._is_numbered and self._words != 1 and _NO_WORD.fullmatch(cells[0]):
                continue
            words.append(cells[(self._words or 1) - 1])
            if self._has_tags:
                tags.append(label_text(cells[(self._tags or width) - 1], "tag", line))
        return Sentence(words, tags, rows[0])
