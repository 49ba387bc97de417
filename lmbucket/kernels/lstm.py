"""The packed LSTM layer. Its twin is gluon.rnn.LSTM, whose parameters it reads."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from lmbucket.kernels.native import COUNT, POINTER, Workspace, address, library
from lmbucket.threads import thread_count

PARAMETERS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class _Layer(ctypes.Structure):
    _fields_ = (
        *_fields(COUNT, "steps", "input_size", "hidden"),
        *_fields(POINTER, "starts", "input", *PARAMETERS, "first_h", "first_c"),
        *_fields(POINTER, "gates", "cells", "output", "previous", "packed"),
    )


class _Gradients(ctypes.Structure):
    _fields_ = _fields(POINTER, "output", "input", *PARAMETERS, "cell")


class Packing:
    """The real tokens of a padded batch, step after step, longest row first."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        ordered = lengths[self.order]
        real = np.arange(ordered[0])[:, None] < ordered  # (time, row)
        steps, ranks = np.nonzero(real)
        self.places = self.order[ranks], steps  # each token's (row, time) in the padded batch
        self.starts = np.concatenate([[0], np.cumsum(real.sum(axis=1))])
        self.last_tokens = self.starts[ordered - 1] + np.arange(len(ordered))


class PackedLstm:
    """One layer. What it returns lives in its own buffers, until the next `forward`."""

    def __init__(self) -> None:
        self._space = Workspace()

    def forward(
        self,
        packing: Packing,
        inputs: np.ndarray,
        weights: Sequence[np.ndarray],
        state: Sequence[np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each token's h and c, from (tokens, width) inputs and the padded rows' first (h, c)."""
        (tokens, input_size), hidden, space = inputs.shape, weights[1].shape[1], self._space
        first = [None, None] if state is None else [part[packing.order] for part in state]
        cells, output = space("cells", tokens, hidden), space("output", tokens, hidden)
        arrays = [inputs, *weights, *first, space("gates", tokens, 4 * hidden), cells, output]
        arrays += [space("previous", tokens, hidden), space("packed", 4 * hidden, hidden + 8)]
        self._alive = packing, arrays  # backward reads them through their addresses
        starts = address(packing.starts, np.int64)
        steps = len(packing.starts) - 1
        self._layer = _Layer(steps, input_size, hidden, starts, *map(address, arrays))
        library().lstm_forward(thread_count(), ctypes.byref(self._layer))
        return output, cells

    def backward(self, d_output: np.ndarray, d_weights: Sequence[np.ndarray]) -> np.ndarray:
        """Add to the weights' gradients and return the inputs'. Once for each `forward`."""
        layer, rows = self._layer, len(self._alive[0].order)
        d_input = self._space("d_input", len(d_output), layer.input_size)
        arrays = [d_output, d_input, *d_weights, self._space("d_cell", rows, layer.hidden)]
        gradients = _Gradients(*map(address, arrays))
        library().lstm_backward(thread_count(), ctypes.byref(layer), ctypes.byref(gradients))
        return d_input
