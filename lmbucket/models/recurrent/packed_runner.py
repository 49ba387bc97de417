"""A recurrent model wholly in C, on packed tokens, reading and writing the block's own arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recurrent import PARAMETERS, PackedRecurrent
from lmbucket.kernels.rows import add_rows, drop_out, take_rows
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.runner import CarryingRunner, Encoded, Rows, States
from lmbucket.models.runner import KernelRunner


@dataclass(frozen=True)
class Regularisers:
    rates: Sequence[float]  # of dropout: on the embeddings, then on each layer's output
    locked: bool = False  # whether a row keeps its masks over time
    drop_e: float = 0.0
    weight_drop: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Stack:
    """What lies between a block's `embedding` and its `decoder`."""

    cell: str
    layers: Sequence[Mapping[str, mx.gluon.Parameter]]
    regularisers: Regularisers
    projection: mx.gluon.Parameter | None = None


def fused_layers(layers: Iterable[mx.gluon.Block]) -> list[dict[str, mx.gluon.Parameter]]:
    return [{name: getattr(layer, f"l0_{name}") for name in PARAMETERS} for layer in layers]


@lru_cache(64)
def _one_step(rows: int) -> TokenLayout:
    return TokenLayout(np.ones(rows, np.int32))


class _Noise:
    """One batch's dropout. Each mask is a function of the seed, so it serves both directions."""

    def __init__(self, of: Regularisers, layout: TokenLayout, ids: np.ndarray, seed: int) -> None:
        self.of, self._seed, self._ids = of, seed, ids
        self._rows = layout.ranks if of.locked else None

    def units(self, level: int, flow: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Level 0 is the embeddings, and level n the output of layer n, counted from 1."""
        return drop_out(flow, self.of.rates[level], self._seed + level, out, ids=self._rows)

    def embeddings(self, flow: np.ndarray) -> np.ndarray:
        if self.of.drop_e:
            kept = np.ones((len(flow), 1), np.float32)
            flow *= drop_out(kept, self.of.drop_e, self._seed - 1, ids=self._ids)
        return self.units(0, flow)

    def weights(self, level: int) -> tuple[float, int]:
        return self.of.weight_drop, self._seed - 1 - level


class PackedRunner(KernelRunner, CarryingRunner):
    def __init__(
        self, block: LanguageBlock, ctx: mx.Context, stack: Stack, precision: Precision
    ) -> None:
        super().__init__(block, ctx)
        self._stack, self._space = stack, Workspace()
        self._layers = [PackedRecurrent(stack.cell, precision) for _ in stack.layers]
        self._projection, self._softmax = Linear(precision), FusedSoftmax(precision)

    def _load(self) -> None:
        block, stack, value = self.block, self._stack, self._value
        for layer, parameters in zip(self._layers, stack.layers, strict=True):
            layer.use({name: value(parameter) for name, parameter in parameters.items()})
        if stack.projection is not None:
            self._projection.use(value(stack.projection))
        self._softmax.use(value(block.decoder.weight), value(block.decoder.bias))

    def _forward(
        self,
        layout: TokenLayout,
        ids: np.ndarray,
        states: States | None,
        rows: int,
        noise: _Noise | None = None,
    ) -> tuple[np.ndarray, np.ndarray, States]:
        """The top layer's (tokens, width) output, before and after dropout, and the states."""
        self._refresh()
        table = self._value(self.block.embedding.weight)
        flow = take_rows(table, ids, self._space("embedded", len(ids), table.shape[1]))
        flow = noise.embeddings(flow) if noise else flow
        last: list[np.ndarray] = []
        for level, layer in enumerate(self._layers, 1):
            first = states[len(last) : len(last) + len(layer.state_widths)] if states else None
            weight_drop, seed = noise.weights(level) if noise else (0.0, 0)
            found = layer.forward(layout, flow, first, weight_drop, seed)
            for values in found:
                last.append(np.zeros((rows, values.shape[1]), np.float32))
                last[-1][layout.order] = values[layout.last_tokens]
            flow = raw = found[0]
            if noise:
                flow = noise.units(level, raw, self._space(f"dropped {level}", *raw.shape))
        return raw, flow, last

    def _features(self, top: np.ndarray) -> np.ndarray:
        if self._stack.projection is None:
            return top
        out = self._space("features", len(top), self._projection.shape[0])
        return self._projection.forward(top, out)

    def _encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        layout = TokenLayout(lengths)
        _, top, last = self._forward(layout, inputs[layout.places], states, len(inputs))
        return Encoded(self._features(top), layout.places, last)

    def _encode_one(self, ids: np.ndarray, states: States | None) -> Encoded:
        _, top, last = self._forward(layout := _one_step(len(ids)), ids, states, len(ids))
        return Encoded(self._features(top), layout.places, last)

    def score(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._softmax.score(features, labels)[0]

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        return self._softmax.log_probabilities(features)

    def learn(
        self, rows: Rows, states: States | None, scale: float, seed: int, drawn: Candidates | None
    ) -> tuple[float, States]:
        inputs, labels, lengths = rows
        stack, decoder, gradient = self._stack, self.block.decoder, self._gradient
        layout = TokenLayout(lengths)
        ids = inputs[layout.places].astype(np.int32, copy=False)
        noise = _Noise(stack.regularisers, layout, ids, seed)
        raw, top, last = self._forward(layout, ids, states, len(inputs), noise)
        gradients = gradient(decoder.weight), gradient(decoder.bias)
        losses, d_flow = self._softmax.learn(
            self._features(top), labels[layout.places], gradients, scale, drawn
        )
        if stack.projection is not None:
            self._projection.weight_gradient(top, d_flow, gradient(stack.projection))
            d_flow = self._projection.input_gradient(d_flow, self._space("d_top", *top.shape))
        per_unit = 2 * scale / top.shape[1]  # both penalties are mean squares
        if stack.regularisers.alpha:
            d_flow += stack.regularisers.alpha * per_unit * top
        noise.units(len(self._layers), d_flow)
        if stack.regularisers.beta:
            _add_change_gradient(d_flow, raw, layout, stack.regularisers.beta * per_unit)
        for level in reversed(range(len(self._layers))):
            own = {name: gradient(parameter) for name, parameter in stack.layers[level].items()}
            d_flow = self._layers[level].backward(d_flow, own)
            d_flow = noise.units(level, d_flow) if level else noise.embeddings(d_flow)
        add_rows(gradient(self.block.embedding.weight), ids, d_flow)
        return float(losses.sum(dtype=np.float64)), last


def _add_change_gradient(
    d_outputs: np.ndarray, outputs: np.ndarray, layout: TokenLayout, factor: float
) -> None:
    """Of `factor` / 2 times the squared change from each token's output to the next one's."""
    rows = len(layout.order)
    earlier = layout.before[rows:] - rows
    change = factor * (outputs[rows:] - outputs[earlier])
    d_outputs[rows:] += change
    add_rows(d_outputs, earlier, np.negative(change, out=change))
