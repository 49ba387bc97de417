"""Keyed randomness: every draw is a function of the seed, a purpose and a place."""

import zlib
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from lmbucket.errors import require_integer


def _sequence(seed: int, purpose: str, epoch: int, index: int) -> np.random.SeedSequence:
    # A spawn key, because entropy lists collide ([1, 2] and [1, 2, 0]) and so does seed + epoch.
    key = (zlib.crc32(purpose.encode()), epoch, index)
    return np.random.SeedSequence(require_integer("seed", seed, 0), spawn_key=key)


def keyed_generator(seed: int, purpose: str, epoch: int = 0, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, epoch, index))


def keyed_seed(seed: int, purpose: str, epoch: int = 0, index: int = 0) -> int:
    """Returns a 31-bit seed, for generators that take an integer (MXNet's and the kernels')."""
    return int(_sequence(seed, purpose, epoch, index).generate_state(1)[0]) >> 1


def count_heads(generator: np.random.Generator, tosses: ArrayLike) -> np.ndarray:
    """Draws `generator.binomial(tosses, 0.5)` as NumPy did before 2.5.

    RandomState keeps the old algorithm for good. It differs only in using up a draw for no tosses.
    """
    tosses = np.asarray(tosses)
    heads = np.zeros(tosses.shape, np.int64)
    tossed = tosses > 0
    heads[tossed] = np.random.RandomState(generator.bit_generator).binomial(tosses[tossed], 0.5)
    return heads


@cache
def draws_checksum() -> int:
    """Returns the checksum of a sample of each kind of draw that batches are made from.

    NumPy may change a Generator's algorithms in any release, and this then changes too.
    """
    generator = keyed_generator(0, "checksum")
    samples = [
        generator.random(4096) * 2**53,
        generator.integers(2**31, size=4096),
        generator.integers(np.arange(1, 4096) ** 3),
        generator.permutation(4096),  # which shuffles
        generator.choice(100, 50, replace=False),
        generator.choice(20_000, 4096, replace=False),  # by another algorithm
        generator.choice(3, 4096, p=[0.2, 0.3, 0.5]),
    ]
    return zlib.crc32(np.concatenate(samples).astype("<i8").tobytes())
