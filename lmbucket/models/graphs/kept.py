"""What the steps that mix positions keep between passes, while a text grows token by token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Memory = Mapping[Any, Any]  # one text's, by the place of the step that left it


class CannotKeep(Exception):
    """A new token needs more of the earlier ones than the steps keep."""


class Kept:
    """In a pass's arrays, row n's new tokens are those from `firsts[n]` up to `ends[n]`.

    Steps read each row's memory of its earlier tokens from `before`, and write to `after`.
    """

    def __init__(self, firsts: np.ndarray, ends: np.ndarray, before: Sequence[Memory]) -> None:
        self.firsts = firsts
        self.ends = ends
        self.before = before
        self.after: list[dict[Any, Any]] = [{} for _ in before]

    def new_tokens(self, wanted: np.ndarray) -> np.ndarray:
        """Returns a (row, time) mask of the new tokens, which must include all that is wanted."""
        rows, steps = wanted.shape
        if rows != len(self.ends) or steps < self.ends.max():
            raise CannotKeep
        times = np.arange(steps)
        is_new = (times >= self.firsts[:, None]) & (times < self.ends[:, None])
        if (wanted & ~is_new).any():
            raise CannotKeep
        return is_new
