"""BERT's settings, and those of the named models."""

from dataclasses import dataclass
from typing import Any

from lmbucket.errors import LmbucketError, require_choice, require_fractions, require_integers
from lmbucket.models.architecture import Preset, Settings
from lmbucket.models.transformer_graph import ACTIVATIONS

PAIR_HEADS = ("relevance", "ranking")  # ours, which GluonNLP lacks
HEADS = ("masked_words", "next_sentence", *PAIR_HEADS)
ROBERTA: dict[str, Any] = {
    "roberta": True,
    "layer_norm_eps": 1e-5,
    "trained_heads": ("masked_words",),
}


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    vocab_size: int
    layers: int = 12
    units: int = 768
    hidden: int = 3072  # inside the feed-forward layers
    heads: int = 12
    max_length: int = 512
    dropout: float = 0.1
    roberta: bool = False  # no segments, pooler or next-sentence head
    segments: int = 2
    activation: str = "gelu"
    layer_norm_eps: float = 1e-12
    trained_heads: tuple[str, ...] = ("masked_words", "next_sentence")
    attention_dropout: float | None = None  # if it is not `dropout`
    head_activation: str | None = None  # in the masked-word head, if it is not gelu
    untied: bool | None = None  # True if that head has other weights than the embedding

    def __post_init__(self) -> None:
        require_integers(self, "vocab_size", "layers", "units", "hidden", "heads", "max_length")
        require_integers(self, "segments", minimum=0 if self.roberta else 2)
        require_fractions(self, "dropout")
        if self.units % self.heads:
            raise LmbucketError(f"units ({self.units}) must be a multiple of heads ({self.heads})")
        require_choice("activation", self.activation, ACTIVATIONS)
        require_choice("head_activation", self.head_activation or "gelu", ACTIVATIONS)
        # One spelling for each meaning; and an equal rate then follows a later --dropout.
        implied_values = {
            "attention_dropout": self.dropout,
            "head_activation": "gelu",
            "untied": False,
        }
        for name, implied in implied_values.items():
            if getattr(self, name) == implied:
                object.__setattr__(self, name, None)
        if self.attention_dropout is not None:
            require_fractions(self, "attention_dropout")
        for head in self.trained_heads:
            require_choice("head", head, HEADS)

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def exported_heads(self) -> list[str]:
        """A graph's outputs."""
        heads = [head for head in ("masked_words", *PAIR_HEADS) if head in self.trained_heads]
        if not heads:
            raise LmbucketError(
                "this model has no trained head for a graph to give, so its outputs would be "
                "noise; train one with `lmbucket pretrain --init MODEL`, or export as gluonnlp"
            )
        return heads

    @property
    def offered_heads(self) -> tuple[str, ...]:
        return tuple(head for head in HEADS if head != "next_sentence" or not self.roberta)


def _following(chosen: Settings) -> Settings:
    units = chosen["units"]
    return {"hidden": 4 * units, "heads": 1 if units % 32 else units // 32}


_LARGE = {"layers": 24, "units": 1024, "hidden": 4096, "heads": 16}
_BOOKS, _WEB = "book_corpus_wiki_en_uncased", "openwebtext_ccnews_stories_books_cased"
PRESETS = {
    "bert": Preset({"layers": 2, "units": 128}, following=_following),
    "bert_12_768_12": Preset({}, _BOOKS),
    "bert_24_1024_16": Preset(_LARGE, _BOOKS),
    "roberta_12_768_12": Preset(ROBERTA, _WEB),
    "roberta_24_1024_16": Preset(_LARGE | ROBERTA, _WEB),
}
