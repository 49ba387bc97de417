"""Where the real tokens of a padded batch lie once the padding is gone."""

from functools import cached_property

import numpy as np


class TokenLayout:
    """Tokens lie step after step, longest row first. Rows of no tokens are left out.

    A *history* holds a first state for each row that is kept, and then one for each token.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        ordered = lengths[self.order]
        real = np.arange(ordered[0])[:, None] < ordered  # (time, row)
        steps, ranks = np.nonzero(real)
        self.places = self.order[ranks], steps  # each token's (row, time) in the padded batch
        self.ranks = ranks.astype(np.int32)  # each token's row among the kept ones
        self.starts = np.concatenate([[0], np.cumsum(real.sum(axis=1))])
        self.last_tokens = self.starts[ordered - 1] + np.arange(len(ordered))

    @cached_property
    def before(self) -> np.ndarray:
        """For each token, the place in a history of the state that it starts from."""
        firsts = np.concatenate([[0], self.starts + len(self.order)])
        return (firsts[self.places[1]] + self.ranks).astype(np.int32)
