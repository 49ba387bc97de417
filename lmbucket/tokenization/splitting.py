"""From raw text to sentences and words. A saved tokenizer remembers these rules."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

from lmbucket.text.normalisation import normalise
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, NEVER_SPLIT, UNK, any_of

SLICE = 1 << 16

_SPACE = re.compile(r"(?<=\S)\s")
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


def slices(text: str) -> Iterator[str]:
    """Cut before white space, so that a huge line never becomes one huge list."""
    start = 0
    while cut := _SPACE.search(text, start + SLICE):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


@cache
def _word_or_punctuation() -> re.Pattern[str]:
    # \w leaves out combining marks, such as the vowels of Indian scripts.
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    letter = rf"[\w{marks}\u200c\u200d]"
    inner = r"['’-]|(?<=\d)[.,:](?=\d)"
    special = any_of(NEVER_SPLIT)
    return re.compile(rf"{special}|{letter}+(?:(?:{inner}){letter}+)*|\.{{2,}}|-{{2,}}|\S")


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


def text_lines(text: str) -> list[str]:
    """The lines of a record: a JSON string or a quoted cell may hold several."""
    return re.split(r"\r\n|[\r\n]", text) if "\n" in text or "\r" in text else [text]


@dataclass(frozen=True)
class TextRules:
    lowercase: bool = False
    split_sentences: bool = False
    split_punctuation: bool = False
    verbatim: bool = False  # no NFC, and white space stays as it is: for tokens made of bytes

    def line_sentences(self, line: str) -> list[str]:
        if self.split_sentences:
            return [part for part in map(str.strip, _split_sentences(normalise(line))) if part]
        line = line.strip()
        return [line] if line else []

    def spaced(self, text: str) -> str:
        """The text with white space between all its words, and its line breaks kept."""
        text = text if self.verbatim else normalise(text)
        if self.lowercase:
            parts = _KEPT_UPPER.split(text)
            parts[::2] = map(str.lower, parts[::2])
            text = "".join(parts)
        if self.split_punctuation:
            find = _word_or_punctuation().findall
            text = "\n".join(" ".join(find(line)) for line in text.split("\n"))
        return text

    def words(self, text: str) -> Iterable[str]:
        if len(text) <= SLICE:
            return self.spaced(text).split()
        return chain.from_iterable(self.spaced(piece).split() for piece in slices(text))

    def cleaned(self, text: str) -> str:
        """What subwords are found in."""
        return self.spaced(text) if self.verbatim else " ".join(self.words(text))

    def characters(self, text: str) -> Iterable[str]:
        text = " ".join(self.words(text))
        return (match[0] for match in re.finditer(f"{UNK}|.", text)) if UNK in text else text
