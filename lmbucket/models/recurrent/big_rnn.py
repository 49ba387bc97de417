"""A wide LSTM with a projected state, with the weights of GluonNLP's BigRNN."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lmbucket.backend import NDArray, mx
from lmbucket.errors import require_fractions, require_integers
from lmbucket.kernels.recurrent import PARAMETERS, PROJECTION
from lmbucket.models.architecture import Preset
from lmbucket.models.recurrent.base import RecurrentBlock, RecurrentForm
from lmbucket.models.recurrent.packed_runner import Regularisers, Stack
from lmbucket.models.symbols import is_symbol
from lmbucket.models.weights import Arrays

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
        require_integers(self, "vocab_size", "embed", "hidden", "projection", "layers")
        require_fractions(self, "dropout")


class _BigRnnForm(RecurrentForm):
    layer_prefix, decoder_prefix = "encoder.{}.", "decoder."

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        projection, hidden = arrays["encoder.0.h2r_weight"].shape
        quiet = {"dropout": 0.0} if "encoder.1.h2r_weight" in arrays else {}
        return super().settings(arrays) | {"hidden": hidden, "projection": projection} | quiet

    def parameters(self, block: Any, spacing: int = 1) -> Mapping[str, mx.gluon.Parameter]:
        # There, each dropout cell takes a number of its own.
        return super().parameters(block, 2 if block.config.dropout else 1)

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        rates = {"embed_dropout": config.dropout, "encode_dropout": config.dropout}
        return "BigRNN", self.sizes(config) | rates | {"projection_size": config.projection}


class BigRnnLM(RecurrentBlock):
    """Never tied. States are the projected output and the cell, layer by layer."""

    kind = "big_rnn"
    Config = BigRnnConfig
    fixed: ClassVar = {"tie": False}
    gluonnlp = _BigRnnForm()
    presets: ClassVar = {"big_rnn_lm_2048_512": Preset({}, "gbw")}

    def __init__(self, config: BigRnnConfig) -> None:
        super().__init__(config)
        with self.name_scope():
            self.embedding = nn.Embedding(config.vocab_size, config.embed)
            self.dropout = nn.Dropout(config.dropout)
            self.layers = nn.Sequential()
            for depth in range(config.layers):
                below = config.projection if depth else config.embed
                cell = mx.gluon.contrib.rnn.LSTMPCell
                self.layers.add(cell(config.hidden, config.projection, input_size=below))
            self.decoder = nn.Dense(config.vocab_size, flatten=False, in_units=config.projection)

    def stack(self) -> Stack:
        layers = [{n: getattr(cell, n) for n in (*PARAMETERS, PROJECTION)} for cell in self.layers]
        return Stack("lstm", layers, Regularisers([self.config.dropout] * (len(layers) + 1)))

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        flow, after = self.dropout(self.embedding(ids)), []
        for depth, cell in enumerate(self.layers):
            own = list(states[2 * depth : 2 * depth + 2])
            if is_symbol(ids):  # its length is not known, so the loop has to be in the graph
                flow, own = mx.sym.contrib.foreach(cell, flow, own, name=f"layer{depth}")
            else:
                flow, own = cell.unroll(len(ids), flow, own, layout="TNC", merge_outputs=True)
            flow = self.dropout(flow)
            after += own
        return flow, after
