"""Undoes what translation toolkits write into a text: escapes, subword marks and alignments."""

import html
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmbucket.tokenization.tokenizer import Tokenizer

_ESCAPE = r"&(?:amp|apos|quot|lt|gt|#124|#91|#93);"  # those of Moses' tokenizer
_FACTORED_WORD = r"[^|\s]+(?:\|[^|\s]+)+"


class Mark(NamedTuple):
    word: str  # a pattern for a word that shows it
    undo: Callable[[str], str]


def _without_factors(text: str) -> str:
    words = text.split()
    if all(re.fullmatch(_FACTORED_WORD, word) for word in words):
        return " ".join(word.partition("|")[0] for word in words)
    return text


def _joined_pieces(text: str) -> str:
    return text.replace(" ", "").replace("▁", " ") if text.lstrip().startswith("▁") else text


# In the reverse of the order in which a toolkit puts them in.
MARKS = (
    Mark(r"\|\d+-\d+\|", lambda text: re.sub(r"(?<!\S)\|\d+-\d+\|(?!\S)", "", text)),  # segments
    Mark(_FACTORED_WORD, _without_factors),  # sun|NN
    Mark(r"▁\w+", _joined_pieces),  # SentencePiece
    Mark(r"\w+@@", lambda text: re.sub(r"(?<=\S)@@(?: +|$)", "", text)),  # subword-nmt
    Mark("@-@", lambda text: text.replace(" @-@ ", "-")),  # Moses' split hyphens
    Mark(
        rf"{_ESCAPE}\w*", lambda text: re.sub(_ESCAPE, lambda match: html.unescape(match[0]), text)
    ),
)


# Moses' tokenizer also splits `it's` and `l'eau`. The metrics leave that, as other scorers do.
_SPLIT_AT_APOSTROPHE = re.compile(r"(?<=\w) (?=&apos;\w)|(?<=\w&apos;) (?=\w)")
MODEL_MARKS = (
    *MARKS[:-1],
    Mark(r"(?:&apos;|')s|l(?:&apos;|')", lambda text: _SPLIT_AT_APOSTROPHE.sub("", text)),
    MARKS[-1],
)


def undone(text: str, marks: Sequence[Mark] = MARKS) -> str:
    for mark in marks:
        text = mark.undo(text)
    return " ".join(text.split())


def marks_unknown_to(tokenizer: Tokenizer) -> list[Mark]:
    """A model that was trained on a mark has words with it. Subwords can spell anything."""
    words = tokenizer.vocabulary.tokens if tokenizer.unit == "word" else []
    return [mark for mark in MODEL_MARKS if not any(map(re.compile(mark.word).fullmatch, words))]
