"""Keyed randomness: every draw is a function of the seed, a purpose and a place."""

import zlib

import numpy as np

from lmbucket.errors import require_integer


def _sequence(seed: int, purpose: str, epoch: int, index: int) -> np.random.SeedSequence:
    # A spawn key, because entropy lists collide ([1, 2] and [1, 2, 0]) and so does seed + epoch.
    key = (zlib.crc32(purpose.encode()), epoch, index)
    return np.random.SeedSequence(require_integer("seed", seed, 0), spawn_key=key)


def keyed_generator(seed: int, purpose: str, epoch: int = 0, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, epoch, index))


def keyed_seed(seed: int, purpose: str, epoch: int = 0, index: int = 0) -> int:
    """A 31-bit seed, for generators that take a plain integer (MXNet's and the kernels')."""
    return int(_sequence(seed, purpose, epoch, index).generate_state(1)[0]) >> 1
