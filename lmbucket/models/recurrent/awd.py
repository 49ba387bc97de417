"""AWD-LSTM, with the weights and regularisers of GluonNLP's AWDRNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, require_fractions, require_integers
from lmbucket.models.architecture import Preset, Settings
from lmbucket.models.recurrent.base import RecurrentBlock, RecurrentForm
from lmbucket.models.recurrent.packed_runner import Regularisers, Stack, fused_layers
from lmbucket.models.symbols import is_symbol, operators_for, parameter_beside
from lmbucket.models.weights import Arrays

nn = mx.gluon.nn
DROP_RATES = ("dropout", "weight_drop", "drop_h", "drop_i", "drop_e")


@dataclass(frozen=True, kw_only=True)
class AwdConfig:
    vocab_size: int
    embed: int = 400
    hidden: int = 1150
    layers: int = 3
    tie: bool = True
    dropout: float = 0.4  # on the last layer's output
    weight_drop: float = 0.5  # on the recurrent weights
    drop_h: float = 0.2  # between layers
    drop_i: float = 0.65  # on the embeddings
    drop_e: float = 0.1  # on whole words of the vocabulary
    alpha: float = 2.0  # penalty on large outputs
    beta: float = 1.0  # penalty on outputs that change fast

    def __post_init__(self) -> None:
        require_integers(self, "vocab_size", "embed", "hidden", "layers")
        require_fractions(self, *DROP_RATES)
        if not (self.alpha >= 0 and self.beta >= 0):
            raise LmbucketError(f"alpha and beta must be at least 0, not {self.alpha}, {self.beta}")

    @property
    def widths(self) -> list[int]:
        """Each layer's width. A tied model's last layer narrows to the embedding's."""
        return [self.hidden] * (self.layers - 1) + [self.embed if self.tie else self.hidden]


def _dropout(values: NDArray, p: float, axes: tuple[int, ...] = ()) -> NDArray:
    # cuDNN's ignores reseeding.
    return operators_for(values).Dropout(values, p=p, axes=axes, cudnn_off=True)


def _drop_units(flow: NDArray, rate: float) -> NDArray:
    """Dropout with one mask for all of a row's time steps."""
    return _dropout(flow, p=rate, axes=(0,)) if rate else flow


class _AwdRnnForm(RecurrentForm):
    layer_prefix = "encoder.{}._unfused.0."

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        return super().settings(arrays) | {"tie": self.is_tied(arrays)}

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        rates = {name: getattr(config, name) for name in DROP_RATES}
        return "AWDRNN", self.sizes(config) | rates | {"mode": "lstm", "tie_weights": config.tie}


def _following(chosen: Settings) -> Settings:
    rate = chosen["dropout"]
    return {**dict.fromkeys(DROP_RATES, rate), "drop_e": rate / 4, "embed": chosen["hidden"]}


_RATES_600 = dict(zip(DROP_RATES, (0.2, 0.2, 0.1, 0.3, 0.05), strict=True))


class AwdLM(RecurrentBlock):
    """LSTM layers with weight drop and activation penalties. States are h and c, layer by layer."""

    kind = "awd"
    Config = AwdConfig
    drop_rates, penalties = DROP_RATES, ("alpha", "beta")
    gluonnlp = _AwdRnnForm()
    presets: ClassVar = {
        "awd": Preset({"hidden": 256, "layers": 1, "dropout": 0.3}, following=_following),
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
        rates = [config.drop_i, *[config.drop_h] * (config.layers - 1), config.dropout]
        others = config.drop_e, config.weight_drop, config.alpha, config.beta
        return Stack("lstm", fused_layers(self.layers), Regularisers(rates, True, *others))

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        raw, after = self._last_outputs(ids, states)
        return _drop_units(raw, self.config.dropout), after

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], NDArray | None]:
        raw, after = self._last_outputs(ids, states)
        dropped = _drop_units(raw, self.config.dropout)
        real = real.astype("float32")
        penalty = self.config.alpha * (dropped.square().mean(axis=2) * real).sum()
        if len(ids) > 1:
            change = (raw[1:] - raw[:-1]).square().mean(axis=2)
            penalty = penalty + self.config.beta * (change * real[1:]).sum()
        return dropped, after, penalty

    def _embed(self, ids: NDArray) -> NDArray:
        config, flow = self.config, self.embedding(ids)
        # A graph may be run in either mode, whichever it was traced in.
        if config.drop_e and (is_symbol(ids) or mx.autograd.is_training()):
            F, shape = operators_for(ids), (config.vocab_size, 1)
            ones = mx.sym.ones(shape) if is_symbol(ids) else mx.nd.ones(shape, ids.context)
            kept = _dropout(ones, p=config.drop_e)
            flow = F.broadcast_mul(flow, F.Embedding(ids, kept, config.vocab_size, 1))
        return _drop_units(flow, config.drop_i)

    def _last_outputs(
        self, ids: NDArray, states: Sequence[NDArray]
    ) -> tuple[NDArray, list[NDArray]]:
        F, flow, after = operators_for(ids), self._embed(ids), []
        for depth, (layer, width) in enumerate(zip(self.layers, self.config.widths, strict=True)):
            if depth:
                flow = _drop_units(flow, self.config.drop_h)
            # The operator itself, since the Gluon layer cannot be handed dropped weights.
            parts = [
                parameter_beside(ids, layer.l0_i2h_weight),
                _dropout(parameter_beside(ids, layer.l0_h2h_weight), p=self.config.weight_drop),
                parameter_beside(ids, layer.l0_i2h_bias),
                parameter_beside(ids, layer.l0_h2h_bias),
            ]
            flow, *own = F.RNN(
                flow,
                F.concat(*[part.reshape((-1,)) for part in parts], dim=0),
                *[state.expand_dims(0) for state in states[2 * depth : 2 * depth + 2]],
                state_size=width,
                num_layers=1,
                mode="lstm",
                state_outputs=True,
            )
            after += [state.squeeze(axis=0) for state in own]
        return flow, after
