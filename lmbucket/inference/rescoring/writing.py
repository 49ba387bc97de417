"""How texts are written: in capitals or not, and with or without spaces between words."""

from collections.abc import Collection, Iterable

import regex

from lmbucket.text.paragraphs import UNSPACED_LETTERS

_WORD = regex.compile(rf"[{UNSPACED_LETTERS}]|[^\s{UNSPACED_LETTERS}]+")
_LONGEST_MEAN_WORD = 4  # in characters, of Chinese or Japanese that was split into words


def count_words(text: str) -> int:
    """Returns the number of words. In a script without spaces, each character counts as one."""
    return len(_WORD.findall(text))


def _count(pattern: str, texts: Iterable[str]) -> int:
    return sum(len(regex.findall(pattern, text)) for text in texts)


def in_unspaced_script(texts: Collection[str]) -> bool:
    return 2 * _count(f"[{UNSPACED_LETTERS}]", texts) > sum(map(count_words, texts))


def is_chinese(texts: Collection[str]) -> bool:
    """Returns whether the texts are Chinese.

    Japanese has Chinese characters too, among about as many kana.
    """
    han = _count(r"\p{Han}", texts)
    return in_unspaced_script(texts) and han > 0.9 * _count(f"[{UNSPACED_LETTERS}]", texts)


def lacks_word_breaks(texts: Collection[str]) -> bool:
    words = [word for text in texts for word in text.split()]
    return in_unspaced_script(texts) and len("".join(words)) > _LONGEST_MEAN_WORD * len(words)


def in_capitals(texts: Collection[str]) -> bool:
    """Returns whether most texts are in capitals, as many recognisers write everything.

    Tags such as <unk> may still be in lower case.
    """
    return sum(map(str.isupper, texts)) > sum(text != text.upper() for text in texts)


def knows_lower_case(tokens: Collection[str]) -> bool:
    """Returns whether a vocabulary has a fair number of tokens in lower case.

    It goes by their last characters, since a first one may only mark a word's start.
    """
    ends = [token[-1:] for token in tokens]
    return 2 * sum(map(str.islower, ends)) > sum(map(str.isupper, ends))
