"""BERT's settings, and those of the named models."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lmbucket.errors import LmbucketError, require_choice, require_integer
from lmbucket.models.classifier import (
    NEXT_SENTENCE,
    PAIR_HEADS,
    RANKING,
    RELEVANCE,
    TASK_KINDS,
    Classifier,
)
from lmbucket.models.pooling import Embedder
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

HEADS = ("masked_words", "next_sentence", *PAIR_HEADS)  # that a model has, trained or not
# Stored configs call this switch `roberta`, though DistilBERT has it too.
NO_SEGMENTS_OR_POOLER: dict[str, Any] = {"roberta": True}
ROBERTA = NO_SEGMENTS_OR_POOLER | {"layer_norm_eps": 1e-5, "trained_heads": ("masked_words",)}
ROBERTA_SEPARATORS = 2  # <s> A </s></s> B </s>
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
    # The heads of classification and tagging tasks, and pair heads with a dense layer of their own.
    classifiers: tuple[Classifier, ...] | None = None
    classifier_dropout: float | None = rate(None)  # in the heads of those tasks, if not `dropout`
    separators: int | None = size(None)  # between the texts of a pair, if more than one
    embedder: Embedder | None = None

    def __post_init__(self) -> None:
        if self.has_segments:
            require_integer("segments", self.segments, 2)
        check_settings(self)
        if self.units % self.heads:
            raise LmbucketError(f"units ({self.units}) must be a multiple of heads ({self.heads})")
        for head in self.trained_heads:
            require_choice("head", head, HEADS)
        reset_if_default(self, attention_dropout=self.dropout, head_activation="gelu", untied=False)
        reset_if_default(self, classifiers=(), classifier_dropout=self.dropout, separators=1)
        if any(classifier.name in HEADS for classifier in self.task_classifiers):
            raise LmbucketError(f"the names {', '.join(HEADS)} are those of other kinds of head")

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
    def all_classifiers(self) -> dict[str, Classifier]:
        """By name, trained or not."""
        always = [NEXT_SENTENCE, RELEVANCE, RANKING] if self.has_pooler else [RELEVANCE, RANKING]
        return {classifier.name: classifier for classifier in (*always, *(self.classifiers or ()))}

    @property
    def task_classifiers(self) -> list[Classifier]:
        return [head for head in self.classifiers or () if head.kind in TASK_KINDS]

    @property
    def trained(self) -> list[str]:
        """The names of all heads whose answers mean something."""
        return [*self.trained_heads, *(classifier.name for classifier in self.task_classifiers)]

    @property
    def offered_kinds(self) -> tuple[str, ...]:
        """The kinds of task that it can learn."""
        heads = (head for head in HEADS if head != "next_sentence" or self.has_pooler)
        return (*heads, *TASK_KINDS)

    @property
    def task_dropout(self) -> float:
        return self.dropout if self.classifier_dropout is None else self.classifier_dropout

    def dropout_in(self, classifier: Classifier) -> float:
        return self.task_dropout if classifier.kind in TASK_KINDS else 0.0

    def uses_pooler(self, classifier: Classifier) -> bool:
        return self.has_pooler and not classifier.tags_words and classifier.activation is None

    def require_trained(self, head: str) -> None:
        if head not in HEADS:
            require_choice("task", head, self.trained)
        if head not in self.trained:
            raise LmbucketError(
                f"this model's {head} head was never trained, so its answers would be noise. Train "
                f'it with `lmbucket pretrain --init MODEL` and a task of kind "{head}"'
            )

    def main_classifier(self) -> Classifier | None:
        """Returns the classifier that is meant where no task is named, if it has any."""
        pair_heads = [self.all_classifiers[name] for name in PAIR_HEADS if name in self.trained]
        candidates = self.task_classifiers or pair_heads
        if len(candidates) > 1:
            names = ", ".join(classifier.name for classifier in candidates)
            raise LmbucketError(f"this model has the tasks {names}; choose one with --task")
        return candidates[0] if candidates else None


def _derived_defaults(chosen: Settings) -> Settings:
    units = chosen["units"]
    return {"hidden": 4 * units, "heads": 1 if units % 32 else units // 32}


def roberta_defaults(chosen: Settings) -> Settings:
    return {"separators": ROBERTA_SEPARATORS}


_LARGE = {"layers": 24, "units": 1024, "hidden": 4096, "heads": 16}
_BOOKS = "book_corpus_wiki_en_uncased"
_WEB = "openwebtext_ccnews_stories_books_cased"
PRESETS = {
    "bert": Preset({"layers": 2, "units": 128}, derived_defaults=_derived_defaults),
    "bert_12_768_12": Preset({}, _BOOKS),
    "bert_24_1024_16": Preset(_LARGE, _BOOKS),
    "roberta_12_768_12": Preset(ROBERTA, _WEB, roberta_defaults),
    "roberta_24_1024_16": Preset(_LARGE | ROBERTA, _WEB, roberta_defaults),
}
