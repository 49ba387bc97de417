"""A way to run a language model over padded batches, on one context."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.candidates import Candidates
from lmbucket.models.language import LanguageBlock

States = Sequence[np.ndarray]
WINDOW_TOKENS = 4096  # scored at a time, however long the rows are


class ModelPath(ABC):
    """`inputs` and `labels` are (rows, time), and states (rows, width); None means zeros.

    The states that come back hold for rows that fill the batch's width, which are the only ones
    that can go on.
    """

    def __init__(self, block: LanguageBlock, ctx: mx.Context) -> None:
        self.block, self.ctx = block, ctx

    def zero_states(self, rows: int) -> list[np.ndarray]:
        return [np.zeros((rows, width), np.float32) for width in self.block.state_widths]

    def losses(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        states: States | None = None,
    ) -> tuple[np.ndarray, States]:
        """Each token's negative log-likelihood, 0 on padding, and the states after the end."""
        losses = np.zeros(inputs.shape, np.float32)
        width = max(1, WINDOW_TOKENS // len(inputs))
        for start in range(0, int(lengths.max()), width):
            window = np.s_[:, start : start + width]
            within = np.clip(lengths - start, 0, width)
            states = self._score(inputs[window], labels[window], within, states, losses[window])
        return losses, states or self.zero_states(len(inputs))

    @abstractmethod
    def _score(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        states: States | None,
        losses: np.ndarray,
    ) -> States:
        """Fill in `losses` for a window that has at least one real token."""

    @abstractmethod
    def learn(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        states: States | None,
        scale: float,
        seed: int,
        candidates: Candidates | None = None,
    ) -> tuple[float, States]:
        """Add the gradient of `scale` times the summed loss. Needs at least one real token."""
