"""DistilBERT: BERT's layers, without segments or a pooler."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lmbucket.models.bert.config import BERT_ACTIVATIONS, NO_SEGMENTS_OR_POOLER, BertConfig
from lmbucket.models.bert.hub import EMBEDDING_NAMES, EncoderForm
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.forms.hub import read_json
from lmbucket.models.settings import Preset
from lmbucket.models.transformer.activations import activation_from_hub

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


def _config(path: Path) -> BertConfig:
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
        activation=activation,
        head_activation=activation,
        **NO_SEGMENTS_OR_POOLER,
    )


class DistilBert(BertNetwork):
    kind = "distilbert"
    presets: ClassVar = {kind: Preset(NO_SEGMENTS_OR_POOLER | {"layers": 6})}
    hub: ClassVar = {kind: EncoderForm(_config, NAMES)}
