"""A causal Transformer as a Gluon block."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.decoders.bodies import DecoderBody, PackedDecoderBody, StockDecoderBody
from lmbucket.models.decoders.config import DecoderConfig
from lmbucket.models.decoders.sliding_window import SlidingWindow
from lmbucket.models.decoders.unigrams import start_without_bias
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.runner import Runner
from lmbucket.models.onnx_graph import INT64, Graph
from lmbucket.models.output_head import OutputHead, StockHead
from lmbucket.models.symbols import is_symbol, operators_for, within_positions
from lmbucket.models.transformer.block import NameTable, TransformerBlock
from lmbucket.models.transformer.gluon import ExtendCache, GluonOperations, RMSNorm
from lmbucket.models.transformer.initial_weights import draw_weights
from lmbucket.models.transformer.onnx import OnnxOperations
from lmbucket.models.transformer.spec import TransformerSpec, run_layers

nn = mx.gluon.nn
_NAMES = {
    "word_embedding": "embedding.",
    "position_embedding": "positions.",
    "attention_norm": "layers.{}.attention_norm.",
    "query": "layers.{}.query.",
    "key": "layers.{}.key.",
    "value": "layers.{}.value.",
    "query_norm": "layers.{}.query_norm.",
    "key_norm": "layers.{}.key_norm.",
    "attention_output": "layers.{}.mix.",
    "feed_forward_norm": "layers.{}.feed_norm.",
    "gate": "layers.{}.gate.",
    "up": "layers.{}.expand.",
    "down": "layers.{}.contract.",
    "final_norm": "last_norm.",
    "decoder": "decoder.",
}


def _dense(outputs: int, inputs: int, **options: Any) -> mx.gluon.nn.Dense:
    return nn.Dense(outputs, flatten=False, in_units=inputs, **options)


def _norm(spec: TransformerSpec) -> mx.gluon.HybridBlock:
    kind = RMSNorm if spec.rms_norm else nn.LayerNorm
    return kind(epsilon=spec.epsilon, in_channels=spec.width)


class _Layer(mx.gluon.Block):
    """Holds one layer's parts. Stored models name their weights by these attributes."""

    def __init__(self, config: DecoderConfig, spec: TransformerSpec) -> None:
        super().__init__()

        def linear(part: str, outputs: int, inputs: int = spec.width) -> mx.gluon.nn.Dense:
            return _dense(outputs, inputs, use_bias=config.has_bias(part))

        with self.name_scope():
            self.attention_norm = _norm(spec)
            self.query = linear("query", spec.query_width)
            self.key = linear("key", spec.key_width)
            self.value = linear("value", spec.key_width)
            if spec.qk_norm:
                self.query_norm = RMSNorm(spec.epsilon, spec.head_width)
                self.key_norm = RMSNorm(spec.epsilon, spec.head_width)
            self.mix = linear("attention_output", spec.width, spec.query_width)
            self.feed_norm = _norm(spec)
            if spec.gated:
                self.gate = linear("gate", spec.inner_width)
            self.expand = linear("up", spec.inner_width)
            self.contract = linear("down", spec.width, spec.inner_width)


class DecoderLM(TransformerBlock, LanguageBlock):
    """Its states are each layer's (batch, time so far, 2 * key width) keys and values, or none."""

    synonyms: ClassVar = {"embed": "hidden", "units": "hidden"}
    drop_rates = ("dropout", "attention_dropout", "embedding_dropout")
    length_setting = "max_length"

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        spec = config.spec
        with self.name_scope():
            self.embedding = nn.Embedding(config.vocab_size, spec.width)
            if not spec.rotary_frequencies:
                self.positions = nn.Embedding(config.max_length, spec.width)
            self.layers = nn.Sequential()
            for _ in range(spec.layers):
                self.layers.add(_Layer(config, spec))
            self.last_norm = _norm(spec)
            tied = self.embedding.params if config.tie else None
            self.decoder = _dense(
                config.vocab_size, spec.width, params=tied, use_bias=config.has_output_bias
            )

    @property
    def names(self) -> NameTable:
        return _NAMES

    @property
    def state_widths(self) -> list[int]:
        return []

    def embed(self, ids: Any, positions: Any) -> Any:
        return self.embedding(ids)

    def transform(
        self, ids: Any, positions: Any, extend_cache: ExtendCache, query_block: int | None = None
    ) -> Any:
        """Returns (batch, time, hidden) features of (batch, time) ids and positions."""
        spec = self.spec
        ops = GluonOperations(spec, self.child, positions, extend_cache, query_block)
        return run_layers(ops, spec, self.embed(ids, positions))

    def positions_after(self, ids: Any, states: Sequence[Any]) -> Any:
        """Returns the (1, time) positions of (time, batch) ids that follow the states' tokens."""
        if is_symbol(ids):
            return _symbol_positions(ids, states)
        return _array_positions(ids, states, self.config.max_length)

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        last_states = []

        def extend_cache(layer: int, new: NDArray) -> NDArray:
            cached = operators_for(ids).concat(states[layer], new, dim=1) if states else new
            if is_symbol(cached) and layer == 0:
                cached = within_positions(cached, self.config.max_length)
            last_states.append(cached)
            return cached

        positions = self.positions_after(ids, states)
        features = self.transform(ids.swapaxes(0, 1), positions, extend_cache)
        return features.swapaxes(0, 1), last_states

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], None]:
        """Each row stands alone, also in a stream."""
        return self.features(ids, ())[0], [], None

    def runner(
        self,
        ctx: mx.Context,
        use_kernels: bool = True,
        precision: Precision = "float32",
        *,
        trains: bool = True,
    ) -> Runner:
        body: DecoderBody
        head: OutputHead
        if self.runs_packed(ctx, use_kernels):
            body = PackedDecoderBody(self, ctx, precision, trains=trains)
            head = body.head
        else:
            body = StockDecoderBody(self, ctx)
            head = StockHead(self, use_kernels=use_kernels)
        return Runner(body, head, SlidingWindow(body, head, self.config, ctx))

    def rate_factor(self, is_trained: bool) -> float:
        factor = min(0.6, 100 / self.config.hidden)
        return factor / 10 if is_trained else factor

    def fresh_weights(self, seed: int) -> dict[str, np.ndarray]:
        weights = draw_weights(self, self.config.hidden, seed)
        for layer in range(self.config.layers):
            for part in ("attention_output", "down"):  # all branches add to one residual sum
                name = self.names[part].format(layer) + "weight"
                weights[name] *= (2 * self.config.layers) ** -0.5
        return weights

    def start_from_unigrams(self, log_frequencies: np.ndarray) -> None:
        if self.config.has_output_bias:
            super().start_from_unigrams(log_frequencies)
        else:
            start_without_bias(self, log_frequencies)

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        return ["ids"], self(mx.sym.var("ids"))[0]

    def build_onnx(self, graph: Graph) -> None:
        """The graph is time-major, as those of the recurrent models are."""
        ops = OnnxOperations(graph, self)
        ids = graph.op("Transpose", graph.input("ids", ["time", "batch"], INT64))
        features = graph.op("Transpose", ops.transform(ids), perm=[1, 0, 2])
        graph.output("logits", ops.logits(features), ["time", "batch", self.config.vocab_size])


def _symbol_positions(ids: mx.sym.Symbol, states: Sequence[mx.sym.Symbol]) -> mx.sym.Symbol:
    positions = mx.sym.contrib.arange_like(ids.astype("float32"), axis=0)
    if states:
        earlier = mx.sym.contrib.arange_like(states[0], axis=1, start=1).max()
        positions = mx.sym.broadcast_add(positions, earlier)
    return positions.expand_dims(0)


def _array_positions(ids: NDArray, states: Sequence[NDArray], max_length: int) -> NDArray:
    earlier = states[0].shape[1] if states else 0
    if earlier + len(ids) > max_length:  # a table of positions would clip them
        raise LmbucketError(
            f"{earlier + len(ids)} tokens are more than the model's {max_length} "
            "positions; shorten the text, or use load_model, whose window slides"
        )
    return mx.nd.arange(earlier, earlier + len(ids), ctx=ids.context).expand_dims(0)
