"""BERT and RoBERTa as transformers stores them: a mapping of each config, and a table of names."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.models.bert.config import (
    BERT_ACTIVATIONS,
    NO_SEGMENTS_OR_POOLER,
    ROBERTA_SEPARATORS,
    BertConfig,
)
from lmbucket.models.bert.hub import EncoderForm
from lmbucket.models.bert.hub_names import EMBEDDING_NAMES
from lmbucket.models.bert.hub_saving import require_head_activation
from lmbucket.models.bert.runner import output_part
from lmbucket.models.forms.hub import read_json
from lmbucket.models.transformer.activations import activation_from_hub, activation_to_hub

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
    output_part("next_sentence").name: "cls.seq_relationship.",
    "head_transform": "cls.predictions.transform.dense.",
    "head_norm": "cls.predictions.transform.LayerNorm.",
    "decoder": "cls.predictions.decoder.",
}
_ROBERTA_NAMES = _ENCODER_NAMES | {
    "head_transform": "lm_head.dense.",
    "head_norm": "lm_head.layer_norm.",
    "decoder": "lm_head.decoder.",
}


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
    classifier_dropout: float | None = None
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = None


def _read_bert(path: Path) -> BertConfig:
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
        classifier_dropout=theirs.classifier_dropout,
        segments=max(2, theirs.type_vocab_size),
        activation=activation,
        head_activation=activation,
        layer_norm_eps=theirs.layer_norm_eps,
    )


def _hub_config(config: BertConfig, pad_id: int | None) -> _HubConfig:
    return _HubConfig(
        vocab_size=config.vocab_size,
        num_hidden_layers=config.layers,
        hidden_size=config.units,
        intermediate_size=config.hidden,
        num_attention_heads=config.heads,
        max_position_embeddings=config.max_length,
        type_vocab_size=config.segments,
        hidden_act=activation_to_hub(config.activation),
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.spec.attention_dropout,
        classifier_dropout=config.classifier_dropout,
        layer_norm_eps=config.layer_norm_eps,
        pad_token_id=pad_id,
    )


def _write_bert(config: BertConfig, pad_id: int | None) -> dict[str, Any]:
    require_head_activation(config, config.activation)
    return asdict(_hub_config(config, pad_id))


def _read_roberta(path: Path) -> BertConfig:
    theirs = read_json(path, _HubConfig)
    pad_id = 1 if theirs.pad_token_id is None else theirs.pad_token_id
    return replace(
        _read_bert(path),
        max_length=theirs.max_position_embeddings - (pad_id + 1),  # it counts from past that id
        segments=theirs.type_vocab_size,
        head_activation="gelu",
        separators=ROBERTA_SEPARATORS,
        **NO_SEGMENTS_OR_POOLER,
    )


def _write_roberta(config: BertConfig, pad_id: int | None) -> dict[str, Any]:
    require_head_activation(config, "gelu")
    if pad_id is None:
        raise LmbucketError(
            "transformers' RoBERTa counts positions from its padding token, and this vocabulary "
            "has none; export as onnx"
        )
    sizes = {"max_position_embeddings": config.max_length + pad_id + 1, "type_vocab_size": 1}
    return asdict(_hub_config(config, pad_id)) | sizes


BERT_FORM = EncoderForm(
    model_type="bert",
    class_prefix="Bert",
    body_prefix="bert.",
    read_config=_read_bert,
    write_config=_write_bert,
    names=_BERT_NAMES,
)
ROBERTA_FORM = EncoderForm(
    model_type="roberta",
    class_prefix="Roberta",
    body_prefix="roberta.",
    read_config=_read_roberta,
    write_config=_write_roberta,
    names=_ROBERTA_NAMES,
    text_output="classifier.out_proj.",
    text_dense="classifier.dense.",
    dense_activation="tanh",
    folds_segments=True,
)
XLM_ROBERTA_FORM = replace(ROBERTA_FORM, model_type="xlm-roberta", class_prefix="XLMRoberta")
