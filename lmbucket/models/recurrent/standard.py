"""LSTM, GRU and plain RNN language models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError
from lmbucket.kernels.recurrent import GATES
from lmbucket.models.recurrent.base import RecurrentBlock, RecurrentForm
from lmbucket.models.recurrent.checkpoints import (
    read_checkpoint,
    read_vocabulary,
    unnamed_activation,
)
from lmbucket.models.recurrent.config import RecurrentConfig
from lmbucket.models.recurrent.stack import Regularisers, Stack, fused_layers, states_by_layer
from lmbucket.models.settings import Preset, Settings
from lmbucket.models.weights import Arrays, set_weights, weights_of
from lmbucket.tokenization.tokenizer import Tokenizer, word_tokenizer

nn, rnn = mx.gluon.nn, mx.gluon.rnn


def _layer(cell: str, hidden: int, input_size: int) -> mx.gluon.HybridBlock:
    if GATES[cell] == 1:
        activation = "tanh" if cell == "rnn" else "relu"
        return rnn.RNN(hidden, activation=activation, input_size=input_size)
    if cell == "gru":
        return rnn.GRU(hidden, input_size=input_size)
    return rnn.LSTM(hidden, input_size=input_size)


class _StandardRnnForm(RecurrentForm):
    layer_prefix = "encoder._unfused.{}."
    unsure = ("cell",)

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        rows, width = arrays["encoder._unfused.0.h2h_weight"].shape
        cell = {4: "lstm", 3: "gru", 1: "rnn"}[rows // width]  # by its number of gates
        return super().settings(arrays) | {"cell": cell, "tie": self.is_tied(arrays)}

    def settle(
        self, shown: Settings, stated: Settings, zoo_name: str | None, place: Path
    ) -> dict[str, Any]:
        cell = stated.get("cell", shown["cell"])
        if GATES.get(cell) != GATES[shown["cell"]]:
            raise LmbucketError(
                f"{place}: its cells are {shown['cell']}, not {cell}; leave out the name"
            )
        if cell == "rnn" and "cell" not in stated:
            raise LmbucketError(f"{place}: {unnamed_activation(place)}")
        return {}

    def arrays(self, block: Any) -> dict[str, np.ndarray]:
        arrays = super().arrays(block)
        if block.projection is not None:  # StandardRNN has none, so the decoder takes it in
            projection = weights_of(block).read(block.projection.weight)
            arrays["decoder.0.weight"] = arrays["decoder.0.weight"] @ projection
        return arrays

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        if config.layers > 10:
            raise LmbucketError(
                "GluonNLP cannot load more than 10 layers; export as onnx or symbol"
            )
        return "StandardRNN", self.sizes(config) | {
            "mode": "rnn_tanh" if config.cell == "rnn" else config.cell,
            "tie_weights": config.tie and block.projection is None,
            "dropout": config.dropout,
        }


def _plain(cell: str) -> Preset:
    sizes = {"cell": cell, "hidden": 256, "dropout": 0.3}
    return Preset(sizes, derived_defaults=lambda chosen: {"embed": chosen["hidden"]})


def _standard(width: int, dropout: float) -> Preset:
    return Preset({"embed": width, "hidden": width, "layers": 2, "dropout": dropout}, "wikitext-2")


class RecurrentLM(RecurrentBlock):
    """Embedding, recurrent layers and decoder. States are h (and c, for an LSTM) layer by layer.

    A tied model whose `embed` and `hidden` differ has a linear `projection` between the two.
    """

    kind = "recurrent"
    Config = RecurrentConfig
    gluonnlp = _StandardRnnForm()
    presets: ClassVar = {
        **{cell: _plain(cell) for cell in GATES},
        "standard_lstm_lm_200": _standard(200, 0.2),
        "standard_lstm_lm_650": _standard(650, 0.5),
        "standard_lstm_lm_1500": _standard(1500, 0.65),
    }

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__(config)
        vocab_size, embed, hidden = config.vocab_size, config.embed, config.hidden
        with self.name_scope():
            self.embedding = nn.Embedding(vocab_size, embed)
            self.dropout = nn.Dropout(config.dropout)
            # One operator a layer: MXNet's multi-layer operator ignores dropout under MKLDNN,
            # and gives wrong gradients below the top layer without it.
            self.layers = nn.Sequential()
            for depth in range(config.layers):
                self.layers.add(_layer(config.cell, hidden, hidden if depth else embed))
            self.projection = None
            if config.tie and embed != hidden:
                self.projection = nn.Dense(embed, use_bias=False, flatten=False, in_units=hidden)
            self.decoder = nn.Dense(
                vocab_size,
                flatten=False,
                in_units=embed if config.tie else hidden,
                params=self.embedding.params if config.tie else None,
            )

    @classmethod
    def from_checkpoint(
        cls,
        arrays: Arrays,
        params: Path,
        vocabulary: Path,
        name: str | None,
        contexts: Sequence[mx.Context],
    ) -> "tuple[RecurrentLM, Tokenizer, ContextRule] | None":
        checkpoint = read_checkpoint(arrays, params, name)
        if checkpoint is None:
            return None
        settings, weights, by_sentence = checkpoint
        words, context = read_vocabulary(vocabulary, settings["vocab_size"], by_sentence)
        block = cls(RecurrentConfig(**settings))
        set_weights(block, weights, params, contexts)
        return block, word_tokenizer(words), context

    def stack(self) -> Stack:
        rates = Regularisers([self.config.dropout] * (self.config.layers + 1))
        projection = None if self.projection is None else self.projection.weight
        return Stack(self.config.cell, fused_layers(self.layers), rates, projection)

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        hidden = self.dropout(self.embedding(ids))  # (time, batch, embed)
        last_states = []
        first_states = states_by_layer(states, self.config.layers)
        for layer, first in zip(self.layers, first_states, strict=True):
            hidden, last = layer(hidden, [state.expand_dims(0) for state in first])
            hidden = self.dropout(hidden)
            last_states += [state.squeeze(axis=0) for state in last]
        if self.projection is not None:
            hidden = self.projection(hidden)
        return hidden, last_states
