"""AWD-LSTM, with the weights and regularisers of GluonNLP's AWDRNN."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lmbucket.backend import NDArray, mx
from lmbucket.models.recurrent.base import RecurrentBlock, RecurrentForm
from lmbucket.models.recurrent.config import AwdConfig
from lmbucket.models.recurrent.stack import Regularisers, Stack, fused_layers, states_by_layer
from lmbucket.models.settings import Preset, Settings
from lmbucket.models.symbols import is_symbol, operators_for, parameter_beside
from lmbucket.models.weights import Arrays

nn = mx.gluon.nn
DROP_RATES = ("dropout", "weight_drop", "drop_h", "drop_i", "drop_e")


def _dropout(values: NDArray, p: float, axes: tuple[int, ...] = ()) -> NDArray:
    # cuDNN's ignores reseeding.
    return operators_for(values).Dropout(values, p=p, axes=axes, cudnn_off=True)


def _locked_dropout(hidden: NDArray, rate: float) -> NDArray:
    """Dropout with one mask for all of a row's time steps."""
    return _dropout(hidden, p=rate, axes=(0,)) if rate else hidden


class _AwdRnnForm(RecurrentForm):
    layer_prefix = "encoder.{}._unfused.0."

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        return super().settings(arrays) | {"tie": self.is_tied(arrays)}

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        rates = {name: getattr(config, name) for name in DROP_RATES}
        return "AWDRNN", self.sizes(config) | rates | {"mode": "lstm", "tie_weights": config.tie}


def _derived_defaults(chosen: Settings) -> Settings:
    rate = chosen["dropout"]
    return {**dict.fromkeys(DROP_RATES, rate), "drop_e": rate / 4, "embed": chosen["hidden"]}


_RATES_600 = {"dropout": 0.2, "weight_drop": 0.2, "drop_h": 0.1, "drop_i": 0.3, "drop_e": 0.05}


class AwdLM(RecurrentBlock):
    """LSTM layers with weight drop and activation penalties. States are h and c, layer by layer."""

    kind = "awd"
    Config = AwdConfig
    drop_rates = DROP_RATES
    penalties = ("alpha", "beta")
    gluonnlp = _AwdRnnForm()
    presets: ClassVar = {
        "awd": Preset(
            {"hidden": 256, "layers": 1, "dropout": 0.3}, derived_defaults=_derived_defaults
        ),
        "awd_lstm_lm_600": Preset({"embed": 200, "hidden": 600, **_RATES_600}, "wikitext-2"),
        "awd_lstm_lm_1150": Preset({}, "wikitext-2"),
    }

    def __init__(self, config: AwdConfig) -> None:
        super().__init__(config)
        widths = config.widths
        with self.name_scope():
            self.embedding = nn.Embedding(config.vocab_size, config.embed)
            self.layers = nn.Sequential()
            for below, width in zip([config.embed, *widths], widths, strict=False):
                self.layers.add(mx.gluon.rnn.LSTM(width, input_size=below))
            shared = self.embedding.params if config.tie else None
            self.decoder = nn.Dense(
                config.vocab_size, flatten=False, in_units=widths[-1], params=shared
            )

    def stack(self) -> Stack:
        config = self.config
        between_layers = [config.drop_h] * (config.layers - 1)
        regularisers = Regularisers(
            rates=[config.drop_i, *between_layers, config.dropout],
            locked=True,
            drop_e=config.drop_e,
            weight_drop=config.weight_drop,
            alpha=config.alpha,
            beta=config.beta,
        )
        return Stack("lstm", fused_layers(self.layers), regularisers)

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        outputs, last_states = self._last_outputs(ids, states)
        return _locked_dropout(outputs, self.config.dropout), last_states

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], NDArray | None]:
        outputs, last_states = self._last_outputs(ids, states)
        dropped = _locked_dropout(outputs, self.config.dropout)
        real = real.astype("float32")
        penalty = self.config.alpha * (dropped.square().mean(axis=2) * real).sum()
        if len(ids) > 1:
            change = (outputs[1:] - outputs[:-1]).square().mean(axis=2)
            penalty = penalty + self.config.beta * (change * real[1:]).sum()
        return dropped, last_states, penalty

    def _embed(self, ids: NDArray) -> NDArray:
        config = self.config
        embedded = self.embedding(ids)
        # A graph may be run in either mode, whichever it was traced in.
        if config.drop_e and (is_symbol(ids) or mx.autograd.is_training()):
            F, shape = operators_for(ids), (config.vocab_size, 1)
            ones = mx.sym.ones(shape) if is_symbol(ids) else mx.nd.ones(shape, ids.context)
            kept = _dropout(ones, p=config.drop_e)
            embedded = F.broadcast_mul(embedded, F.Embedding(ids, kept, config.vocab_size, 1))
        return _locked_dropout(embedded, config.drop_i)

    def _last_outputs(
        self, ids: NDArray, states: Sequence[NDArray]
    ) -> tuple[NDArray, list[NDArray]]:
        """Returns the top layer's outputs before dropout, and the last states."""
        F = operators_for(ids)
        hidden = self._embed(ids)
        first_states = states_by_layer(states, self.config.layers)
        last_states = []
        for depth, (layer, width) in enumerate(zip(self.layers, self.config.widths, strict=True)):
            if depth:
                hidden = _locked_dropout(hidden, self.config.drop_h)
            # The operator itself, since the Gluon layer cannot be handed dropped weights.
            parts = [
                parameter_beside(ids, layer.l0_i2h_weight),
                _dropout(parameter_beside(ids, layer.l0_h2h_weight), p=self.config.weight_drop),
                parameter_beside(ids, layer.l0_i2h_bias),
                parameter_beside(ids, layer.l0_h2h_bias),
            ]
            hidden, *last = F.RNN(
                hidden,
                F.concat(*[part.reshape((-1,)) for part in parts], dim=0),
                *[state.expand_dims(0) for state in first_states[depth]],
                state_size=width,
                num_layers=1,
                mode="lstm",
                state_outputs=True,
            )
            last_states += [state.squeeze(axis=0) for state in last]
        return hidden, last_states
