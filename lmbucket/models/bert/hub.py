"""Encoders as transformers stores them: BERT and RoBERTa, and what their kin share with them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.bert.config import BERT_ACTIVATIONS, HEADS, NO_SEGMENTS_OR_POOLER, BertConfig
from lmbucket.models.forms.hub import HubForm, present_and_different, read_json, require_settings
from lmbucket.models.transformer.activations import activation_from_hub
from lmbucket.models.transformer.block import NameTable
from lmbucket.models.transformer.checkpoint import (
    require_no_more_layers,
    require_shapes,
    sources_of,
)
from lmbucket.models.weights import set_weights

EMBEDDING_NAMES = {
    "word_embedding": "embeddings.word_embeddings.",
    "position_embedding": "embeddings.position_embeddings.",
    "embedding_norm": "embeddings.LayerNorm.",
}
_ENCODER_NAMES = EMBEDDING_NAMES | {
    "query": "encoder.layer.{}.attention.self.query.",
    "key": "encoder.layer.{}.attention.self.key.",
    "value": "encoder.layer.{}.attention.self.value.",
    "attention_output": "encoder.layer.{}.attention.output.dense.",
    "attention_norm": "encoder.layer.{}.attention.output.LayerNorm.",
    "up": "encoder.layer.{}.intermediate.dense.",
    "down": "encoder.layer.{}.output.dense.",
    "feed_forward_norm": "encoder.layer.{}.output.LayerNorm.",
}
_BERT_NAMES = _ENCODER_NAMES | {
    "segment_embedding": "embeddings.token_type_embeddings.",
    "pooler": "pooler.dense.",
    "next_sentence": "cls.seq_relationship.",
    "head_transform": "cls.predictions.transform.dense.",
    "head_norm": "cls.predictions.transform.LayerNorm.",
    "decoder": "cls.predictions.decoder.",
    "relevance": "classifier.",
    "ranking": "ranking.",
}
_ROBERTA_NAMES = _ENCODER_NAMES | {
    "head_transform": "lm_head.dense.",
    "head_norm": "lm_head.layer_norm.",
    "decoder": "lm_head.decoder.",
}
# Groups of parts that a checkpoint may lack as a whole. They get fresh weights, and a head among
# them counts as untrained.
_OPTIONAL_PARTS = {
    "pooler": ("pooler",),
    "masked_words": ("head_transform", "head_norm", "decoder"),
    "next_sentence": ("next_sentence",),
    "relevance": ("relevance",),
    "ranking": ("ranking",),
}
_FIXED_SETTINGS = {"position_embedding_type": "absolute", "is_decoder": False}
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"


def _in_common_spelling(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors under names that are the same in old checkpoints and new."""
    respelt = {}
    for stored_name, tensor in tensors.items():
        name = re.sub(r"^(bert|roberta|distilbert)\.", "", stored_name)
        name = re.sub(r"\.gamma$", ".weight", name)
        respelt[re.sub(r"\.beta$", ".bias", name)] = tensor
    return respelt


@dataclass(frozen=True)
class _Tying:
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class EncoderForm(HubForm):
    """An encoder with BERT's layers: a mapping of its config.json, and a table of its names."""

    read_config: Callable[[Path], BertConfig]
    names: NameTable
    folds_segments: bool = False  # whether its one segment is added into its positions

    def config(self, path: Path) -> BertConfig:
        require_settings(path, _FIXED_SETTINGS)
        config = self.read_config(path)
        return replace(config, untied=not read_json(path, _Tying).tie_word_embeddings)

    def adjust_to_tensors(self, config: BertConfig, tensors: Mapping[str, Any]) -> BertConfig:
        tensors = _in_common_spelling(tensors)
        if config.untied and not any(name.startswith(self._head_prefix) for name in tensors):
            return replace(config, untied=False)  # it has no head to untie
        if present_and_different(tensors, _WORDS, self.names["decoder"] + "weight"):
            return replace(config, untied=True)
        return config

    @property
    def _head_prefix(self) -> str:
        """How the checkpoint's names in the masked-word head begin."""
        return self.names["decoder"].removesuffix("decoder.")

    def load(
        self, block: Any, tensors: dict[str, Any], folder: Path, contexts: Sequence[mx.Context]
    ) -> None:
        config = block.config
        tensors = self._prepared(tensors, config)
        require_no_more_layers(tensors, self.names, config.layers, folder)
        sources = sources_of(block, self.names)
        weights = {
            name: tensors[source.tensor]
            for name, source in sources.items()
            if source.tensor in tensors
        }
        absent_groups, absent_names = [], []
        for group, parts in _OPTIONAL_PARTS.items():
            names = [name for name, source in sources.items() if source.part.name in parts]
            if not any(name in weights for name in names):
                absent_groups.append(group)
                absent_names += names
        weights |= block.fresh_weights(0, absent_names)
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)
        trained_heads = tuple(head for head in HEADS if head not in absent_groups)
        block.config = replace(config, trained_heads=trained_heads)

    def _prepared(self, stored: Mapping[str, Any], config: BertConfig) -> dict[str, Any]:
        """Returns the tensors under the table's names, and in the shapes that our block has."""
        tensors = _in_common_spelling(stored)
        if self.folds_segments:
            _fold_segments(tensors, config)
        elif len(tensors.get(_SEGMENTS, ())) == 1:  # both texts of a pair then get that one
            tensors[_SEGMENTS] = np.repeat(np.asarray(tensors[_SEGMENTS]), 2, axis=0)
        # A tensor with two names may be stored under either.
        decoder = self.names["decoder"]
        if f"{self._head_prefix}bias" in tensors:
            tensors.setdefault(f"{decoder}bias", tensors[f"{self._head_prefix}bias"])
        if not config.untied and f"{decoder}weight" in tensors:
            tensors.setdefault(_WORDS, tensors[f"{decoder}weight"])
        if len(tensors.get("classifier.bias", ())) != 1:  # only one score is a relevance head
            tensors.pop("classifier.weight", None)
            tensors.pop("classifier.bias", None)
        return tensors


def _fold_segments(tensors: dict[str, Any], config: BertConfig) -> None:
    """GluonNLP's RoBERTa has no segments and no unused positions, so one table serves for both."""
    positions, segments = tensors.pop(_POSITIONS, None), tensors.get(_SEGMENTS)
    # Otherwise the positions are reported as missing, since they are of no use alone.
    if positions is not None and segments is not None and segments.shape[1:] == positions.shape[1:]:
        used = np.asarray(positions, np.float32)[-config.max_length :]
        tensors[_POSITIONS] = used + np.asarray(segments, np.float32)[0]


@dataclass(frozen=True)
class _HubConfig:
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


def _bert_config(path: Path) -> BertConfig:
    theirs = read_json(path, _HubConfig)
    activation = activation_from_hub(theirs.hidden_act, "hidden_act", path, BERT_ACTIVATIONS)
    return BertConfig(
        vocab_size=theirs.vocab_size,
        layers=theirs.num_hidden_layers,
        units=theirs.hidden_size,
        hidden=theirs.intermediate_size,
        heads=theirs.num_attention_heads,
        max_length=theirs.max_position_embeddings,
        dropout=theirs.hidden_dropout_prob,
        attention_dropout=theirs.attention_probs_dropout_prob,
        segments=max(2, theirs.type_vocab_size),
        activation=activation,
        head_activation=activation,
        layer_norm_eps=theirs.layer_norm_eps,
    )


def _roberta_config(path: Path) -> BertConfig:
    theirs = read_json(path, _HubConfig)
    pad_id = 1 if theirs.pad_token_id is None else theirs.pad_token_id
    return replace(
        _bert_config(path),
        max_length=theirs.max_position_embeddings - (pad_id + 1),  # it counts from past that id
        segments=theirs.type_vocab_size,
        head_activation="gelu",
        **NO_SEGMENTS_OR_POOLER,
    )


BERT_FORM = EncoderForm(_bert_config, _BERT_NAMES)
ROBERTA_FORM = EncoderForm(_roberta_config, _ROBERTA_NAMES, folds_segments=True)
