"""GPT-2 as a Gluon block: a causal Transformer with LayerNorm first and learned positions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.gpt.bodies import Body, PackedBody, StockBody
from lmbucket.models.gpt.config import PRESETS, GptConfig
from lmbucket.models.gpt.graphs import build_gpt
from lmbucket.models.gpt.hub import Gpt2Form
from lmbucket.models.gpt.runner import GptRunner, GptScorer
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.runner import Runner
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, operators_for, within_positions
from lmbucket.models.transformer_weights import draw_weights
from lmbucket.models.weights import get_weights
from lmbucket.tokenization.tokenizer import Tokenizer

nn = mx.gluon.nn
# From a layer's number and its new (batch, time, 2 * hidden) keys and values, to all of them.
Keep = Callable[[int, Any], Any]


def _dense(outputs: int, inputs: int, **sharing: Any) -> mx.gluon.nn.Dense:
    return nn.Dense(outputs, flatten=False, in_units=inputs, **sharing)


def _activate(F: Any, flow: Any, activation: str) -> Any:
    if activation == "relu":
        return F.relu(flow)
    if activation == "gelu":
        return 0.5 * flow * (1 + F.erf(flow * 0.5**0.5))
    return 0.5 * flow * (1 + F.tanh((flow + 0.044715 * flow * flow * flow) * (2 / np.pi) ** 0.5))


def _symbol_places(ids: mx.sym.Symbol, states: Sequence[mx.sym.Symbol]) -> mx.sym.Symbol:
    """The (1, time) positions of ids that follow those in the states."""
    places = mx.sym.contrib.arange_like(ids.astype("float32"), axis=0)
    if states:
        before = mx.sym.contrib.arange_like(states[0], axis=1, start=1).max()
        places = mx.sym.broadcast_add(places, before)
    return places.expand_dims(0)


class _Layer(mx.gluon.Block):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self._config, hidden, inner = config, config.hidden, config.inner or 4 * config.hidden
        norm = partial(nn.LayerNorm, epsilon=config.layer_norm_eps, in_channels=hidden)
        with self.name_scope():
            self.attention_norm = norm()
            self.query, self.key, self.value, self.mix = (_dense(hidden, hidden) for _ in range(4))
            self.feed_norm = norm()
            self.expand, self.contract = _dense(inner, hidden), _dense(hidden, inner)
            self.dropout = nn.Dropout(config.dropout)
            self.attention_dropout = nn.Dropout(config.attention_rate)

    def _attend(self, F: Any, queries: Any, kept: Any, places: Any) -> Any:
        heads = self._config.heads

        def by_head(rows: Any) -> Any:  # (batch * heads, time, width)
            return rows.reshape((0, 0, heads, -1)).swapaxes(1, 2).reshape((-3, 0, 0))

        keys, values = F.split(kept, num_outputs=2, axis=2)
        queries = by_head(queries) * (heads / self._config.hidden) ** 0.5
        scores = F.batch_dot(queries, by_head(keys), transpose_b=True)
        key_places = F.contrib.arange_like(kept, axis=1).reshape((1, 1, 1, -1))
        later = F.broadcast_greater(key_places, places.astype("float32").reshape((0, 1, -1, 1)))
        scores = F.broadcast_sub(scores.reshape((-4, -1, heads, 0, 0)), 1e18 * later)
        mixed = F.batch_dot(
            self.attention_dropout(scores.softmax()).reshape((-3, 0, 0)), by_head(values)
        )
        return mixed.reshape((-4, -1, heads, 0, 0)).swapaxes(1, 2).reshape((0, 0, -3))

    def forward(self, F: Any, flow: Any, places: Any, keep: Callable[[Any], Any]) -> Any:
        read = self.attention_norm(flow)
        kept = keep(F.concat(self.key(read), self.value(read), dim=2))
        flow = flow + self.dropout(self.mix(self._attend(F, self.query(read), kept, places)))
        inner = _activate(F, self.expand(self.feed_norm(flow)), self._config.activation)
        return flow + self.dropout(self.contract(inner))


class GptLM(LanguageBlock):
    """Its states are each layer's (batch, time so far, 2 * hidden) keys and values, or none.

    GPT-2's decoder has no bias; here that is one of zeros.
    """

    kind, Config, presets = "gpt", GptConfig, PRESETS
    hub: ClassVar = {"gpt2": Gpt2Form()}
    synonyms: ClassVar = {"embed": "hidden", "units": "hidden"}
    drop_rates = ("dropout", "attention_dropout", "embedding_dropout")
    packs_from_file, length_setting = True, "max_length"

    def __init__(self, config: GptConfig) -> None:
        super().__init__(config)
        with self.name_scope():
            self.embedding = nn.Embedding(config.vocab_size, config.hidden)
            self.positions = nn.Embedding(config.max_length, config.hidden)
            self.dropout = nn.Dropout(config.embedding_rate)
            self.layers = nn.Sequential()
            self.layers.add(*(_Layer(config) for _ in range(config.layers)))
            self.last_norm = nn.LayerNorm(epsilon=config.layer_norm_eps, in_channels=config.hidden)
            tied = self.embedding.params if config.tie else None
            self.decoder = _dense(config.vocab_size, config.hidden, params=tied)

    @property
    def state_widths(self) -> list[int]:
        return []

    def transform(self, F: Any, ids: Any, places: Any, keep: Keep) -> Any:
        """(batch, time) ids and positions to (batch, time, hidden). `F` is `mx.nd` or `mx.sym`."""
        flow = self.dropout(F.broadcast_add(self.embedding(ids), self.positions(places)))
        for depth, layer in enumerate(self.layers):
            flow = layer(F, flow, places, partial(keep, depth))
        return self.last_norm(flow)

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        F, after = operators_for(ids), []

        def keep(depth: int, new: NDArray) -> NDArray:
            kept = F.concat(states[depth], new, dim=1) if states else new
            if is_symbol(kept) and depth == 0:
                kept = within_positions(kept, self.config.max_length)
            after.append(kept)
            return kept

        places = _symbol_places(ids, states) if is_symbol(ids) else self._array_places(ids, states)
        return self.transform(F, ids.swapaxes(0, 1), places, keep).swapaxes(0, 1), after

    def _array_places(self, ids: NDArray, states: Sequence[NDArray]) -> NDArray:
        """The (1, time) positions of ids that follow those in the states."""
        before = states[0].shape[1] if states else 0
        if before + len(ids) > self.config.max_length:  # Embedding would clip the positions
            raise LmbucketError(
                f"{before + len(ids)} tokens are more than the model's {self.config.max_length} "
                "positions; shorten the text, or use load_model, whose window slides"
            )
        return mx.nd.arange(before, before + len(ids), ctx=ids.context).expand_dims(0)

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], None]:
        """Each row stands alone, also in a stream."""
        return self.features(ids, ())[0], [], None

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return runs_kernels(ctx, use_kernels)

    def _body(self, ctx: mx.Context, use_kernels: bool, precision: Precision, trains: bool) -> Body:
        if self.runs_packed(ctx, use_kernels):
            return PackedBody(self, ctx, precision, trains)
        return StockBody(self, ctx, use_kernels)

    def runner(
        self, ctx: mx.Context, use_kernels: bool = True, precision: Precision = "float32"
    ) -> Runner:
        return GptRunner(self._body(ctx, use_kernels, precision, trains=True))

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        return GptScorer(GptRunner(self._body(ctx, True, precision, False)), tokenizer, precision)

    def rate_factor(self, is_trained: bool) -> float:
        return min(0.6, 100 / self.config.hidden) / (10 if is_trained else 1)

    def fresh_weights(self, seed: int) -> dict[str, np.ndarray]:
        weights = draw_weights(self, self.config.hidden, seed)
        for name in weights:
            if name.endswith(("mix.weight", "contract.weight")):  # they all add to one sum
                weights[name] *= (2 * self.config.layers) ** -0.5
        return weights

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        return ["ids"], self(mx.sym.var("ids"))[0]

    def build_onnx(self, graph: Graph) -> None:
        build_gpt(graph, self.config, get_weights(self))
