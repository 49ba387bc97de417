"""Finds the sentences of one store that also stand in another."""

from collections.abc import Iterator

import numpy as np

from lmbucket.corpus.store import Store

_BLOCK_TOKENS = 1 << 18


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of the input changes about half of the output's."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def _sentence_hashes(store: Store) -> Iterator[np.ndarray]:
    """In blocks, 64 bits a sentence: the sum of a hash of each id with its position."""
    first = 0
    while first < len(store):
        stop = int(np.searchsorted(store.offsets, store.offsets[first] + _BLOCK_TOKENS))
        stop = min(stop, len(store))
        ids = store.tokens[store.offsets[first] : store.offsets[stop]].astype(np.int64)
        bounds = store.offsets[first : stop + 1] - store.offsets[first]
        positions = np.arange(1, len(ids) + 1) - np.repeat(bounds[:-1], np.diff(bounds))
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum(_mix((positions << 32 | ids).view(np.uint64)), out=sums[1:])
        yield np.diff(sums[bounds])
        first = stop


def repeated_sentences(held_out: Store, training: Store) -> np.ndarray:
    """The indices of held-out sentences whose ids are those of a training sentence."""
    distinct, which = np.unique(np.concatenate([*_sentence_hashes(held_out)]), return_inverse=True)
    seen = np.zeros(len(distinct), bool)
    for hashes in _sentence_hashes(training):
        at = np.searchsorted(distinct, hashes) % len(distinct)
        seen[at[distinct[at] == hashes]] = True
    return np.flatnonzero(seen[which])
