"""DistilBERT: BERT's layers, without segments or a pooler."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from lmbucket.errors import LmbucketError
from lmbucket.models.bert.config import BERT_ACTIVATIONS, NO_SEGMENTS_OR_POOLER, BertConfig
from lmbucket.models.bert.hub import EncoderForm
from lmbucket.models.bert.hub_names import EMBEDDING_NAMES
from lmbucket.models.bert.hub_saving import require_head_activation
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.forms.hub import read_json
from lmbucket.models.settings import Preset
from lmbucket.models.transformer.activations import activation_from_hub, activation_to_hub

NAMES = EMBEDDING_NAMES | {
    "query": "transformer.layer.{}.attention.q_lin.",
    "key": "transformer.layer.{}.attention.k_lin.",
    "value": "transformer.layer.{}.attention.v_lin.",
    "attention_output": "transformer.layer.{}.attention.out_lin.",
    "attention_norm": "transformer.layer.{}.sa_layer_norm.",
    "up": "transformer.layer.{}.ffn.lin1.",
    "down": "transformer.layer.{}.ffn.lin2.",
    "feed_forward_norm": "transformer.layer.{}.output_layer_norm.",
    "head_transform": "vocab_transform.",
    "head_norm": "vocab_layer_norm.",
    "decoder": "vocab_projector.",
}
_ALIASES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}


@dataclass(frozen=True)
class _HubConfig:
    vocab_size: int
    n_layers: int
    dim: int
    hidden_dim: int
    n_heads: int
    max_position_embeddings: int
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    pad_token_id: int | None = 0


def _read_config(path: Path) -> BertConfig:
    theirs = read_json(path, _HubConfig, _ALIASES)
    activation = activation_from_hub(theirs.activation, "activation", path, BERT_ACTIVATIONS)
    return BertConfig(
        vocab_size=theirs.vocab_size,
        layers=theirs.n_layers,
        units=theirs.dim,
        hidden=theirs.hidden_dim,
        heads=theirs.n_heads,
        max_length=theirs.max_position_embeddings,
        dropout=theirs.dropout,
        attention_dropout=theirs.attention_dropout,
        classifier_dropout=theirs.seq_classif_dropout,
        activation=activation,
        head_activation=activation,
        **NO_SEGMENTS_OR_POOLER,
    )


def _write_config(config: BertConfig, pad_id: int | None) -> dict[str, Any]:
    require_head_activation(config, config.activation)
    if config.layer_norm_eps != BertConfig.layer_norm_eps:
        raise LmbucketError(
            f"transformers' DistilBERT has no layer_norm_eps of {config.layer_norm_eps}; export as "
            "onnx or symbol"
        )
    theirs = _HubConfig(
        vocab_size=config.vocab_size,
        n_layers=config.layers,
        dim=config.units,
        hidden_dim=config.hidden,
        n_heads=config.heads,
        max_position_embeddings=config.max_length,
        activation=activation_to_hub(config.activation),
        dropout=config.dropout,
        attention_dropout=config.spec.attention_dropout,
        seq_classif_dropout=config.task_dropout,
        pad_token_id=pad_id,
    )
    return asdict(theirs)


FORM = EncoderForm(
    model_type="distilbert",
    class_prefix="DistilBert",
    body_prefix="distilbert.",
    read_config=_read_config,
    write_config=_write_config,
    names=NAMES,
    text_dense="pre_classifier.",
    dense_activation="relu",
)


class DistilBert(BertNetwork):
    kind = "distilbert"
    presets: ClassVar = {kind: Preset(NO_SEGMENTS_OR_POOLER | {"layers": 6})}
    hub: ClassVar = {kind: FORM}
