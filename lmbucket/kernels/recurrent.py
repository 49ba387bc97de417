"""A recurrent layer over packed tokens. Its twins are Gluon's LSTM, GRU, RNN and LSTMPCell."""

import ctypes
import math
from collections.abc import Mapping, Sequence

import numpy as np

from lmbucket.kernels.native import COUNT, POINTER, Precision, Workspace, address, fields
from lmbucket.kernels.product import Linear
from lmbucket.kernels.rows import drop_out
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.threads import thread_count

GATES = {"lstm": 4, "gru": 3, "rnn": 1, "rnn_relu": 1}  # in the order that the C numbers the cells
PARAMETERS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")
PROJECTION = "h2r_weight"  # an LSTM's fifth parameter, if its output is narrower than its cell


def fused_shapes(gates: int, hidden: int, below: Sequence[int]) -> list[tuple[int, ...]]:
    """The pieces of the RNN operator's one vector, for layers that read these widths: every
    layer's weights, and then every layer's biases. `gates` is a weight's rows."""
    return [*((gates, n) for own in below for n in (own, hidden)), *[(gates,)] * 2 * len(below)]


def by_layer(
    pieces: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]
) -> list[dict[str, np.ndarray]]:
    """Views of each layer's `PARAMETERS`, from those pieces or from the vector as one piece."""
    if len(pieces) == 1:
        pieces = np.split(pieces[0], np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
    shaped = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    weights, biases = shaped[: len(shaped) // 2], shaped[len(shaped) // 2 :]
    return [
        dict(zip(PARAMETERS, weights[at : at + 2] + biases[at : at + 2], strict=True))
        for at in range(0, len(weights), 2)
    ]


class _Layer(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "cell", "steps", "hidden", "width", "from_zeros"),
        *fields(POINTER, "starts", "h2h_bias", "h2h_weight", "projection", "gates", "echoes"),
        *fields(POINTER, "outputs", "cells", "unprojected"),
        *fields(POINTER, "d_outputs", "d_cells", "d_unprojected", "d_first"),
    )


class PackedRecurrent:
    """Call `use` first, and again whenever the weights have changed.

    What a layer returns lives in its own buffers, until its next `forward`.
    """

    def __init__(self, cell: str, precision: Precision = "float32") -> None:
        self._cell, self._space, self._layer = cell, Workspace(), _Layer(list(GATES).index(cell))
        self._i2h, self._h2h, self._dropped_h2h, self._h2r = (Linear(precision) for _ in range(4))

    def use(self, weights: Mapping[str, np.ndarray]) -> "PackedRecurrent":
        """Parameters by Gluon's names."""
        self._i2h.use(weights["i2h_weight"], weights["i2h_bias"])
        gates, width = self._h2h.use(weights["h2h_weight"], weights["h2h_bias"]).shape
        hidden, self._projected = gates // GATES[self._cell], PROJECTION in weights
        found = self._h2r.use(weights[PROJECTION]).shape if self._projected else (hidden, hidden)
        if found != (width, hidden) or self._i2h.shape[0] != hidden * GATES[self._cell]:
            raise ValueError(f"these weights are not those of one {self._cell} layer")
        self._layer.hidden, self._layer.width = hidden, width
        self._layer.h2h_bias = address(self._h2h.bias)
        self.state_widths = [width, hidden] if self._cell == "lstm" else [width]
        return self

    def forward(
        self,
        layout: TokenLayout,
        inputs: np.ndarray,
        state: Sequence[np.ndarray] | None = None,
        weight_drop: float = 0.0,
        seed: int = 0,
    ) -> list[np.ndarray]:
        """Each token's h (and c), from (tokens, width) inputs and the padded rows' first state."""
        layer, space = self._layer, self._space
        rows, tokens = len(layout.order), len(layout.ranks)
        histories = []
        for number, width in enumerate(self.state_widths):
            histories.append(history := space("hc"[number], rows + tokens, width))
            history[:rows] = 0 if state is None else state[number][layout.order]
        h2h = self._h2h
        if weight_drop:
            kept = drop_out(h2h.weight, weight_drop, seed, space("dropped", *h2h.shape))
            h2h = self._dropped_h2h.use(kept)
        shape = tokens, h2h.shape[0]
        gates = histories[0][rows:] if GATES[self._cell] == 1 else space("gates", *shape)
        echoes = space("echoes", *shape) if self._cell == "gru" else gates
        unprojected = space("unprojected", tokens, layer.hidden) if self._projected else None
        layer.steps, layer.from_zeros = len(layout.starts) - 1, state is None
        layer.starts = address(layout.starts, np.int64)
        layer.gates, layer.echoes = address(self._i2h.forward(inputs, gates)), address(echoes)
        layer.outputs, layer.cells = address(histories[0]), address(histories[-1])
        layer.unprojected = address(unprojected)
        self._pass = layout, inputs, histories, gates, echoes, unprojected, h2h, weight_drop, seed
        self._run("recurrent_forward", h2h, transposed=True)
        return [history[rows:] for history in histories]

    def backward(
        self,
        d_outputs: np.ndarray,
        gradients: Mapping[str, np.ndarray],
        d_states: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Add to the weights' gradients and return the inputs'. Once for each `forward`, whose
        outputs must be unchanged. `d_outputs` is used up.

        `d_states` come as the gradients of the padded rows' last states, and become the first's.
        """
        layout, inputs, histories, gates, echoes, unprojected, h2h, weight_drop, seed = self._pass
        layer, space, order = self._layer, self._space, layout.order
        if d_outputs.shape != (len(inputs), layer.width):
            raise ValueError(f"gradients {d_outputs.shape} do not fit the layer's outputs")
        if GATES[self._cell] == 1:
            gates = echoes = d_outputs
        d_cells, d_unprojected = space("d_hidden", 2, len(order), layer.hidden)
        d_cells[:] = d_states[1][order] if len(d_states) > 1 else 0
        d_first = np.zeros((len(order), layer.width), np.float32) if d_states else None
        if d_states:
            d_outputs[layout.last_tokens] += d_states[0][order]
        layer.echoes, layer.d_outputs, layer.d_first = map(address, (echoes, d_outputs, d_first))
        layer.d_cells, layer.d_unprojected = address(d_cells), address(d_unprojected)
        self._run("recurrent_backward", h2h, transposed=False)
        for padded, kept in zip(d_states, (d_first, d_cells), strict=False):
            padded[order] = kept
        if unprojected is not None:
            self._h2r.weight_gradient(unprojected, d_outputs, gradients[PROJECTION])
        d_h2h = space("dropped", *h2h.shape) if weight_drop else gradients["h2h_weight"]
        h2h.weight_gradient(
            histories[0], echoes, d_h2h, gradients["h2h_bias"],
            input_ids=layout.before, add=not weight_drop,
        )  # fmt: skip
        if weight_drop:
            drop_out(d_h2h, weight_drop, seed, gradients["h2h_weight"], add=True)
        self._i2h.weight_gradient(inputs, gates, gradients["i2h_weight"], gradients["i2h_bias"])
        return self._i2h.input_gradient(gates, space("d_inputs", *inputs.shape))

    def _run(self, kernel: str, h2h: Linear, transposed: bool) -> None:
        layer, packed = self._layer, h2h.packed(transposed=transposed)
        layer.h2h_weight = packed.address
        layer.projection = self._h2r.packed(transposed=transposed).address if self._projected else 0
        getattr(packed.kernels, kernel)(thread_count(), ctypes.byref(layer))
