"""What an unknown word costs beyond its one token: its spelling, a byte at a time."""

import math
from collections import Counter
from functools import lru_cache
from statistics import fmean

from lmbucket.tokenization.special_tokens import UNK
from lmbucket.tokenization.tokenizer import Tokenizer

_EDGE = b" "  # before and after each word
_MOST_WORDS = 50_000
_RECENT_WORDS = 256  # a list's hypotheses repeat theirs; few, since junk may be of any length


class Speller:
    """A bigram model of the bytes in a vocabulary's own entries, with Witten-Bell smoothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        words = [
            _EDGE + token.encode(errors="replace") + _EDGE
            for token in vocabulary.tokens[:_MOST_WORDS]
        ]
        self._pairs = Counter(word[at : at + 2] for word in words for at in range(len(word) - 1))
        self._bytes = Counter(b"".join(word[1:] for word in words))
        self._before = Counter(b"".join(word[:-1] for word in words))
        self._followers = Counter(pair[0] for pair in self._pairs)
        self._pair_cost = lru_cache(None)(self._cost_of_pair)
        self._word_cost = lru_cache(_RECENT_WORDS)(self._cost_of_word)
        # Text may hold the unknown token itself, for a word whose spelling is lost.
        typical = fmean(map(self._cost_of_word, words[:: len(words) // 500 + 1]))
        self._lost = dict.fromkeys((UNK, vocabulary.unk), typical)

    def _cost_of_pair(self, pair: bytes) -> float:
        kinds, followers = len(self._bytes), self._followers[pair[0]] or 1
        alone = (self._bytes[pair[1]] + kinds / 256) / (self._bytes.total() + kinds)
        return -math.log(
            (self._pairs[pair] + followers * alone) / (self._before[pair[0]] + followers)
        )

    def _cost_of_word(self, word: bytes) -> float:
        return sum(self._pair_cost(word[at : at + 2]) for at in range(len(word) - 1))

    def cost(self, text: str) -> tuple[float, int]:
        """Of all that is unknown in a text, and how many characters that is."""
        parts = self._tokenizer.unknown_parts(text)
        costs = (
            self._lost.get(own) or self._word_cost(_EDGE + own.encode() + _EDGE) for own in parts
        )
        return math.fsum(costs), sum(map(len, parts))


speller_of = lru_cache(4)(Speller)
