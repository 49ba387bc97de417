"""The RNN operator, with any number of layers, in one direction or both."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lmbucket.kernels.recurrent import GATES, by_layer, fused_shapes
from lmbucket.kernels.recurrent_stack import LayerStates, Mask, RecurrentStack
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry
from lmbucket.models.graphs.indexing import whole_lengths
from lmbucket.models.graphs.kept import CannotKeep, Kept
from lmbucket.models.graphs.swaps.site import NotSwapped, Site, give_weights

_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "rnn", "rnn_relu": "rnn_relu"}
_LACKING = ("lstm_state_clip_min", "lstm_state_clip_max")


class Recurrent:
    """Its `control` holds each row's length. Outputs past that are zeros, and the last states are
    those at that length."""

    def __init__(self, site: Site) -> None:
        node = site.node
        for name in _LACKING:
            if node.setting(name) is not None:
                raise NotSwapped(f"the kernels have no {name}")
        self._number, self._place = site.number, site.place
        self._data, flat_weights, *states = node.inputs
        self.control = states.pop() if node.setting("use_sequence_length") else None
        self._rate = node.setting("p", 0)
        self._depth = node.setting("num_layers")
        self._directions = directions = 2 if node.setting("bidirectional") else 1
        if self.control and directions == 2:
            raise NotSwapped("the kernels have no use_sequence_length in both directions")
        cell = _CELLS[node.setting("mode")]
        self._stack = site.kernel(RecurrentStack, cell, self._depth, directions)
        hidden, projection = node.setting("state_size"), node.setting("projection_size")
        self._state_widths = [projection or hidden, hidden][: len(states)]
        self._width = directions * self._state_widths[0]
        input_widths = [site.shapes[self._data][2]] * directions
        input_widths += [self._width] * directions * (self._depth - 1)
        self._shapes = fused_shapes(GATES[cell] * hidden, hidden, input_widths, projection)
        self._weights = self._unjoined(site, flat_weights)
        # None stands for a first state of zeros.
        nodes = site.graph.nodes
        self._states = [None if nodes[entry[0]].op == "_zeros" else entry for entry in states]
        self._uses_last_states = any((site.number, output) in site.shapes for output in (1, 2))
        self.float_inputs = [self._data, *self._weights, *filter(None, self._states)]
        self.inputs = [*self.float_inputs, self.control] if self.control else self.float_inputs

    def _unjoined(self, site: Site, flat: Entry) -> list[Entry]:
        """Gluon copies a layer's parameters into one vector. We take them from before that."""
        join = site.graph.nodes[flat[0]]
        sizes = [math.prod(shape) for shape in self._shapes]
        if join.op != "_rnn_param_concat" or [site.shapes[e][0] for e in join.inputs] != sizes:
            return [flat]
        pieces = [(entry, site.graph.nodes[entry[0]]) for entry in join.inputs]
        return [node.inputs[0] if node.op == "Reshape" else entry for entry, node in pieces]

    def _layer_arrays(self, array_of: Callable[[Entry], np.ndarray]) -> list[dict[str, np.ndarray]]:
        return by_layer([array_of(entry) for entry in self._weights], self._shapes)

    @property
    def reason(self) -> str:
        """Why it reads padding whatever comes after it, or "" if it need not."""
        return "it reads both ways" if self._directions == 2 else ""

    def input_rows(self, wanted: np.ndarray, flow: Flow) -> np.ndarray:
        """Returns a (time, row) mask of the inputs that the `wanted` outputs depend on."""
        if flow.kept:
            needed = flow.kept.new_tokens(wanted.T).T
        else:
            needed = np.logical_or.accumulate(wanted[::-1])[::-1]  # up to the last that is wanted
        if self._directions == 2:
            read = needed | needed[0]  # whole rows
        elif self.control:
            lengths = flow.view(self.control)
            if self._uses_last_states:
                lengths = whole_lengths(lengths, len(wanted))
            read = needed & (np.arange(len(wanted))[:, None] < lengths.astype(int))
        else:
            read = needed
        if flow.kept and (self._directions == 2 or (read != needed).any()):
            raise CannotKeep
        return read

    def _masks(self, flow: Flow) -> list[Mask]:
        seed = flow.seed_of(self._number)
        if seed is None:
            return []
        return [
            Mask(self._rate, seed + depth * self._directions) for depth in range(1, self._depth)
        ]

    def _state_arrays(
        self, entries: Sequence[Entry | None], array_of: Callable[[Entry], np.ndarray], rows: int
    ) -> list[np.ndarray]:
        """Returns a new (layers, rows, width) array for each entry, and zeros for None."""
        layers = len(self._stack.layers)
        return [
            array_of(entry).copy() if entry else np.zeros((layers, rows, width), np.float32)
            for entry, width in zip(entries, self._state_widths, strict=True)
        ]

    def _first_states(self, flow: Flow, rows: int) -> list[LayerStates] | None:
        if not any(self._states) and not flow.kept:
            return None
        states = self._state_arrays(self._states, flow.view, rows)
        for row, memory in enumerate(flow.kept.before if flow.kept else ()):
            for state, remembered in zip(states, memory.get(self._place, ()), strict=False):
                state[:, row] = remembered
        return _states_by_layer(states)

    def forward(self, flow: Flow) -> None:
        data = flow.view(self._data)
        steps, rows, _ = data.shape
        wanted = flow.wanted.get(self._number, np.ones((steps, rows), bool))
        read = self.input_rows(wanted, flow)
        outputs = np.zeros((steps, rows, self._width), np.float32)
        if read.any():
            layout = TokenLayout(read.sum(0))
            token_rows, times = layout.places
            places = flow.saved[self] = times + read.argmax(0)[token_rows], token_rows
            give_weights(self._stack, flow, self._weights, self._layer_arrays(flow.array))
            outputs[places], by_layers = self._stack.forward(
                layout, data[places], rows, self._first_states(flow, rows), self._masks(flow)
            )
            last_states = [np.stack(states) for states in zip(*by_layers, strict=True)]
        else:
            last_states = self._state_arrays([None] * len(self._states), flow.view, rows)
        for index, value in enumerate([outputs, *last_states]):
            flow.values[self._number, index] = value
        if flow.kept:
            self._remember(flow.kept, last_states)

    def _remember(self, kept: Kept, last_states: Sequence[np.ndarray]) -> None:
        for row, memory in enumerate(kept.after):
            memory[self._place] = [state[:, row].copy() for state in last_states]

    def backward(self, flow: Flow) -> None:
        if self not in flow.saved or not any(entry in flow.learned for entry in self.inputs):
            return
        places = flow.saved.pop(self)
        output, *last_states = ((self._number, index) for index in range(1 + len(self._states)))
        used_states = [entry if entry in flow.gradients else None for entry in last_states]
        d_states = []
        if any(used_states) or any(entry in flow.learned for entry in self._states):
            d_states = self._state_arrays(used_states, flow.gradient, flow.shapes[self._data][1])
        d_output = flow.take_gradient(output)
        if d_output is None:  # only its last states were used
            d_output = np.zeros_like(flow.values[output])
        d_tokens = self._stack.backward(
            np.ascontiguousarray(d_output[places]),
            self._layer_arrays(flow.gradient),
            _states_by_layer(d_states),
        )
        flow.add_rows(self._data, places, d_tokens)
        for entry, d_first in zip(self._states, d_states, strict=False):
            if entry:
                flow.add(entry, d_first)


def _states_by_layer(states: Sequence[np.ndarray]) -> list[LayerStates]:
    """Returns each layer's views of the (layers, rows, width) h and c."""
    return list(zip(*states, strict=True))
