"""Gathers the factors of one matrix's gradient, from all the steps that multiply by it."""

import numpy as np


class SharedGradient:
    """A sum of many thin products is one product of their factors, joined along `axis`."""

    def __init__(self, axis: int = 0) -> None:
        self._axis = axis
        self._uses = 0  # that have not yet gone backward
        self._factors: list[tuple[np.ndarray, np.ndarray]] = []

    def begin_use(self) -> None:
        self._uses += 1

    def note(self, first: np.ndarray, second: np.ndarray) -> None:
        self._factors.append((first, second))

    def end_use(self) -> tuple[np.ndarray, ...]:
        """Returns the two joined factors once the last use has gone backward, or else nothing."""
        self._uses -= 1
        if self._uses:
            return ()
        factors, self._factors = self._factors, []
        if len(factors) == 1:
            return factors[0]
        return tuple(np.concatenate(arrays, self._axis) for arrays in zip(*factors, strict=True))
