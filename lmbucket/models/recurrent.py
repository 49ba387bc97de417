"""LSTM, GRU and plain RNN language models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lmbucket.backend import mx
from lmbucket.errors import require_fraction, require_integer, unknown_choice
from lmbucket.models.language import LanguageBlock, NDArray

nn, rnn = mx.gluon.nn, mx.gluon.rnn
CELLS = ("lstm", "gru", "rnn")


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    vocab_size: int
    cell: Literal["lstm", "gru", "rnn"] = "lstm"
    embed: int = 256
    hidden: int = 256
    layers: int = 1
    dropout: float = 0.0  # on the embeddings and on each layer's output
    tie: bool = True

    def __post_init__(self) -> None:
        if self.cell not in CELLS:
            raise unknown_choice("cell", self.cell, CELLS)
        for name in ("vocab_size", "embed", "hidden", "layers"):
            require_integer(name, getattr(self, name))
        require_fraction("dropout", self.dropout)


def _layer(cell: str, hidden: int, input_size: int) -> mx.gluon.HybridBlock:
    if cell == "rnn":
        return rnn.RNN(hidden, activation="tanh", input_size=input_size)
    return (rnn.LSTM if cell == "lstm" else rnn.GRU)(hidden, input_size=input_size)


class RecurrentLM(LanguageBlock):
    """Embedding, recurrent layers and decoder. States are h (and c, for an LSTM) layer by layer.

    A tied model whose `embed` and `hidden` differ has a linear `projection` between the two.
    """

    kind = "recurrent"
    Config = RecurrentConfig

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__()
        self.config = config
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

    @property
    def state_widths(self) -> list[int]:
        return [self.config.hidden] * (self.config.layers * (1 + (self.config.cell == "lstm")))

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        flow = self.dropout(self.embedding(ids))  # (time, batch, embed)
        each = len(states) // self.config.layers
        after = []
        for depth, layer in enumerate(self.layers):
            own = [state.expand_dims(0) for state in states[depth * each : (depth + 1) * each]]
            flow, own = layer(flow, own)
            flow = self.dropout(flow)
            after += [state.reshape(state.shape[1:]) for state in own]
        return flow if self.projection is None else self.projection(flow), after
