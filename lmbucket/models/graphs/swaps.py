"""Operators of MXNet's, done by our kernels on the same arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recurrent import GATES, PackedRecurrent, by_layer, fused_shapes
from lmbucket.kernels.rows import add_rows, drop_out
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry, Shape, SymbolGraph

# Gives the same kernel for the same (place, class, arguments), so that buckets share buffers.
Kernels = Callable[..., Any]
_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "rnn", "rnn_relu": "rnn_relu"}
_LACKING = ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max", "use_sequence_length")


class NotSwapped(Exception):
    """Says why."""


class Embedding:
    def __init__(self, graph: SymbolGraph, number: int, *_: Any) -> None:
        self.inputs, self._output = graph.nodes[number].inputs, (number, 0)
        self.numbers = self.inputs[1:]  # those that must be float32

    def forward(self, flow: Flow) -> None:
        ids, table = map(flow.array, self.inputs)
        self._ids = ids.clip(0, len(table) - 1).astype(np.int32)  # as MXNet reads padding of -1
        flow.values[self._output] = table.take(self._ids, axis=0, mode="clip")

    def backward(self, flow: Flow) -> None:
        if (table := self.inputs[1]) in flow.learned:
            rows, is_first = flow.gradient(self._output), table in flow.stale
            add_rows(flow.gradient(table), self._ids.ravel(), rows.reshape(self._ids.size, -1))
            if is_first:
                flow.touched[table] = np.unique(self._ids)


class Recurrent:
    """The RNN operator, with any number of layers, in one direction or both."""

    def __init__(
        self, graph: SymbolGraph, number: int, shapes: Mapping[Entry, Shape], kernels: Kernels
    ) -> None:
        node = graph.nodes[number]
        for name in _LACKING:
            if (value := node.setting(name)) is not None and value is not False:
                raise NotSwapped(f"the kernels have no {name}")
        self._number, (self._data, flat, *states) = number, node.inputs
        self._hidden, self._rate = node.setting("state_size"), node.setting("p", 0)
        self._ways = 2 if node.setting("bidirectional") else 1
        cell, count = _CELLS[node.setting("mode")], node.setting("num_layers") * self._ways
        self._layers = [kernels(place, PackedRecurrent, cell) for place in range(count)]
        gates, above = GATES[cell] * self._hidden, self._ways * self._hidden
        below = [shapes[self._data][2]] * self._ways + [above] * (count - self._ways)
        self._shapes = fused_shapes(gates, self._hidden, below)
        self._weights = self._unjoined(graph, flat, shapes)
        self._states = [None if graph.nodes[each[0]].op == "_zeros" else each for each in states]
        self.inputs = self.numbers = [self._data, *self._weights, *filter(None, self._states)]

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

    def _by_layer(self, array_of: Callable[[Entry], np.ndarray]) -> list[dict[str, np.ndarray]]:
        return by_layer([array_of(entry) for entry in self._weights], self._shapes)

    @property
    def reason(self) -> str:
        """Why it reads padding, whatever comes after it."""
        return "it reads both ways" * (self._ways - 1)

    def reads(self, wanted: np.ndarray) -> np.ndarray:
        """The (time, row) inputs that these outputs depend on."""
        later = np.logical_or.accumulate(wanted[::-1])[::-1]
        return later if self._ways == 1 else later | later[0]

    def _turned(self, tokens: np.ndarray, place: int) -> np.ndarray:
        """In the order that a layer reads them. Both ways, every row that is kept is whole."""
        if place % self._ways:
            rows = len(self._layout.order)
            tokens = tokens.reshape(-1, rows, tokens.shape[1])[::-1].reshape(tokens.shape)
        return np.ascontiguousarray(tokens)

    def _dropped(self, tokens: np.ndarray, place: int, flow: Flow) -> np.ndarray:
        if flow.seed is None or not place:
            return tokens
        seed = flow.seed + 1009 * self._number + place
        return drop_out(tokens, self._rate, seed, np.empty_like(tokens))

    def _stacked(
        self, entries: Sequence[Entry | None], of: Callable, rows: int
    ) -> list[np.ndarray]:
        shape = len(self._layers), rows, self._hidden
        return [of(entry) if entry else np.zeros(shape, np.float32) for entry in entries]

    def forward(self, flow: Flow) -> None:
        data, wanted = flow.array(self._data), flow.wanted[self._number]
        steps, rows, _ = data.shape
        lengths = np.full(rows, steps) if isinstance(wanted, str) else self.reads(wanted).sum(0)
        lengths[0] = lengths[0] if lengths.any() else steps  # a kernel needs a token
        layout = self._layout = TokenLayout(lengths)
        first = self._stacked(self._states, flow.array, rows)
        last, weights = [np.zeros_like(each) for each in first], self._by_layer(flow.array)
        tokens = data[layout.places[::-1]]
        for level in range(0, len(self._layers), self._ways):
            tokens, outputs = self._dropped(tokens, level, flow), []
            for place in range(level, level + self._ways):
                layer = self._layers[place].use(weights[place])
                state = [each[place] for each in first] if any(self._states) else None
                found = layer.forward(layout, self._turned(tokens, place), state)
                for whole, values in zip(last, found, strict=True):
                    whole[place, layout.order] = values[layout.last_tokens]
                outputs.append(self._turned(found[0], place))
            tokens = np.hstack(outputs) if outputs[1:] else outputs[0]
        padded = np.zeros((steps, rows, tokens.shape[1]), np.float32)
        padded[layout.places[::-1]] = tokens
        flow.values.update({(self._number, n): each for n, each in enumerate([padded, *last])})

    def backward(self, flow: Flow) -> None:
        output, *lasts = ((self._number, n) for n in range(1 + len(self._states)))
        if not any(entry in flow.learned for entry in self.inputs):
            return
        places, pulled = self._layout.places[::-1], [entry in flow.gradients for entry in lasts]
        d_states = []
        if any(pulled) or any(entry in flow.learned for entry in self._states):
            own = [entry if used else None for entry, used in zip(lasts, pulled, strict=True)]
            d_states = self._stacked(own, flow.gradient, flow.shapes[self._data][1])
        if output not in flow.gradients:  # only its last states were used
            flow.gradients[output] = np.zeros_like(flow.values[output])
        d_tokens = flow.gradients[output][places]
        gradients = self._by_layer(flow.gradient)
        for level in reversed(range(0, len(self._layers), self._ways)):
            d_inputs = []
            for place, d_own in enumerate(np.hsplit(d_tokens, self._ways), level):
                found = self._layers[place].backward(
                    self._turned(d_own, place), gradients[place], [each[place] for each in d_states]
                )
                d_inputs.append(self._turned(found, place))
            d_tokens = self._dropped(sum(d_inputs[1:], d_inputs[0]), level, flow)
        flow.gradient(self._data)[places] += d_tokens
        for entry, d_first in zip(self._states, d_states, strict=False):
            if entry:
                flow.gradient(entry)[...] += d_first


class OutputLayer:
    """The last FullyConnected, on some of its rows: with the softmax and its loss, or without."""

    def __init__(self, graph: SymbolGraph, number: int, kernels: Kernels) -> None:
        self.inputs = self.numbers = graph.nodes[number].inputs
        self._softmax, self._linear = kernels(0, FusedSoftmax), kernels(0, Linear)

    def _layer(self, array_of: Callable[[Entry], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        weight, *bias = map(array_of, self.inputs[1:])
        return weight, bias[0] if bias else np.zeros(len(weight), np.float32)

    def read(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        self._rows, self._width = rows, flow.shapes[self.inputs[1]][1]
        self._features = flow.array(self.inputs[0]).reshape(-1, self._width)[rows]
        return self._features

    def _send_back(self, flow: Flow, d_features: np.ndarray) -> None:
        flow.gradient(self.inputs[0]).reshape(-1, self._width)[self._rows] += d_features

    def losses(self, flow: Flow, rows: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray:
        """Also adds any gradients, of `scale` times their sum."""
        softmax, features = self._softmax.use(*self._layer(flow.array)), self.read(flow, rows)
        if not flow.learned:
            return softmax.score(features, labels)[0]
        add = flow.stale.pop(self.inputs[1], None) is None
        gradients = self._layer(flow.gradient)
        losses, d_features = softmax.learn(features, labels, gradients, scale, add=add)
        self._send_back(flow, d_features)
        return losses

    def outputs(self, flow: Flow, rows: np.ndarray) -> np.ndarray:
        linear = self._linear.use(*self._layer(flow.array))
        out = np.empty((len(rows), linear.shape[0]), np.float32)
        return linear.forward(self.read(flow, rows), out)

    def pull(self, flow: Flow, d_outputs: np.ndarray) -> None:
        linear, features = self._linear, self._features
        linear.weight_gradient(features, d_outputs, *self._layer(flow.gradient))
        self._send_back(flow, linear.input_gradient(d_outputs, np.empty_like(features)))


SWAPS: dict[str, Any] = {"Embedding": Embedding, "RNN": Recurrent}
