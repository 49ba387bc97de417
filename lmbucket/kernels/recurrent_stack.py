"""Recurrent layers on top of each other, in one direction or both, with dropout between them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.recurrent import PackedRecurrent
from lmbucket.kernels.rows import drop_out
from lmbucket.kernels.token_layout import TokenLayout

LayerArrays = Mapping[str, np.ndarray]  # a layer's parameters or gradients, by Gluon's names
LayerStates = Sequence[np.ndarray]  # a layer's (rows, width) h, and for an LSTM its c


class Mask(NamedTuple):
    """A dropout mask. It is a function of its seed, so it serves the backward pass too."""

    rate: float = 0.0
    seed: int = 0
    ids: np.ndarray | None = None  # tokens of one id share their mask

    def apply(self, values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Returns the values after dropout: in `out`, or else in place."""
        return drop_out(values, self.rate, self.seed, out, ids=self.ids)


class RecurrentStack:
    """Layers are numbered as in MXNet's RNN operator: by depth, and within that by direction.

    In both directions, every row of the layout must have the same length.
    """

    def __init__(
        self, cell: str, depth: int, directions: int = 1, precision: Precision = "float32"
    ) -> None:
        self.layers = [PackedRecurrent(cell, precision) for _ in range(depth * directions)]
        self._depth = depth
        self._directions = directions
        self._workspace = Workspace()

    def set_weights(self, weights: Sequence[LayerArrays]) -> None:
        for layer, layer_weights in zip(self.layers, weights, strict=True):
            layer.set_weights(layer_weights)

    def forward(
        self,
        layout: TokenLayout,
        inputs: np.ndarray,
        rows: int,
        first_states: Sequence[LayerStates] | None = None,
        masks: Sequence[Mask] = (),
        weight_masks: Sequence[Mask] = (),
    ) -> tuple[np.ndarray, list[LayerStates]]:
        """Returns the top outputs of (tokens, width) inputs, and each layer's last states.

        States have the padded batch's `rows`. `masks` has one entry for each gap between two
        depths, and `weight_masks` one for each layer's recurrent weights; either may be empty.
        """
        self._layout, self._masks = layout, masks
        last_states: list[LayerStates] = []
        for depth in range(self._depth):
            if depth and masks:
                buffer = self._workspace(f"dropped {depth}", *inputs.shape)
                inputs = masks[depth - 1].apply(inputs, buffer)
            outputs = []
            for number in self._layers_at(depth):
                states = first_states[number] if first_states else None
                rate, seed, _ = weight_masks[number] if weight_masks else Mask()
                layer_inputs = self._in_reading_order(inputs, number)
                histories = self.layers[number].forward(layout, layer_inputs, states, rate, seed)
                last_states.append([_last_state(layout, values, rows) for values in histories])
                outputs.append(self._in_reading_order(histories[0], number))
            inputs = outputs[0] if self._directions == 1 else np.hstack(outputs)
        return inputs, last_states

    def backward(
        self,
        d_outputs: np.ndarray,
        gradients: Sequence[LayerArrays],
        d_states: Sequence[LayerStates] | None = None,
    ) -> np.ndarray:
        """Adds to the layers' `gradients`, and returns the gradient of the last `forward`'s inputs.

        `d_outputs` is overwritten. `d_states` come as the gradients of the last states, and become
        those of the first.
        """
        for depth in reversed(range(self._depth)):
            d_inputs = []
            by_direction = [d_outputs] if self._directions == 1 else np.hsplit(d_outputs, 2)
            for number, d_layer in zip(self._layers_at(depth), by_direction, strict=True):
                d_layer_inputs = self.layers[number].backward(
                    self._in_reading_order(d_layer, number),
                    gradients[number],
                    d_states[number] if d_states else (),
                )
                d_inputs.append(self._in_reading_order(d_layer_inputs, number))
            d_outputs = d_inputs[0] if self._directions == 1 else d_inputs[0] + d_inputs[1]
            if depth and self._masks:
                self._masks[depth - 1].apply(d_outputs)
        return d_outputs

    def _layers_at(self, depth: int) -> range:
        return range(depth * self._directions, (depth + 1) * self._directions)

    def _in_reading_order(self, tokens: np.ndarray, number: int) -> np.ndarray:
        """Reverses time for a layer that reads backward. Doing so twice restores it."""
        if number % self._directions:
            by_time = tokens.reshape(-1, len(self._layout.order), tokens.shape[1])
            tokens = by_time[::-1].reshape(tokens.shape)
        return np.ascontiguousarray(tokens)


def _last_state(layout: TokenLayout, values: np.ndarray, rows: int) -> np.ndarray:
    """Returns each padded row's last value among the tokens' `values`, or zeros if it has none."""
    state = np.zeros((rows, values.shape[1]), np.float32)
    state[layout.order] = values[layout.last_tokens]
    return state
