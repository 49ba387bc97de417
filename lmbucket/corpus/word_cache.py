"""Looks words up a block at a time, without making a Python string of each.

A word of up to 15 bytes, with its length, fills two 64-bit integers. These are compared whole with
a cached word's, so the result is exact; whatever is longer or not cached goes to the dictionary.
"""

import re
from collections.abc import Callable

import numpy as np

from lmbucket.tokenization.splitting import TextRules, slices

_SLOT_BITS = 18
_KEY_BYTES = 15
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_LOW_MASKS = np.array([(1 << 8 * min(size, 8)) - 1 for size in range(17)], np.uint64)
_HIGH_MASKS = _LOW_MASKS[np.clip(np.arange(17) - 8, 0, 7)]
_LENGTH_TAGS = np.arange(17, dtype=np.uint64) << np.uint64(56)
_IN_WORD = bytes(byte > 127 or not chr(byte).isspace() for byte in range(256))
_WIDE_SPACE = re.compile(r"[^\S\0-\x7f]")

Block = tuple[np.ndarray, np.ndarray]  # all the ids, and each sentence's length


def word_bytes(text: str) -> tuple[bytes, np.ndarray]:
    """Returns the UTF-8 with a space before it and 16 after, and a mask of its words' bytes."""
    if not text.isascii():
        text = _WIDE_SPACE.sub(" ", text)
    data = f" {text}{' ' * 16}".encode()
    return data, np.frombuffer(data.translate(_IN_WORD), bool)


class WordCache:
    """`encode` gives what `number_of` gives for each of `rules.words`, several times faster."""

    def __init__(self, number_of: Callable[[str], int], rules: TextRules) -> None:
        self._number_of = number_of
        self._rules = rules
        self._low, self._high = np.zeros((2, 1 << _SLOT_BITS), np.uint64)
        self._numbers = np.zeros(1 << _SLOT_BITS, np.int32)

    def encode(self, sentences: list[str]) -> Block:
        numbers = []
        ends = []
        total = 0
        for piece in slices("\n".join([*sentences, ""])):
            data, in_word = word_bytes(self._rules.spaced(piece))
            edges = np.flatnonzero(in_word[1:] != in_word[:-1]) + 1
            starts, stops = edges[::2].copy(), edges[1::2]
            breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            ends.append(total + np.searchsorted(starts, breaks))
            numbers.append(self._look_up(data, starts, stops))
            total += len(starts)
        return np.concatenate(numbers), np.diff(np.concatenate(ends), prepend=0)

    def _look_up(self, data: bytes, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        sizes = np.minimum(stops - starts, _KEY_BYTES + 1)
        eight_bytes_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        low = eight_bytes_at[starts] & _LOW_MASKS[sizes]
        high = eight_bytes_at[starts + 8] & _HIGH_MASKS[sizes] | _LENGTH_TAGS[sizes]
        mixed = (low ^ high * _MULTIPLIERS[1]) * _MULTIPLIERS[0]
        slots = (mixed >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        numbers = self._numbers[slots]
        missed = np.flatnonzero((self._low[slots] != low) | (self._high[slots] != high))
        spans = zip(starts[missed].tolist(), stops[missed].tolist(), strict=True)
        numbers[missed] = [self._number_of(data[start:stop].decode()) for start, stop in spans]
        short = missed[sizes[missed] <= _KEY_BYTES]
        filled, first = np.unique(slots[short], return_index=True)
        for cache, values in ((self._low, low), (self._high, high), (self._numbers, numbers)):
            cache[filled] = values[short[first]]
        return numbers
