"""The settings of a causal Transformer, and those of the named models."""

from dataclasses import dataclass

from lmbucket.errors import LmbucketError
from lmbucket.models.settings import (
    Preset,
    Settings,
    check_settings,
    rate,
    reset_if_default,
    setting,
    size,
)
from lmbucket.models.transformer.activations import require_activation
from lmbucket.models.transformer.spec import TransformerSpec


@dataclass(frozen=True, kw_only=True)
class GptConfig:
    vocab_size: int = size()
    layers: int = size(12)
    hidden: int = size(768)  # the model's width
    heads: int = size(12, flag="gpt: attention heads (default: one for each 32 of --hidden).")
    inner: int | None = size(None)  # inside the feed-forward layers, if not four times the width
    max_length: int = size(1024)
    dropout: float = rate(0.1)
    attention_dropout: float | None = rate(None)  # these two, if they are not `dropout`
    embedding_dropout: float | None = rate(None)
    activation: str = setting("approx_gelu", check=require_activation)
    layer_norm_eps: float = 1e-5
    tie: bool = True
    start_id: int | None = size(None, minimum=0)  # the BOS token; None means the EOS token
    # GPT-2 has none. None means True, as in the stored models that do not name this setting.
    output_bias: bool | None = None

    def __post_init__(self) -> None:
        check_settings(self)
        if self.hidden % self.heads:
            raise LmbucketError(
                f"hidden ({self.hidden}) must be a multiple of heads ({self.heads}); change either"
            )
        reset_if_default(self, attention_dropout=self.dropout, embedding_dropout=self.dropout)
        reset_if_default(self, output_bias=True)

    @property
    def has_output_bias(self) -> bool:
        return self.output_bias is not False

    @property
    def spec(self) -> TransformerSpec:
        return TransformerSpec(
            layers=self.layers,
            width=self.hidden,
            inner_width=self.inner or 4 * self.hidden,
            heads=self.heads,
            activation=self.activation,
            epsilon=self.layer_norm_eps,
            causal=True,
            norm_first=True,
            dropout=self.dropout,
            attention_dropout=self._or_dropout(self.attention_dropout),
            embedding_dropout=self._or_dropout(self.embedding_dropout),
        )

    def _or_dropout(self, special_rate: float | None) -> float:
        return self.dropout if special_rate is None else special_rate


def _as_gpt2(chosen: Settings) -> Settings:
    return {"output_bias": False}


def _derived_defaults(chosen: Settings) -> Settings:
    return {**_as_gpt2(chosen), "heads": 1 if chosen["hidden"] % 32 else chosen["hidden"] // 32}


_WEB = "openai_webtext"
_MEDIUM = {"layers": 24, "hidden": 1024, "heads": 16}
PRESETS = {
    "gpt": Preset({"layers": 2, "hidden": 256}, derived_defaults=_derived_defaults),
    "gpt2_117m": Preset({"layers": 12, "hidden": 768}, _WEB, _as_gpt2, "openai-community/gpt2"),
    "gpt2_345m": Preset(_MEDIUM, _WEB, _as_gpt2, "openai-community/gpt2-medium"),
}
