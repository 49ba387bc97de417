"""GPT's settings, and those of the named models."""

from dataclasses import dataclass

from lmbucket.errors import LmbucketError, require_choice, require_fractions, require_integers
from lmbucket.models.architecture import Preset, Settings
from lmbucket.models.transformer_graph import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class GptConfig:
    vocab_size: int
    layers: int = 12
    hidden: int = 768  # the model's width
    heads: int = 12
    inner: int | None = None  # inside the feed-forward layers, if not four times that
    max_length: int = 1024
    dropout: float = 0.1
    attention_dropout: float | None = None  # these two, if they are not `dropout`
    embedding_dropout: float | None = None
    activation: str = "approx_gelu"
    layer_norm_eps: float = 1e-5
    tie: bool = True
    start_id: int | None = None  # the token that a text is read after, if not the end token

    def __post_init__(self) -> None:
        require_integers(self, "vocab_size", "layers", "hidden", "heads", "inner", "max_length")
        require_integers(self, "start_id", minimum=0)
        require_fractions(self, "dropout", "attention_rate", "embedding_rate")
        require_choice("activation", self.activation, ACTIVATIONS)
        if self.hidden % self.heads:
            raise LmbucketError(
                f"hidden ({self.hidden}) must be a multiple of heads ({self.heads}); change either"
            )
        # An equal rate is not stored, so that it follows a later --dropout.
        for name in ("attention_dropout", "embedding_dropout"):
            if getattr(self, name) == self.dropout:
                object.__setattr__(self, name, None)

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def embedding_rate(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout


def _following(chosen: Settings) -> Settings:
    return {"heads": 1 if chosen["hidden"] % 32 else chosen["hidden"] // 32}


_WEB, _MEDIUM = "openai_webtext", {"layers": 24, "hidden": 1024, "heads": 16}
PRESETS = {
    "gpt": Preset({"layers": 2, "hidden": 256}, following=_following),
    "gpt2_117m": Preset({"layers": 12, "hidden": 768}, _WEB, hub="openai-community/gpt2"),
    "gpt2_345m": Preset(_MEDIUM, _WEB, hub="openai-community/gpt2-medium"),
}
