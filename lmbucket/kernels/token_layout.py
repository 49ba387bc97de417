"""Where the real tokens of a padded batch lie once the padding is gone."""

from functools import cached_property

import numpy as np


class TokenLayout:
    """Tokens lie step after step, longest row first. Rows of no tokens are left out.

    A *history* holds a first state for each row that is kept, and then one for each token.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        # The padded batch's rows that are kept, longest first.
        self.order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        sorted_lengths = lengths[self.order]
        is_token = np.arange(sorted_lengths[0])[:, None] < sorted_lengths  # (time, row)
        steps, ranks = np.nonzero(is_token)
        self.places = self.order[ranks], steps  # each token's (row, time) in the padded batch
        self.ranks = ranks.astype(np.int32)  # each token's row among the kept ones
        # Each step's first token, and then the number of tokens.
        self.starts = np.concatenate([[0], np.cumsum(is_token.sum(axis=1))])
        # Each kept row's last token.
        self.last_tokens = self.starts[sorted_lengths - 1] + np.arange(len(sorted_lengths))

    @cached_property
    def before(self) -> np.ndarray:
        """For each token, the place in a history of the state that it starts from."""
        firsts = np.concatenate([[0], self.starts + len(self.order)])
        return (firsts[self.places[1]] + self.ranks).astype(np.int32)
