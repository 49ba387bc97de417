"""Encoders in transformers' form: BERT and RoBERTa, and what their kin share with them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.bert.config import HEADS, BertConfig
from lmbucket.models.hub.form import (
    HubForm,
    activation_of,
    both_differ,
    read_json,
    require_no_more_layers,
    require_settings,
    require_shapes,
)
from lmbucket.models.weights import named_parameters, set_weights

# Parts that a checkpoint may lack as a whole. They get fresh weights and count as untrained.
_OPTIONAL = {
    "pooler": "bert.pooler.",
    "masked_words": "bert.decoder.",
    "next_sentence": "bert.classifier.",
    "relevance": "relevance.",
    "ranking": "ranking.",
}
_ONLY = {"position_embedding_type": "absolute", "is_decoder": False}
_CELL = re.compile(r"bert\.encoder\.transformer_cells\.(\d+)\.(.+)")
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"


def _common_spelling(name: str) -> str:
    """One name for a tensor in old checkpoints and new, with heads or without."""
    name = re.sub(r"^(bert|roberta|distilbert)\.", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


@dataclass(frozen=True)
class _Tying:
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class EncoderForm(HubForm):
    """The two tables lead from the beginnings of our parameters' names to those of theirs."""

    read_config: Callable[[Path], BertConfig]
    layers: str  # what stands before a layer's number
    in_a_layer: Mapping[str, str]
    outside: Mapping[str, str]
    decoder: str  # the beginning of their names for the projection to the vocabulary
    folds_segments: bool = False

    def config(self, path: Path) -> BertConfig:
        require_settings(path, _ONLY)
        return replace(
            self.read_config(path), untied=not read_json(path, _Tying).tie_word_embeddings
        )

    def fitted(self, config: BertConfig, tensors: Mapping[str, Any]) -> BertConfig:
        tensors = {_common_spelling(name): array for name, array in tensors.items()}
        weight = f"{self.decoder}weight"
        if config.untied and not any(name.startswith(self._head) for name in tensors):
            return replace(config, untied=False)  # it has no head to untie
        return replace(config, untied=True) if both_differ(tensors, _WORDS, weight) else config

    @property
    def _head(self) -> str:
        """The beginning of their names in the masked-word head."""
        return self.decoder.removesuffix("decoder.")

    def _source(self, parameter: str) -> str:
        cell = _CELL.fullmatch(parameter)
        start, rest = (f"{self.layers}{cell[1]}.", cell[2]) if cell else ("", parameter)
        outside = {**self.outside, "bert.decoder.3.": self.decoder}
        for ours, theirs in (self.in_a_layer if cell else outside).items():
            if rest.startswith(ours):
                return _common_spelling(start + theirs + rest.removeprefix(ours))
        return ""

    def _share_tied(self, tensors: dict[str, Any], config: BertConfig) -> None:
        """A tensor with two names may be stored under either."""
        if (bias := tensors.get(f"{self._head}bias")) is not None:
            tensors.setdefault(f"{self.decoder}bias", bias)
        if not config.untied and (weight := tensors.get(f"{self.decoder}weight")) is not None:
            tensors.setdefault(_WORDS, weight)

    def load(
        self,
        block: Any,
        tensors: dict[str, Any],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        config = block.config
        tensors = {_common_spelling(name): array for name, array in tensors.items()}
        require_no_more_layers(tensors, self.layers, config.layers, folder)
        if self.folds_segments:
            _fold_segments(tensors, config)
        elif len(tensors.get(_SEGMENTS, ())) == 1:  # both texts of a pair then get that one
            tensors[_SEGMENTS] = np.repeat(np.asarray(tensors[_SEGMENTS]), 2, axis=0)
        self._share_tied(tensors, config)
        if len(tensors.get("classifier.bias", ())) != 1:  # only one score is a relevance head
            tensors = {name: t for name, t in tensors.items() if not name.startswith("classifier.")}

        sources = {name: self._source(name) for name in named_parameters(block)}
        weights = {name: tensors[source] for name, source in sources.items() if source in tensors}
        absent = [p for p, at in _OPTIONAL.items() if not any(n.startswith(at) for n in weights)]
        prefixes = tuple(_OPTIONAL[part] for part in absent)
        weights |= block.fresh_weights(0, [name for name in sources if name.startswith(prefixes)])
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)
        block.config = replace(config, trained_heads=tuple(h for h in HEADS if h not in absent))


def _fold_segments(tensors: dict[str, Any], config: BertConfig) -> None:
    """GluonNLP's RoBERTa has no segments and no unused positions: keep one table for both."""
    positions, segments = tensors.pop(_POSITIONS, None), tensors.get(_SEGMENTS)
    # Otherwise it is reported as missing, since it is of no use without the other.
    if positions is not None and segments is not None and segments.shape[1:] == positions.shape[1:]:
        used = np.asarray(positions, np.float32)[-config.max_length :]
        tensors[_POSITIONS] = used + np.asarray(segments, np.float32)[0]


@dataclass(frozen=True)
class _Settings:
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = None


def _bert_config(path: Path, roberta: bool = False) -> BertConfig:
    settings = read_json(path, _Settings)
    activation = activation_of(settings.hidden_act, "hidden_act", path)
    # RoBERTa counts its positions from one past the padding id, and its head always uses gelu.
    unused = 1 + (1 if settings.pad_token_id is None else settings.pad_token_id) if roberta else 0
    return BertConfig(
        vocab_size=settings.vocab_size,
        layers=settings.num_hidden_layers,
        units=settings.hidden_size,
        hidden=settings.intermediate_size,
        heads=settings.num_attention_heads,
        max_length=settings.max_position_embeddings - unused,
        dropout=settings.hidden_dropout_prob,
        attention_dropout=settings.attention_probs_dropout_prob,
        roberta=roberta,
        segments=settings.type_vocab_size if roberta else max(2, settings.type_vocab_size),
        activation=activation,
        head_activation=None if roberta else activation,
        layer_norm_eps=settings.layer_norm_eps,
    )


EMBEDDINGS = {
    "bert.word_embed.0.": "embeddings.word_embeddings.",
    "bert.encoder.position_": "embeddings.position_embeddings.",
    "bert.encoder.layer_norm.": "embeddings.LayerNorm.",
}
BERT_FORM = EncoderForm(
    _bert_config,
    "encoder.layer.",
    {
        "attention_cell.query_": "attention.self.query.",
        "attention_cell.key_": "attention.self.key.",
        "attention_cell.value_": "attention.self.value.",
        "proj.": "attention.output.dense.",
        "layer_norm.": "attention.output.LayerNorm.",
        "ffn.ffn_1.": "intermediate.dense.",
        "ffn.ffn_2.": "output.dense.",
        "ffn.layer_norm.": "output.LayerNorm.",
    },
    {
        **EMBEDDINGS,
        "bert.token_type_embed.0.": "embeddings.token_type_embeddings.",
        "bert.pooler.": "pooler.dense.",
        "bert.classifier.": "cls.seq_relationship.",
        "bert.decoder.0.": "cls.predictions.transform.dense.",
        "bert.decoder.2.": "cls.predictions.transform.LayerNorm.",
        "relevance.": "classifier.",
        "ranking.": "ranking.",
    },
    "cls.predictions.decoder.",
)
ROBERTA_FORM = replace(
    BERT_FORM,
    read_config=lambda path: _bert_config(path, roberta=True),
    outside={
        **EMBEDDINGS,
        "bert.decoder.0.": "lm_head.dense.",
        "bert.decoder.2.": "lm_head.layer_norm.",
    },
    decoder="lm_head.decoder.",
    folds_segments=True,
)
