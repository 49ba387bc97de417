"""What an unknown word costs beyond its one token: its spelling, a byte at a time."""

import math
from collections import Counter
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from lmbucket.tokenization.special_tokens import UNK
from lmbucket.tokenization.tokenizer import Tokenizer

_EDGE = b" "  # before and after each word
_MAX_WORDS = 50_000
_RECENT_WORDS = 256  # a list's hypotheses repeat theirs; few, since junk may be of any length


class SpellingCost(NamedTuple):
    nats: float
    characters: int  # that are spelt out


class Speller:
    """A bigram model of the bytes in a vocabulary's own entries, with Witten-Bell smoothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        words = [
            _EDGE + token.encode(errors="replace") + _EDGE
            for token in vocabulary.tokens[:_MAX_WORDS]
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
        """Returns the surprisal of the second byte after the first."""
        first, second = pair
        byte_types = len(self._bytes)
        followers = max(self._followers[first], 1)
        unigram = (self._bytes[second] + byte_types / 256) / (self._bytes.total() + byte_types)
        bigram = (self._pairs[pair] + followers * unigram) / (self._before[first] + followers)
        return -math.log(bigram)

    def _cost_of_word(self, word: bytes) -> float:
        return sum(self._pair_cost(word[at : at + 2]) for at in range(len(word) - 1))

    def _cost_of_part(self, part: str) -> float:
        if part in self._lost:
            return self._lost[part]
        return self._word_cost(_EDGE + part.encode() + _EDGE)

    def cost(self, text: str) -> SpellingCost:
        """Returns the cost of spelling out all that the tokenizer does not know in a text."""
        parts = self._tokenizer.unknown_parts(text)
        return SpellingCost(math.fsum(map(self._cost_of_part, parts)), sum(map(len, parts)))


speller_of = lru_cache(4)(Speller)
NOTHING_TO_SPELL = SpellingCost(0.0, 0)
