"""A recurrent layer over packed tokens. Its twins are Gluon's LSTM, GRU, RNN and LSTMPCell."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import divide

from lmbucket.kernels.native import Pointer, Precision, Workspace, address, enum_value, new_struct
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recording import launch
from lmbucket.kernels.rows import drop_out
from lmbucket.kernels.token_layout import TokenLayout

GATES = {"lstm": 4, "gru": 3, "rnn": 1, "rnn_relu": 1}
PARAMETERS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")
PROJECTION = "h2r_weight"  # an LSTM's fifth parameter, if its output is narrower than its cell


def fused_shapes(
    gates: int, hidden: int, below: Sequence[int], projection: int | None = None
) -> list[tuple[int, ...]]:
    """Returns the shapes of the pieces of the RNN operator's one vector: every layer's weights,
    and then every layer's biases. `gates` is a weight's rows, and `below` each layer's input
    width."""
    weights: list[tuple[int, ...]] = []
    biases: list[tuple[int, ...]] = []
    for input_width in below:
        weights += [(gates, input_width), (gates, projection or hidden)]
        if projection:
            weights.append((projection, hidden))
        biases += [(gates,), (gates,)]
    return weights + biases


def by_layer(
    pieces: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]
) -> list[dict[str, np.ndarray]]:
    """Returns views of each layer's parameters, from the pieces that `fused_shapes` describes or
    from the vector as one piece."""
    if len(pieces) == 1:
        pieces = np.split(pieces[0], np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
    shaped = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    weights = [piece for piece in shaped if piece.ndim == 2]
    biases = [piece for piece in shaped if piece.ndim == 1]
    layers = len(biases) // 2
    weight_names = (*PARAMETERS[:2], PROJECTION)[: len(weights) // layers]
    return [
        dict(zip((*weight_names, *PARAMETERS[2:]), [*own_weights, *own_biases], strict=True))
        for own_weights, own_biases in zip(
            divide(layers, weights), divide(layers, biases), strict=True
        )
    ]


class _Saved(NamedTuple):
    """What a forward pass leaves for the backward one. interface.h describes the arrays."""

    layout: TokenLayout
    inputs: np.ndarray
    from_zeros: bool
    histories: list[np.ndarray]  # of h, and for an LSTM of c
    gates: np.ndarray
    h2h_gates: np.ndarray
    unprojected: np.ndarray | None
    h2h: Linear  # after any weight drop
    weight_drop: float
    seed: int


class PackedRecurrent:
    """Call `set_weights` first, and again whenever the weights have changed.

    What a layer returns lives in its own buffers, until its next `forward`.
    """

    def __init__(self, cell: str, precision: Precision = "float32") -> None:
        self._cell = cell
        self._cell_constant = enum_value("cell", cell)
        self._space = Workspace()
        self._i2h = Linear(precision)
        self._h2h = Linear(precision)
        self._dropped_h2h = Linear(precision)
        self._h2r = Linear(precision)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> "PackedRecurrent":
        """Takes the parameters, by Gluon's names."""
        self._i2h.set_weights(weights["i2h_weight"], weights["i2h_bias"])
        self._h2h.set_weights(weights["h2h_weight"], weights["h2h_bias"])
        gates, width = self._h2h.shape
        hidden = gates // GATES[self._cell]
        self._is_projected = PROJECTION in weights
        if self._is_projected:
            self._h2r.set_weights(weights[PROJECTION])
            gives_width = self._h2r.shape == (width, hidden)
        else:
            gives_width = hidden == width
        if not gives_width or not self._i2h.shape[0] == gates == hidden * GATES[self._cell]:
            raise ValueError(f"these weights are not those of one {self._cell} layer")
        self._hidden = hidden
        self._width = width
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
        """Returns each token's h (and c), from (tokens, width) inputs and the padded rows' first
        state."""
        space = self._space
        rows, tokens = len(layout.order), len(layout.ranks)
        histories = []
        for number, width in enumerate(self.state_widths):
            history = space(f"history {number}", rows + tokens, width)
            history[:rows] = 0 if state is None else state[number][layout.order]
            histories.append(history)
        h2h = self._h2h
        if weight_drop:
            dropped = drop_out(h2h.weight, weight_drop, seed, space("dropped", *h2h.shape))
            h2h = self._dropped_h2h.set_weights(dropped)
        shape = tokens, h2h.shape[0]
        gates = histories[0][rows:] if GATES[self._cell] == 1 else space("gates", *shape)
        self._i2h.forward(inputs, gates)
        self._saved = _Saved(
            layout=layout,
            inputs=inputs,
            from_zeros=state is None,
            histories=histories,
            gates=gates,
            h2h_gates=space("h2h_gates", *shape) if self._cell == "gru" else gates,
            unprojected=space("unprojected", tokens, self._hidden) if self._is_projected else None,
            h2h=h2h,
            weight_drop=weight_drop,
            seed=seed,
        )
        self._run_time_loop(self._saved, is_forward=True)
        return [history[rows:] for history in histories]

    @property
    def histories(self) -> list[np.ndarray]:
        """The last pass's h (and c): each row's first state, and then each token's."""
        return self._saved.histories

    def backward(
        self,
        d_outputs: np.ndarray,
        gradients: Mapping[str, np.ndarray],
        d_states: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Adds to the weights' gradients and returns the inputs'. Call it once for each `forward`,
        whose outputs must be unchanged. `d_outputs` is overwritten.

        `d_states` come as the gradients of the padded rows' last states, and become the first's.
        """
        saved, order = self._saved, self._saved.layout.order
        if d_outputs.shape != (len(saved.inputs), self._width):
            raise ValueError(f"gradients {d_outputs.shape} do not fit the layer's outputs")
        if GATES[self._cell] == 1:  # the one gate's gradient takes the place of the output's
            saved = saved._replace(gates=d_outputs, h2h_gates=d_outputs)
        d_cells, d_unprojected = self._space("d_hidden", 2, len(order), self._hidden)
        d_cells[:] = d_states[1][order] if len(d_states) > 1 else 0
        d_first = None
        if d_states:
            d_first = np.zeros((len(order), self._width), np.float32)
            d_outputs[saved.layout.last_tokens] += d_states[0][order]
        self._run_time_loop(
            saved,
            is_forward=False,
            d_outputs=address(d_outputs),
            d_cells=address(d_cells),
            d_unprojected=address(d_unprojected),
            d_first=address(d_first),
        )
        for d_padded, d_packed in zip(d_states, (d_first, d_cells), strict=False):
            d_padded[order] = d_packed
        self._add_weight_gradients(saved, d_outputs, gradients)
        return self._i2h.input_gradient(saved.gates, self._space("d_inputs", *saved.inputs.shape))

    def _add_weight_gradients(
        self, saved: _Saved, d_outputs: np.ndarray, gradients: Mapping[str, np.ndarray]
    ) -> None:
        """Call it after the backward loop, which leaves the gates' gradients in their place."""
        if saved.unprojected is not None:
            self._h2r.weight_gradient(saved.unprojected, d_outputs, gradients[PROJECTION])
        d_h2h = gradients["h2h_weight"]
        if saved.weight_drop:
            d_h2h = self._space("dropped", *saved.h2h.shape)
        saved.h2h.weight_gradient(
            saved.histories[0],
            saved.h2h_gates,
            d_h2h,
            gradients["h2h_bias"],
            input_ids=saved.layout.before,
            add=not saved.weight_drop,
        )
        if saved.weight_drop:
            drop_out(d_h2h, saved.weight_drop, saved.seed, gradients["h2h_weight"], add=True)
        self._i2h.weight_gradient(
            saved.inputs, saved.gates, gradients["i2h_weight"], gradients["i2h_bias"]
        )

    def _run_time_loop(self, saved: _Saved, *, is_forward: bool, **gradients: Pointer) -> None:
        h2h = saved.h2h.packed(transposed=is_forward)
        projection = address(None)
        if self._is_projected:
            projection = self._h2r.packed(transposed=is_forward).address
        layer = new_struct(
            "recurrent_layer",
            cell=self._cell_constant,
            steps=len(saved.layout.starts) - 1,
            hidden=self._hidden,
            width=self._width,
            from_zeros=saved.from_zeros,
            starts=address(saved.layout.starts),
            h2h_bias=address(self._h2h.bias),
            h2h_weight=h2h.address,
            projection=projection,
            gates=address(saved.gates),
            h2h_gates=address(saved.h2h_gates),
            outputs=address(saved.histories[0]),
            cells=address(saved.histories[-1]),
            unprojected=address(saved.unprojected),
            **gradients,
        )
        kernel = h2h.kernels.recurrent_forward if is_forward else h2h.kernels.recurrent_backward
        launch(kernel, layer)
