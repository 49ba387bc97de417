"""Which words a sampled softmax looks at, and the correction for those that it leaves out."""

from typing import NamedTuple

import numpy as np


class Candidates(NamedTuple):
    ids: np.ndarray  # ascending, and holding every label
    corrections: np.ndarray  # added to their logits


class CandidateSampler:
    """Draws about `samples` words, frequent ones more often and the commonest always.

    The candidates are those and the batch's labels. Every candidate's logit, the label's too, is
    lowered by the log of its probability of being among them anyway, which makes the true
    distribution the one with the least loss. Leaving the label's logit alone would favour rare
    words.
    """

    def __init__(self, counts: np.ndarray, samples: int) -> None:
        samples = min(samples, len(counts))
        # Flatter than the counts, because a model gives rare words more than their share.
        weights = (counts + 1.0) ** 0.75
        ordered = np.sort(weights)[::-1]
        # With the n heaviest certain, the others share the draws that are left.
        certain = np.arange(samples)
        tail_sums = np.cumsum(ordered[::-1])[::-1]
        factors = (samples - certain) / tail_sums[certain]
        factor = factors[np.argmax(factors * ordered[certain] <= 1 + 1e-9)]
        self.probabilities = np.minimum(1.0, weights * factor)
        # The log-probability that one label is not the word.
        self._log_absent = np.log1p(-(counts + 1.0) / (counts + 1.0).sum())

    def draw(self, labels: np.ndarray, generator: np.random.Generator) -> Candidates:
        chosen = generator.random(len(self.probabilities)) < self.probabilities
        chosen[labels] = True
        ids = np.flatnonzero(chosen).astype(np.int32)
        in_no_other_label = np.exp((len(labels) - 1) * self._log_absent[ids])
        missed = (1 - self.probabilities[ids]) * in_no_other_label
        return Candidates(ids, -np.log1p(-missed).astype(np.float32))
