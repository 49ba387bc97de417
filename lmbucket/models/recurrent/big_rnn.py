"""A wide LSTM with a projected state, with the weights of GluonNLP's BigRNN."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from lmbucket.backend import NDArray, mx
from lmbucket.kernels.recurrent import PARAMETERS, PROJECTION
from lmbucket.models.recurrent.base import RecurrentBlock, RecurrentForm
from lmbucket.models.recurrent.config import BigRnnConfig
from lmbucket.models.recurrent.stack import Regularisers, Stack, states_by_layer
from lmbucket.models.settings import Preset
from lmbucket.models.symbols import is_symbol
from lmbucket.models.weights import Arrays

nn = mx.gluon.nn


class _BigRnnForm(RecurrentForm):
    layer_prefix, decoder_prefix = "encoder.{}.", "decoder."

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        projection, hidden = arrays["encoder.0.h2r_weight"].shape
        settings = super().settings(arrays) | {"hidden": hidden, "projection": projection}
        if "encoder.1.h2r_weight" in arrays:  # no dropout cell stands between its layers
            settings["dropout"] = 0.0
        return settings

    def parameters(self, block: Any, spacing: int = 1) -> Mapping[str, mx.gluon.Parameter]:
        # In GluonNLP, each dropout cell takes a number of its own.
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
        names = *PARAMETERS, PROJECTION
        layers = [{name: getattr(cell, name) for name in names} for cell in self.layers]
        return Stack("lstm", layers, Regularisers([self.config.dropout] * (len(layers) + 1)))

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        hidden = self.dropout(self.embedding(ids))
        last_states = []
        for depth, first in enumerate(states_by_layer(states, self.config.layers)):
            cell = self.layers[depth]
            if is_symbol(ids):  # its length is not known, so the loop has to be in the graph
                hidden, last = mx.sym.contrib.foreach(cell, hidden, first, name=f"layer{depth}")
            else:
                hidden, last = cell.unroll(len(ids), hidden, first, "TNC", merge_outputs=True)
            hidden = self.dropout(hidden)
            last_states += last
        return hidden, last_states
