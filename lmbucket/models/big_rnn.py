"""A wide LSTM with a projected state, with the weights of GluonNLP's BigRNN."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmbucket.backend import mx
from lmbucket.errors import require_fraction, require_integer
from lmbucket.models.language import LanguageBlock, NDArray

nn = mx.gluon.nn


@dataclass(frozen=True, kw_only=True)
class BigRnnConfig:
    vocab_size: int
    embed: int = 512
    hidden: int = 2048
    projection: int = 512
    layers: int = 1
    dropout: float = 0.1  # on the embeddings and on each layer's output

    def __post_init__(self) -> None:
        for name in ("vocab_size", "embed", "hidden", "projection", "layers"):
            require_integer(name, getattr(self, name))
        require_fraction("dropout", self.dropout)


class BigRnnLM(LanguageBlock):
    """Never tied. States are the projected output and the cell, layer by layer."""

    kind = "big_rnn"
    Config = BigRnnConfig

    def __init__(self, config: BigRnnConfig) -> None:
        super().__init__()
        self.config = config
        with self.name_scope():
            self.embedding = nn.Embedding(config.vocab_size, config.embed)
            self.dropout = nn.Dropout(config.dropout)
            self.layers = nn.Sequential()
            for depth in range(config.layers):
                below = config.projection if depth else config.embed
                cell = mx.gluon.contrib.rnn.LSTMPCell
                self.layers.add(cell(config.hidden, config.projection, input_size=below))
            self.decoder = nn.Dense(config.vocab_size, flatten=False, in_units=config.projection)

    @property
    def state_widths(self) -> list[int]:
        return [self.config.projection, self.config.hidden] * self.config.layers

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        flow, after = self.dropout(self.embedding(ids)), []
        for depth, cell in enumerate(self.layers):
            own = list(states[2 * depth : 2 * depth + 2])
            flow, own = cell.unroll(len(ids), flow, own, layout="TNC", merge_outputs=True)
            flow = self.dropout(flow)
            after += own
        return flow, after
