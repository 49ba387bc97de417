"""From raw text to sentences and words. A saved tokenizer remembers these rules."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby, islice
from typing import Any

import regex
import sentencex

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.normalisation import normalise
from lmbucket.text.paragraphs import joined
from lmbucket.text.units import TextUnit
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, NEVER_SPLIT, UNK, any_of

SLICE = 1 << 16

_SPACE = re.compile(r"(?<=\S)[ \t\n]")
PLAIN_SPACE = re.compile(r"(?<=\S) ")
_WORD = re.compile(r"\S+")
_BEFORE_SPACE = re.compile(r"(?<=\S)(?=[ \n])")
_AFTER_QUOTATION = ("と", "って", "を", "が", "は", "の", "など")
_QUOTE = regex.compile(r"[\p{Quotation_Mark}\p{Ps}\p{Pe}`]")
_KEPT_UPPER = re.compile(f"({any_of(BERT_SPECIALS)})")
_CLOSERS = "\"'”’»)\\]」』"
_OPENERS = "\"'“‘«„([¿¡"
_STOP = re.compile(
    rf"(?<![.!?…])([.!?…]+)[{_CLOSERS}]*\s+(?=[{re.escape(_OPENERS)}]*(\w))"
    rf"|[。！？।]+[{_CLOSERS}]*\s*"
)
_ABBREVIATION = re.compile(
    r"(?<![\w'’])(?:[^\W\d_]|mrs?|ms|dr|prof|st|mt|jr|sr|rev|gen|col|capt|lt|sgt|sen|gov|vs|cf)$",
    re.IGNORECASE,
)
_BEFORE_NUMBER = re.compile(
    r"\b(?:(?-i:No)s?|fig|eq|vol|pp|ch|sec|approx|jan|feb|mar|apr|aug|sept?|oct|nov|dec)$",
    re.IGNORECASE,
)


def slices(text: str, space: re.Pattern[str] = _SPACE) -> Iterator[str]:
    """Yields the text in slices, cut before white space, so that no huge list is ever made."""
    start = 0
    while cut := space.search(text, start + SLICE):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def _word_pattern(letter: str, sign: str) -> str:
    """Matches special tokens, words with their inner marks, runs of dots or dashes, and signs."""
    inner = r"['’-]|(?<=\d)[.,:](?=\d)"
    run = r"\.+(?=\.)|-+(?=-)"
    return rf"{any_of(NEVER_SPLIT)}|{letter}+(?:(?:{inner}){letter}+)*|(?:{run})?{sign}"


@cache
def _word_or_punctuation(by_characters: bool) -> Any:
    if not by_characters:
        # For each flag, \X counts all the flags before it, so a plain one is matched without it.
        flag = r"\p{GCB=RI}{2}(?![\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}])"
        letter = r"[\p{L}\p{N}\p{M}_\u200d\p{GCB=Extend}]"
        return regex.compile(_word_pattern(letter, rf"(?:{flag}|(?=\S)\X)"))
    # \w leaves out combining marks, such as the vowels of Indian scripts.
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    return re.compile(_word_pattern(rf"[\w{marks}\u200c\u200d]", r"\S"))


def _ends_sentence(line: str, stop: re.Match[str]) -> bool:
    signs, following = stop.groups()
    if signs is None:
        return True
    if following.islower():
        return False
    before = line[max(0, stop.start() - 8) : stop.start()]
    return signs != "." or not (
        _ABBREVIATION.search(before) or (following.isdigit() and _BEFORE_NUMBER.search(before))
    )


def _split_sentences(line: str) -> Iterator[str]:
    start = 0
    for stop in _STOP.finditer(line):
        if _ends_sentence(line, stop):
            yield line[start : stop.end()]
            start = stop.end()
    yield line[start:]


def _require_few_quotes(line: str) -> None:
    """Refuses a line with too many quotation marks for sentencex.

    It holds each stop against each quotation, and cannot be interrupted meanwhile.
    """
    limit = limits.MAX_QUOTES_IN_LINE
    if len(line) > limit and next(islice(_QUOTE.finditer(line), limit, None), None):
        raise LmbucketError(
            f"the line that begins {line[:40]!r} is over the limit of {limit:,} quotation marks "
            "and brackets for splitting by a --language; break it into paragraphs"
        )


def _language_sentences(line: str, language: str) -> list[str]:
    _require_few_quotes(line)
    sentences: list[str] = []
    for part in sentencex.segment(language, line):
        # In Japanese, the sentence that holds a quotation goes on after it with a particle.
        if sentences and sentences[-1].endswith(("」", "』")) and part.startswith(_AFTER_QUOTATION):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences


def text_lines(text: str) -> list[str]:
    """Returns the lines of a record: a JSON string or a quoted cell may hold several."""
    return re.split(r"\r\n|[\r\n]", text) if "\n" in text or "\r" in text else [text]


def language_code(given: str) -> str:
    """Returns the shortest ISO 639 code, as sentencex needs: de for deu, ger or de-AT."""
    import langcodes  # slow to import

    code = re.split("[-_]", given.lower())[0]
    if not (re.fullmatch("[a-z]{2,3}", code) and langcodes.tag_is_valid(code)):
        raise LmbucketError(
            f"unknown --language {given!r}; give its ISO 639 code, such as de or ja"
        )
    return code if len(code) == 2 else langcodes.standardize_tag(code, macro=True).split("-")[0]


@dataclass(frozen=True)
class TextRules:
    lowercase: bool = False
    split_sentences: bool = False
    split_punctuation: bool = False
    join_lines: bool = False
    language: str | None = None
    verbatim: bool = False  # no NFC, and white space stays as it is: for tokens made of bytes
    by_characters: bool = False  # punctuation is split as format version 1 did, cutting emoji
    whole_texts: bool = False  # a record keeps its line breaks, which the tokens can spell
    text_unit: TextUnit = "line"  # what one text of a plain file is

    @property
    def reads_whole(self) -> bool:
        """Whether a record or a string is one sequence, just as it stands."""
        return self.whole_texts and not (self.split_sentences or self.join_lines)

    def normalised(self, text: str) -> str:
        return text if self.verbatim else normalise(text)

    def lines(self, text: str) -> list[str]:
        if self.reads_whole:
            return [text]
        if not self.join_lines:
            return text_lines(text)
        runs = groupby(text_lines(text), lambda line: bool(line.strip()))
        return [joined(list(run)) if is_filled else "" for is_filled, run in runs]

    def line_sentences(self, line: str) -> list[str]:
        if self.split_sentences:
            line = self.normalised(line)
            parts = (
                _language_sentences(line, self.language)
                if self.language
                else _split_sentences(line)
            )
            return [part for part in map(str.strip, parts) if part]
        if not (stripped := line.strip()):
            return []
        return [line if self.reads_whole else stripped]

    @property
    def lowercase_exceptions(self) -> dict[str, str]:
        """The capitals that the language lowercases otherwise than `str.lower` does."""
        return {"İ": "i", "I": "ı"} if self.language in ("tr", "az", "tur", "aze") else {}

    def spaced(self, text: str) -> str:
        """Returns the text with white space between all its words, and its line breaks kept."""
        text = self.normalised(text)
        if self.lowercase:
            parts = _KEPT_UPPER.split(text)  # every second part is a special token
            if exceptions := self.lowercase_exceptions:
                table = str.maketrans(exceptions)
                parts[::2] = (part.translate(table) for part in parts[::2])
            parts[::2] = map(str.lower, parts[::2])
            text = "".join(parts)
        if self.split_punctuation:
            find = _word_or_punctuation(self.by_characters).findall
            text = "\n".join(" ".join(find(line)) for line in text.split("\n"))
        return text

    def word_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns each word's start and end in a text that is `normalised`."""
        pattern = _word_or_punctuation(self.by_characters) if self.split_punctuation else _WORD
        return [match.span() for match in pattern.finditer(text)]

    def spaced_words(self, text: str) -> list[str]:
        """Returns the words, each with the white space before it.

        Tokens of bytes never reach across these cuts.
        """
        return _BEFORE_SPACE.split(self.spaced(text))

    def words(self, text: str) -> Iterable[str]:
        if len(text) <= SLICE:
            return self.spaced(text).split()
        return chain.from_iterable(self.spaced(piece).split() for piece in slices(text))

    def cleaned(self, text: str) -> str:
        """Returns the text as the subword model gets it."""
        return self.spaced(text) if self.verbatim else " ".join(self.words(text))

    def characters(self, text: str) -> Iterable[str]:
        text = " ".join(self.words(text))
        return (match[0] for match in re.finditer(f"{UNK}|.", text)) if UNK in text else text
