"""Dropout, a residual sum and layer normalisation in one pass. Its twin is nn.LayerNorm."""

import ctypes

import numpy as np

from lmbucket.kernels.native import COUNT, FLOAT, POINTER, Pair, Workspace, address, fields, library
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count


class _Normalisation(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "rows", "width"),
        *fields(POINTER, "branch", "residual", "gamma", "beta", "out", "means", "factors"),
        ("seed", COUNT),
        *fields(FLOAT, "rate", "epsilon"),
    )


class _Gradients(ctypes.Structure):
    _fields_ = fields(
        POINTER, "d_out", "d_carried", "d_sum", "d_branch", "d_gamma", "d_beta", "scratch"
    )


def _addresses(shape: tuple[int, ...], *arrays: np.ndarray | None) -> list[int | None]:
    if any(array is not None and array.shape != shape for array in arrays):
        raise ValueError(f"layer normalisation needs arrays of shape {shape}")
    return [address(array) for array in arrays]


class LayerNorm:
    """`backward` reads the sum that the last `forward` left in its `branch`."""

    def __init__(self, epsilon: float) -> None:
        self._epsilon, self._space = epsilon, Workspace()

    def forward(
        self,
        branch: np.ndarray,
        residual: np.ndarray | None,
        gamma_and_beta: Pair,
        out: np.ndarray,
        rate: float = 0.0,
        seed: int = 0,
    ) -> np.ndarray:
        """`branch` becomes `residual + dropout(branch)`, and `out` its normalised form."""
        rows, width = branch.shape
        moments = self._space("moments", 2, rows)
        self._held = branch, gamma_and_beta, moments  # the call has only their addresses
        self._call = _Normalisation(
            *(rows, width, *_addresses(branch.shape, branch, residual)),
            *(*_addresses((width,), *gamma_and_beta), *_addresses(branch.shape, out)),
            *(*map(address, moments), seed, rate, self._epsilon),
        )
        launch(library().layer_norm_forward, self._call)
        return out

    def backward(
        self,
        d_out: np.ndarray,
        d_carried: np.ndarray | None,
        d_residual: np.ndarray,
        d_branch: np.ndarray,
        gradients: Pair,
    ) -> None:
        """Fill in the third and fourth, either of which may be `d_out`, and add to `gradients`.

        `d_carried` is what reached the sum by another way, and may be `d_residual`.
        """
        shape, kernels = self._held[0].shape, library()
        scratch = self._space("scratch", kernels.layer_norm_scratch_size(shape[1]))
        back = _Gradients(
            *_addresses(shape, d_out, d_carried, d_residual, d_branch),
            *_addresses(shape[1:], *gradients),
            address(scratch),
        )
        kernels.layer_norm_backward(thread_count(), ctypes.byref(self._call), ctypes.byref(back))
