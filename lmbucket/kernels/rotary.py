"""Rotary positions, after any RMSNorm of each head. Its twin is in models/transformer/gluon.py."""

import numpy as np

from lmbucket.kernels.native import Workspace, address, library, new_struct, strided_rows
from lmbucket.kernels.recording import launch


class Rotation:
    """Works in place on one layer's queries or keys. A row holds all heads."""

    def __init__(self, head_width: int, epsilon: float) -> None:
        self._head_width = head_width
        self._epsilon = epsilon
        self._space = Workspace()

    def forward(
        self, values: np.ndarray, turns: np.ndarray, gamma: np.ndarray | None, *, learns: bool
    ) -> None:
        """`turns` has each token's cosines, and then its sines. With `gamma`, each head is
        normalised first."""
        tokens, width = values.shape
        pairs, is_odd = divmod(turns.shape[1], 2)
        if (
            width % self._head_width
            or len(turns) != tokens
            or is_odd
            or 2 * pairs > self._head_width
            or (gamma is not None and gamma.shape != (self._head_width,))
        ):
            raise ValueError(f"cannot rotate {values.shape} by {turns.shape}")
        heads = width // self._head_width
        self._shape = values.shape
        self._normalised = inverse_rms = None
        if learns and gamma is not None:
            self._normalised = self._space("normalised", tokens * heads, self._head_width)
            inverse_rms = self._space("inverse_rms", tokens * heads)
        self._fields = {
            "tokens": tokens,
            "heads": heads,
            "head_width": self._head_width,
            "pairs": pairs,
            "turns": address(turns),
            "gamma": address(gamma),
            "epsilon": self._epsilon,
            "normalised": address(self._normalised),
            "inverse_rms": address(inverse_rms),
        }
        self._launch(values, backward=False)

    def backward(self, d_values: np.ndarray, d_gamma: np.ndarray | None) -> None:
        """Turns the results' gradient into the inputs', and adds to `d_gamma`."""
        if d_values.shape != self._shape or (self._fields["gamma"] and self._normalised is None):
            raise ValueError("a rotation's gradient must follow a pass of its shape that learns")
        self._launch(d_values, backward=True)
        if d_gamma is not None and self._normalised is not None:
            d_gamma += self._normalised.sum(axis=0)

    def _launch(self, values: np.ndarray, *, backward: bool) -> None:
        start, stride = strided_rows(values)
        job = new_struct("rotation", values=start, stride=stride, backward=backward, **self._fields)
        launch(library().rotate, job)
