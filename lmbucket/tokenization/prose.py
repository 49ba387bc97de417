"""From tokens back to text that reads as prose."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from lmbucket.tokenization.tokenizer import Tokenizer


@cache
def _joiner(language: str) -> Any:
    from sacremoses import MosesDetokenizer  # slow to import

    return MosesDetokenizer(language)


def prose_decoder(tokenizer: Tokenizer) -> Callable[[Iterable[int]], str]:
    """Returns a `decode` that joins punctuation again, where the tokenizer split it off."""
    if not (
        tokenizer.rules.split_punctuation or '"BertPreTokenizer"' in (tokenizer.document or "")
    ):
        return tokenizer.decode
    joiner = _joiner(tokenizer.rules.language or "en")
    return lambda ids: joiner.detokenize(tokenizer.decode(ids).split(), unescape=False)
