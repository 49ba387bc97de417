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
    # Whether it is markup only if every word of every text has it. `ls|wc` is the text's own.
    in_every_word: bool = False


def _without_factors(text: str) -> str:
    return " ".join(word.partition("|")[0] for word in text.split())


def _joined_pieces(text: str) -> str:
    return text.replace(" ", "").replace("▁", " ") if text.lstrip().startswith("▁") else text


# In the reverse of the order in which a toolkit puts them in.
MARKS = (
    Mark(r"\|\d+-\d+\|", lambda text: re.sub(r"(?<!\S)\|\d+-\d+\|(?!\S)", "", text)),  # segments
    Mark("</?s>", lambda text: re.sub(r"^\s*<s>(?!\S)|(?<!\S)</s>\s*$", "", text)),  # Sphinx's
    Mark(_FACTORED_WORD, _without_factors, in_every_word=True),  # sun|NN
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


def undone(texts: Sequence[str], marks: Sequence[Mark] = MARKS) -> list[str]:
    """Returns the texts without these marks. A text that has none stays exactly as it is."""
    plain = texts
    for mark in marks:
        words = (word for text in plain for word in text.split())
        if not mark.in_every_word or all(map(re.compile(mark.word).fullmatch, words)):
            plain = list(map(mark.undo, plain))
    pairs = zip(texts, plain, strict=True)
    return [old if new == old else " ".join(new.split()) for old, new in pairs]


def marks_unknown_to(tokenizer: Tokenizer) -> list[Mark]:
    """Returns the marks that no word of the model's shows, so that it was not trained on them.

    For a model of subwords, which can spell anything, that is all of them.
    """
    words = tokenizer.vocabulary.tokens if tokenizer.unit == "word" else []
    return [mark for mark in MODEL_MARKS if not any(map(re.compile(mark.word).fullmatch, words))]
