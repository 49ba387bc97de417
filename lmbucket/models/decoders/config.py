"""The settings of the causal Transformers, and those of the named models."""

from dataclasses import dataclass, field, replace

from lmbucket.errors import LmbucketError
from lmbucket.models.decoders.rope import Rope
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
from lmbucket.models.transformer.spec import PROJECTIONS, TransformerSpec
from lmbucket.rounding import ceil_div


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int = size()
    layers: int = size(12)
    hidden: int = size(768)  # the model's width
    heads: int = size(
        12, flag="gpt, llama: attention heads (default: one for each 32 of --hidden)."
    )
    inner: int | None = size(None)  # inside the feed-forward layers, if not four times the width
    max_length: int = size(1024)
    dropout: float = rate(0.1)
    attention_dropout: float | None = rate(None)  # these two, if they are not `dropout`
    embedding_dropout: float | None = rate(None)
    activation: str = setting("approx_gelu", check=require_activation)
    layer_norm_eps: float = 1e-5
    tie: bool = True
    start_id: int | None = size(None, minimum=0)  # the BOS token; None means the EOS token
    end_ids: tuple[int, ...] | None = None  # further tokens at which generating stops

    def __post_init__(self) -> None:
        check_settings(self)
        reset_if_default(self, attention_dropout=self.dropout, embedding_dropout=self.dropout)

    def _require_multiple(self, name: str, of: str) -> None:
        larger, smaller = getattr(self, name), getattr(self, of)
        if larger % smaller:
            raise LmbucketError(
                f"{name} ({larger}) must be a multiple of {of} ({smaller}); change either"
            )

    @property
    def has_output_bias(self) -> bool:
        return False

    def has_bias(self, part: str) -> bool:
        """Whether a layer's linear part of this name has one."""
        return True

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


@dataclass(frozen=True, kw_only=True)
class GptConfig(DecoderConfig):
    # GPT-2 has none. None means True, as in the stored models that do not name this setting.
    output_bias: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("hidden", "heads")
        reset_if_default(self, output_bias=True)

    @property
    def has_output_bias(self) -> bool:
        return self.output_bias is not False


@dataclass(frozen=True, kw_only=True)
class RotaryConfig(DecoderConfig):
    """The defaults are Llama's structure. The fields are explained in TransformerSpec."""

    kv_heads: int | None = size(
        None, flag="llama: heads of keys and values, each shared by several (default: --heads)."
    )
    head_dim: int | None = size(None)
    activation: str = setting("silu", check=require_activation)
    gated: bool = True
    rms_norm: bool = True
    qk_norm: bool = False
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    rope: Rope = field(default_factory=Rope)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim is None:
            self._require_multiple("hidden", "heads")
        if self.kv_heads is not None:
            self._require_multiple("heads", "kv_heads")
        self.rope.check(self._head_width, self.max_length)
        reset_if_default(self, kv_heads=self.heads, head_dim=self.hidden / self.heads)
        reset_if_default(self, inner=4 * self.hidden)

    @property
    def _head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads

    def has_bias(self, part: str) -> bool:
        if part in PROJECTIONS:
            return self.qkv_bias
        return self.attention_output_bias if part == "attention_output" else self.mlp_bias

    @property
    def spec(self) -> TransformerSpec:
        return replace(
            super().spec,
            group=self.heads // (self.kv_heads or self.heads),
            head_dim=self.head_dim,
            rms_norm=self.rms_norm,
            gated=self.gated,
            parallel_residual=self.parallel_residual,
            rotary_frequencies=self.rope.frequencies(self._head_width),
            rotary_scale=self.rope.scale,
            qk_norm=self.qk_norm,
        )


def _as_gpt2(chosen: Settings) -> Settings:
    return {"output_bias": False}


def _heads(chosen: Settings) -> Settings:
    return {"heads": 1 if chosen["hidden"] % 32 else chosen["hidden"] // 32}


def _gpt_defaults(chosen: Settings) -> Settings:
    return {**_as_gpt2(chosen), **_heads(chosen)}


def _llama_defaults(chosen: Settings) -> Settings:
    """Three matrices of this width have about as many weights as a GPT's two."""
    return {**_heads(chosen), "inner": 16 * ceil_div(chosen["hidden"], 6)}


_WEB = "openai_webtext"
_MEDIUM = {"layers": 24, "hidden": 1024, "heads": 16}
GPT_PRESETS = {
    "gpt": Preset({"layers": 2, "hidden": 256}, derived_defaults=_gpt_defaults),
    "gpt2_117m": Preset({"layers": 12, "hidden": 768}, _WEB, _as_gpt2, "openai-community/gpt2"),
    "gpt2_345m": Preset(_MEDIUM, _WEB, _as_gpt2, "openai-community/gpt2-medium"),
}
ROTARY_PRESETS = {"llama": Preset({"layers": 2, "hidden": 256}, derived_defaults=_llama_defaults)}
