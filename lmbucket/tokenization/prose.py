"""From tokens back to text that reads as prose."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import regex

from lmbucket.tokenization.special_tokens import NEVER_SPLIT, any_of
from lmbucket.tokenization.tokenizer import Tokenizer

# Those that are joined to a neighbour, at the start of a word.
_MARK = r"""[,.?!:;\\%()\[\]{}¿¡'"„“`\p{Sc}]"""
_LEADING_MARKS = regex.compile(rf"(?<!\S)(?:(?!{any_of(NEVER_SPLIT)}){_MARK})+")


@cache
def _joiner(language: str) -> Any:
    from sacremoses import MosesDetokenizer  # slow to import

    return MosesDetokenizer(language)


def is_prose_joined(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer splits punctuation off, so that it must be joined again."""
    return tokenizer.rules.split_punctuation or '"BertPreTokenizer"' in (tokenizer.document or "")


def prose_decoder(tokenizer: Tokenizer) -> Callable[[Iterable[int]], str]:
    """Returns a `decode` that joins punctuation again, where the tokenizer split it off."""
    if not is_prose_joined(tokenizer):
        return tokenizer.decode
    joiner = _joiner(tokenizer.rules.language or "en")

    def decode(ids: Iterable[int]) -> str:
        text = tokenizer.decode(ids)
        if tokenizer.unit == "subword":
            # A model may continue a mark as if it were a word. The mark keeps its place even so.
            text = _LEADING_MARKS.sub(lambda marks: " ".join(marks[0]) + " ", text)
        return joiner.detokenize(text.split(), unescape=False)

    return decode
