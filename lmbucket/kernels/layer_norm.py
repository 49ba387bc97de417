"""Dropout, a residual sum and LayerNorm or RMSNorm in one pass. Its twins are Gluon blocks."""

from collections.abc import Sequence

import numpy as np

from lmbucket.kernels.native import Workspace, address, library, new_struct, with_optional_bias
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count


def _require_shape(shape: tuple[int, ...], *arrays: np.ndarray | None) -> None:
    for array in arrays:
        if array is not None and array.shape != shape:
            raise ValueError(f"layer normalisation needs arrays of shape {shape}")


class LayerNorm:
    """`backward` reads the sum that the last `forward` left in its `branch`."""

    def __init__(self, epsilon: float, *, rms: bool = False) -> None:
        self._epsilon = epsilon
        self._rms = rms
        self._space = Workspace()

    def forward(
        self,
        branch: np.ndarray,
        residual: np.ndarray | None,
        gamma_and_beta: Sequence[np.ndarray],
        out: np.ndarray,
        rate: float = 0.0,
        seed: int = 0,
        *,
        of_residual: bool = False,
    ) -> np.ndarray:
        """Turns `branch` into `residual + dropout(branch)`, and returns its normalised form in
        `out`; or with `of_residual`, the residual's. Beta may be left out."""
        rows, width = branch.shape
        gamma, beta = with_optional_bias(gamma_and_beta)
        if of_residual and residual is None:
            raise ValueError("there is no residual to normalise")
        _require_shape((rows, width), residual, out)
        _require_shape((width,), gamma, beta)
        self._forward_job = new_struct(
            "layer_norm",
            rows=rows,
            width=width,
            branch=address(branch),
            residual=address(residual),
            gamma=address(gamma),
            beta=address(beta),
            out=address(out),
            means=address(self._space("means", rows)),
            inverse_stds=address(self._space("inverse_stds", rows)),
            seed=seed,
            rate=rate,
            epsilon=self._epsilon,
            rms=self._rms,
            of_residual=of_residual,
        )
        launch(library().layer_norm_forward, self._forward_job)
        return out

    def backward(
        self,
        d_out: np.ndarray,
        d_carried: np.ndarray | None,
        d_residual: np.ndarray,
        d_branch: np.ndarray,
        gradients: Sequence[np.ndarray],
    ) -> None:
        """Writes `d_residual` and `d_branch`, either of which may be `d_out`, and adds to the
        `gradients` of gamma and beta.

        `d_carried` is the gradient that reached the sum by another way, and may be `d_residual`.
        """
        kernels, forward_job = library(), self._forward_job
        rows, width = forward_job.rows, forward_job.width
        d_gamma, d_beta = with_optional_bias(gradients)
        _require_shape((rows, width), d_out, d_carried, d_residual, d_branch)
        _require_shape((width,), d_gamma, d_beta)
        backward_job = new_struct(
            "layer_norm_gradients",
            d_out=address(d_out),
            d_carried=address(d_carried),
            d_residual=address(d_residual),
            d_branch=address(d_branch),
            d_gamma=address(d_gamma),
            d_beta=address(d_beta),
            scratch=address(self._space("scratch", kernels.layer_norm_scratch_size(width))),
        )
        kernels.layer_norm_backward(thread_count(), forward_job, backward_job)
