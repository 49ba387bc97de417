"""Which words a sampled softmax looks at, and the correction for those that it leaves out."""

from typing import NamedTuple

import numpy as np


class Candidates(NamedTuple):
    ids: np.ndarray  # ascending, and holding every label
    corrections: np.ndarray  # added to their logits


class CandidateSampler:
    """Draws `samples` distinct words, frequent ones more often and the commonest always.

    A drawn word's term in the softmax's denominator is divided by its chance of being drawn, and
    the batch's own labels are always there, so the denominator is right on average.
    """

    def __init__(self, counts: np.ndarray, samples: int) -> None:
        self._samples = min(samples, len(counts))
        # Flatter than the counts, because a model gives rare words more than their share.
        weights = (counts + 1.0) ** 0.75
        ordered = np.sort(weights)[::-1]
        # With the n heaviest certain, the others share the draws that are left.
        certain = np.arange(self._samples)
        factors = (self._samples - certain) / np.cumsum(ordered[::-1])[::-1][certain]
        factor = factors[np.argmax(factors * ordered[certain] <= 1 + 1e-9)]
        self.chances = np.minimum(1.0, weights * factor)
        self._edges = np.cumsum(self.chances)[:-1]

    def draw(self, labels: np.ndarray, generator: np.random.Generator) -> Candidates:
        # Evenly spaced points from one random start: each word is hit with exactly its chance.
        points = generator.random() + np.arange(self._samples)
        ids = np.union1d(np.searchsorted(self._edges, points, "right"), labels).astype(np.int32)
        corrections = -np.log(self.chances[ids], dtype=np.float32)
        corrections[np.searchsorted(ids, labels)] = 0
        return Candidates(ids, corrections)
