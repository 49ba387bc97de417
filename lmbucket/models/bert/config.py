"""BERT's settings, and those of the named models."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lmbucket.errors import LmbucketError, require_choice, require_integer
from lmbucket.models.settings import (
    Preset,
    Settings,
    check_settings,
    rate,
    reset_if_default,
    setting,
    size,
)
from lmbucket.models.transformer.spec import TransformerSpec

PAIR_HEADS = ("relevance", "ranking")  # ours, which GluonNLP lacks
HEADS = ("masked_words", "next_sentence", *PAIR_HEADS)
# Stored configs call this switch `roberta`, though DistilBERT has it too.
NO_SEGMENTS_OR_POOLER: dict[str, Any] = {"roberta": True}
ROBERTA = NO_SEGMENTS_OR_POOLER | {"layer_norm_eps": 1e-5, "trained_heads": ("masked_words",)}
# The Gluon form is GluonNLP's encoder, which has these of the Transformer's activations.
BERT_ACTIVATIONS = ("gelu", "approx_gelu", "relu")
_require_activation = partial(require_choice, choices=BERT_ACTIVATIONS)


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    vocab_size: int = size()
    layers: int = size(12, flag="Transformer layers (default: 2).")
    units: int = size(768, flag="The model's width (default: 128).")
    hidden: int = size(
        3072, flag="The width inside the feed-forward layers (default: four times --units)."
    )
    heads: int = size(12, flag="Attention heads (default: one for each 32 units).")
    max_length: int = size(512)
    dropout: float = rate(0.1, flag="The dropout rate (default: 0.1, or the model's own).")
    roberta: bool = False  # see `has_segments` and `has_pooler`
    segments: int = size(2, minimum=0)
    activation: str = setting("gelu", check=_require_activation)
    layer_norm_eps: float = 1e-12
    trained_heads: tuple[str, ...] = ("masked_words", "next_sentence")
    attention_dropout: float | None = rate(None)  # if it is not `dropout`
    # In the masked-word head, if it is not gelu.
    head_activation: str | None = setting(None, check=_require_activation)
    untied: bool | None = None  # True if that head has other weights than the embedding

    def __post_init__(self) -> None:
        if self.has_segments:
            require_integer("segments", self.segments, 2)
        check_settings(self)
        if self.units % self.heads:
            raise LmbucketError(f"units ({self.units}) must be a multiple of heads ({self.heads})")
        for head in self.trained_heads:
            require_choice("head", head, HEADS)
        reset_if_default(self, attention_dropout=self.dropout, head_activation="gelu", untied=False)

    @property
    def has_segments(self) -> bool:
        return not self.roberta

    @property
    def has_pooler(self) -> bool:
        """Without a pooler, there is no next-sentence head either."""
        return not self.roberta

    @property
    def spec(self) -> TransformerSpec:
        attention_dropout = self.attention_dropout
        return TransformerSpec(
            layers=self.layers,
            width=self.units,
            inner_width=self.hidden,
            heads=self.heads,
            activation=self.activation,
            epsilon=self.layer_norm_eps,
            dropout=self.dropout,
            attention_dropout=self.dropout if attention_dropout is None else attention_dropout,
            embedding_dropout=self.dropout,
        )

    @property
    def exported_heads(self) -> list[str]:
        """The heads whose results are the outputs of an exported graph."""
        heads = [head for head in ("masked_words", *PAIR_HEADS) if head in self.trained_heads]
        if not heads:
            raise LmbucketError(
                "this model has no trained head for a graph to give, so its outputs would be "
                "noise; train one with `lmbucket pretrain --init MODEL`, or export as gluonnlp"
            )
        return heads

    @property
    def offered_heads(self) -> tuple[str, ...]:
        return tuple(head for head in HEADS if head != "next_sentence" or self.has_pooler)


def _derived_defaults(chosen: Settings) -> Settings:
    units = chosen["units"]
    return {"hidden": 4 * units, "heads": 1 if units % 32 else units // 32}


_LARGE = {"layers": 24, "units": 1024, "hidden": 4096, "heads": 16}
_BOOKS = "book_corpus_wiki_en_uncased"
_WEB = "openwebtext_ccnews_stories_books_cased"
PRESETS = {
    "bert": Preset({"layers": 2, "units": 128}, derived_defaults=_derived_defaults),
    "bert_12_768_12": Preset({}, _BOOKS),
    "bert_24_1024_16": Preset(_LARGE, _BOOKS),
    "roberta_12_768_12": Preset(ROBERTA, _WEB),
    "roberta_24_1024_16": Preset(_LARGE | ROBERTA, _WEB),
}
