"""Words that are to be tagged: finding them in a text, and giving each its own pieces."""

from collections.abc import Sequence
from itertools import chain

import regex

from lmbucket.errors import LmbucketError
from lmbucket.tokenization.tokenizer import Tokenizer

# As BERT divides a text: each punctuation mark, ASCII sign and Chinese character stands alone.
_ALONE = r"\p{P}\p{Ideographic}$+<=>^`|~"
_WORD = regex.compile(rf"[{_ALONE}]\p{{M}}*|[^\s{_ALONE}]+")


def word_spans(text: str, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Returns each word's start and end. A vocabulary of whole words has its own rules."""
    if tokenizer.unit == "word":
        return tokenizer.rules.word_spans(text)
    return [match.span() for match in _WORD.finditer(text)]


def needs_leading_space(tokenizer: Tokenizer) -> bool:
    """Returns whether a word's tokens include the space before it, as byte-level ones do."""
    if tokenizer.unit != "subword":
        return False
    return tokenizer.encode("a b") != tokenizer.encode("a") + tokenizer.encode("b")


def word_pieces(sentences: Sequence[Sequence[str]], tokenizer: Tokenizer) -> list[list[list[int]]]:
    """Returns the ids of each word of each sentence. A word has at least one."""
    space = " " if needs_leading_space(tokenizer) else ""
    words = list(dict.fromkeys(chain.from_iterable(sentences)))
    if tokenizer.unit == "subword":
        encoded = tokenizer.encode_words([space + tokenizer.rules.cleaned(word) for word in words])
    else:
        encoded = tokenizer.encode_batch(words)
    pieces = dict(zip(words, encoded, strict=True))
    unknown = tokenizer.vocabulary.unk_id
    for word in words:
        if not pieces[word] and unknown is None:
            raise LmbucketError(f"the tokenizer has no token for the word {word!r}; remove it")
        pieces[word] = pieces[word] or [int(unknown or 0)]
    return [[pieces[word] for word in sentence] for sentence in sentences]
