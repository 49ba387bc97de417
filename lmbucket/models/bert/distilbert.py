"""DistilBERT: BERT's layers, without segments or a pooler."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lmbucket.models.architecture import Preset
from lmbucket.models.bert.config import BertConfig
from lmbucket.models.bert.hub import EMBEDDINGS, EncoderForm
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.hub.form import activation_of, read_json

_ALIASES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}


@dataclass(frozen=True)
class _Settings:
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
    settings = read_json(path, _Settings, _ALIASES)
    activation = activation_of(settings.activation, "activation", path)
    return BertConfig(
        vocab_size=settings.vocab_size,
        layers=settings.n_layers,
        units=settings.dim,
        hidden=settings.hidden_dim,
        heads=settings.n_heads,
        max_length=settings.max_position_embeddings,
        dropout=settings.dropout,
        attention_dropout=settings.attention_dropout,
        roberta=True,
        activation=activation,
        head_activation=activation,
    )


_FORM = EncoderForm(
    _config,
    "transformer.layer.",
    {
        "attention_cell.query_": "attention.q_lin.",
        "attention_cell.key_": "attention.k_lin.",
        "attention_cell.value_": "attention.v_lin.",
        "proj.": "attention.out_lin.",
        "layer_norm.": "sa_layer_norm.",
        "ffn.ffn_1.": "ffn.lin1.",
        "ffn.ffn_2.": "ffn.lin2.",
        "ffn.layer_norm.": "output_layer_norm.",
    },
    {
        **EMBEDDINGS,
        "bert.decoder.0.": "vocab_transform.",
        "bert.decoder.2.": "vocab_layer_norm.",
    },
    "vocab_projector.",
)


class DistilBert(BertNetwork):
    kind = "distilbert"
    presets: ClassVar = {kind: Preset({"layers": 6, "roberta": True})}
    hub: ClassVar = {kind: _FORM}
