"""Operators of MXNet's, done by our kernels on the same arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recurrent import GATES, by_layer, fused_shapes
from lmbucket.kernels.recurrent_stack import Mask, RecurrentStack
from lmbucket.kernels.rows import add_rows
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry, Shape, SymbolGraph

# Gives the same kernel for the same (place, class, arguments), so that buckets share buffers.
Kernels = Callable[..., Any]
_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "rnn", "rnn_relu": "rnn_relu"}
_LACKING = ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max", "use_sequence_length")
# By kernel, the version and address of each weight that it was last given.
_held_weights: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class NotSwapped(Exception):
    """An operator stays on MXNet. The message says why."""


def _give_weights(kernel: Any, flow: Flow, entries: Sequence[Entry], *arrays: Any) -> Any:
    """Calls the kernel's `set_weights` on the arrays of these entries, unless it has them."""
    stamps = None
    if all(entry in flow.versions for entry in entries):
        stamps = [(flow.versions[entry], flow.array(entry).ctypes.data) for entry in entries]
    if stamps is None or _held_weights.get(kernel) != stamps:
        kernel.set_weights(*arrays)
        _held_weights[kernel] = stamps
    return kernel


class Embedding:
    def __init__(self, graph: SymbolGraph, number: int, *_: Any) -> None:
        self.inputs = graph.nodes[number].inputs
        self.float_inputs = self.inputs[1:]  # the inputs that must be float32
        self._output = number, 0

    def forward(self, flow: Flow) -> None:
        ids, table = map(flow.array, self.inputs)
        self._ids = ids.clip(0, len(table) - 1).astype(np.int32)  # as MXNet reads padding of -1
        flow.values[self._output] = table.take(self._ids, axis=0, mode="clip")

    def backward(self, flow: Flow) -> None:
        table = self.inputs[1]
        if table not in flow.learned:
            return
        d_rows = flow.gradient(self._output).reshape(self._ids.size, -1)
        is_first_lookup = table in flow.uncleared_rows
        add_rows(flow.gradient(table), self._ids.ravel(), d_rows)
        if is_first_lookup:
            flow.touched[table] = np.unique(self._ids)


class Recurrent:
    """The RNN operator, with any number of layers, in one direction or both."""

    def __init__(
        self, graph: SymbolGraph, number: int, shapes: Mapping[Entry, Shape], kernels: Kernels
    ) -> None:
        node = graph.nodes[number]
        for name in _LACKING:
            value = node.setting(name)
            if value is not None and value is not False:
                raise NotSwapped(f"the kernels have no {name}")
        self._number = number
        self._data, flat_weights, *states = node.inputs
        self._hidden = node.setting("state_size")
        self._rate = node.setting("p", 0)
        self._depth = node.setting("num_layers")
        self._directions = directions = 2 if node.setting("bidirectional") else 1
        cell = _CELLS[node.setting("mode")]
        self._stack = kernels(0, RecurrentStack, cell, self._depth, directions)
        input_widths = [shapes[self._data][2]] * directions
        input_widths += [directions * self._hidden] * directions * (self._depth - 1)
        self._shapes = fused_shapes(GATES[cell] * self._hidden, self._hidden, input_widths)
        self._weights = self._unjoined(graph, flat_weights, shapes)
        # None stands for a first state of zeros.
        self._states = [None if graph.nodes[entry[0]].op == "_zeros" else entry for entry in states]
        self.inputs = self.float_inputs = [self._data, *self._weights, *filter(None, self._states)]

    def _unjoined(
        self, graph: SymbolGraph, flat: Entry, shapes: Mapping[Entry, Shape]
    ) -> list[Entry]:
        """Gluon copies a layer's parameters into one vector. We take them from before that."""
        join = graph.nodes[flat[0]]
        sizes = [math.prod(shape) for shape in self._shapes]
        if join.op != "_rnn_param_concat" or [shapes[e][0] for e in join.inputs] != sizes:
            return [flat]
        pieces = [(entry, graph.nodes[entry[0]]) for entry in join.inputs]
        return [node.inputs[0] if node.op == "Reshape" else entry for entry, node in pieces]

    def _layer_arrays(self, array_of: Callable[[Entry], np.ndarray]) -> list[dict[str, np.ndarray]]:
        return by_layer([array_of(entry) for entry in self._weights], self._shapes)

    @property
    def reason(self) -> str:
        """Why it reads padding whatever comes after it, or "" if it need not."""
        return "it reads both ways" if self._directions == 2 else ""

    def input_rows(self, wanted: np.ndarray) -> np.ndarray:
        """Returns a (time, row) mask of the inputs that the `wanted` outputs depend on."""
        up_to_last_wanted = np.logical_or.accumulate(wanted[::-1])[::-1]
        if self._directions == 1:
            return up_to_last_wanted
        return up_to_last_wanted | up_to_last_wanted[0]  # whole rows

    def _masks(self, seed: int | None) -> list[Mask]:
        if seed is None:
            return []
        seed += 1009 * self._number
        return [
            Mask(self._rate, seed + depth * self._directions) for depth in range(1, self._depth)
        ]

    def _state_arrays(
        self, entries: Sequence[Entry | None], array_of: Callable[[Entry], np.ndarray], rows: int
    ) -> list[np.ndarray]:
        """Returns a (layers, rows, hidden) array for each entry, and zeros for None."""
        shape = len(self._stack.layers), rows, self._hidden
        return [array_of(entry) if entry else np.zeros(shape, np.float32) for entry in entries]

    def forward(self, flow: Flow) -> None:
        data, wanted = flow.array(self._data), flow.wanted[self._number]
        steps, rows, _ = data.shape
        lengths = (
            np.full(rows, steps) if isinstance(wanted, str) else self.input_rows(wanted).sum(0)
        )
        if not lengths.any():
            lengths[0] = steps  # a kernel needs a token
        layout = TokenLayout(lengths)
        self._places = layout.places[::-1]  # each token's time and row
        first_states = None
        if any(self._states):
            first_states = _states_by_layer(self._state_arrays(self._states, flow.array, rows))
        _give_weights(self._stack, flow, self._weights, self._layer_arrays(flow.array))
        tokens, last_states = self._stack.forward(
            layout, data[self._places], rows, first_states, self._masks(flow.seed)
        )
        padded = np.zeros((steps, rows, tokens.shape[1]), np.float32)
        padded[self._places] = tokens
        flow.values[self._number, 0] = padded
        for index, states in enumerate(zip(*last_states, strict=True), 1):
            flow.values[self._number, index] = np.stack(states)

    def backward(self, flow: Flow) -> None:
        if not any(entry in flow.learned for entry in self.inputs):
            return
        output, *last_states = ((self._number, index) for index in range(1 + len(self._states)))
        used_states = [entry if entry in flow.gradients else None for entry in last_states]
        d_states = []
        if any(used_states) or any(entry in flow.learned for entry in self._states):
            d_states = self._state_arrays(used_states, flow.gradient, flow.shapes[self._data][1])
        if output not in flow.gradients:  # only its last states were used
            flow.gradients[output] = np.zeros_like(flow.values[output])
        d_tokens = self._stack.backward(
            flow.gradients[output][self._places],
            self._layer_arrays(flow.gradient),
            _states_by_layer(d_states),
        )
        flow.gradient(self._data)[self._places] += d_tokens
        for entry, d_first in zip(self._states, d_states, strict=False):
            if entry:
                flow.gradient(entry)[...] += d_first


def _states_by_layer(states: Sequence[np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    """Returns each layer's views of the (layers, rows, hidden) h and c."""
    return list(zip(*states, strict=True))


class OutputLayer:
    """The last FullyConnected, on some of its rows: with the softmax and its loss, or without."""

    def __init__(self, graph: SymbolGraph, number: int, kernels: Kernels) -> None:
        self.inputs = self.float_inputs = graph.nodes[number].inputs
        self._softmax = kernels(0, FusedSoftmax)
        self._linear = kernels(0, Linear)

    def _layer(self, array_of: Callable[[Entry], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        weight, *bias = map(array_of, self.inputs[1:])
        return weight, bias[0] if bias else np.zeros(len(weight), np.float32)

    def read(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        """Returns the layer's input features for these rows."""
        self._rows = rows
        self._width = flow.shapes[self.inputs[1]][1]
        self._features = flow.array(self.inputs[0]).reshape(-1, self._width)[rows]
        return self._features

    def _send_back(self, flow: Flow, d_features: np.ndarray) -> None:
        flow.gradient(self.inputs[0]).reshape(-1, self._width)[self._rows] += d_features

    def losses(self, flow: Flow, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray:
        """Returns each row's loss, and adds any gradients of `scale` times their sum."""
        softmax = _give_weights(self._softmax, flow, self.inputs[1:], *self._layer(flow.array))
        features = self.read(flow, rows)
        if not flow.learned:
            return softmax.score(features, labels)[0]
        add = flow.uncleared_rows.pop(self.inputs[1], None) is None
        gradients = self._layer(flow.gradient)
        losses, d_features = softmax.learn(features, labels, gradients, scale, add=add)
        self._send_back(flow, d_features)
        return losses

    def outputs(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        linear = _give_weights(self._linear, flow, self.inputs[1:], *self._layer(flow.array))
        out = np.empty((len(rows), linear.shape[0]), np.float32)
        return linear.forward(self.read(flow, rows), out)

    def backward(self, flow: Flow, d_outputs: np.ndarray) -> None:
        linear, features = self._linear, self._features
        linear.weight_gradient(features, d_outputs, *self._layer(flow.gradient))
        self._send_back(flow, linear.input_gradient(d_outputs, np.empty_like(features)))


SWAPS: dict[str, Any] = {"Embedding": Embedding, "RNN": Recurrent}
