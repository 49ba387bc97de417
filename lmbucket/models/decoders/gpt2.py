"""GPT-2 as transformers stores it: a mapping of its config, and a table of its names."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.files.tensors import StoredArray
from lmbucket.models.decoders.config import GptConfig
from lmbucket.models.decoders.hub_form import DecoderForm
from lmbucket.models.forms.hub import CONFIG, read_json
from lmbucket.models.transformer.activations import activation_from_hub, activation_to_hub
from lmbucket.models.transformer.checkpoint import Source
from lmbucket.models.transformer.spec import PROJECTIONS, Part, TransformerSpec

_NAMES = {
    "word_embedding": "wte.",
    "position_embedding": "wpe.",
    "attention_norm": "h.{}.ln_1.",
    "query": "h.{}.attn.c_attn.",  # these three lie side by side in one tensor
    "key": "h.{}.attn.c_attn.",
    "value": "h.{}.attn.c_attn.",
    "attention_output": "h.{}.attn.c_proj.",
    "feed_forward_norm": "h.{}.ln_2.",
    "up": "h.{}.mlp.c_fc.",
    "down": "h.{}.mlp.c_proj.",
    "final_norm": "ln_f.",
    "decoder": "lm_head.",
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class _HubConfig:
    vocab_size: int = 50257
    n_layer: int = 12
    n_embd: int = 768
    n_head: int = 12
    n_inner: int | None = None
    n_positions: int = 1024
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def query_factor(self, layer: int) -> float:
        """The other ways to scale attention are folded into the queries' weights."""
        factor = 1.0 if self.scale_attn_weights else (self.n_embd / self.n_head) ** 0.5
        return factor / (layer + 1) if self.scale_attn_by_inverse_layer_idx else factor


class Gpt2Form(DecoderForm):
    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    body = "transformer."
    names = _NAMES

    def config(self, path: Path) -> GptConfig:
        theirs = read_json(path, _HubConfig, _ALIASES)
        return GptConfig(
            vocab_size=theirs.vocab_size,
            layers=theirs.n_layer,
            hidden=theirs.n_embd,
            heads=theirs.n_head,
            inner=theirs.n_inner,
            max_length=theirs.n_positions,
            dropout=theirs.resid_pdrop,
            attention_dropout=theirs.attn_pdrop,
            embedding_dropout=theirs.embd_pdrop,
            activation=activation_from_hub(theirs.activation_function, "activation_function", path),
            layer_norm_eps=theirs.layer_norm_epsilon,
            tie=theirs.tie_word_embeddings,
            output_bias=False,
        )

    def settings(self, config: GptConfig) -> dict[str, Any]:
        spec = config.spec
        theirs = _HubConfig(
            vocab_size=config.vocab_size,
            n_layer=config.layers,
            n_embd=config.hidden,
            n_head=config.heads,
            n_inner=config.inner,
            n_positions=config.max_length,
            activation_function=activation_to_hub(config.activation),
            resid_pdrop=config.dropout,
            attn_pdrop=spec.attention_dropout,
            embd_pdrop=spec.embedding_dropout,
            layer_norm_epsilon=config.layer_norm_eps,
            tie_word_embeddings=config.tie,
        )
        return asdict(theirs)

    def in_our_layout(self, tensor: StoredArray, part: Part, spec: TransformerSpec) -> StoredArray:
        """Within GPT-2's layers, a weight is (inputs, outputs)."""
        if part.layer is None:
            return tensor
        if part.name not in PROJECTIONS:
            return tensor.viewed(np.transpose)
        return tensor.viewed(lambda joint: np.array_split(joint.T, 3)[PROJECTIONS.index(part.name)])

    def in_their_layout(self, tensor: np.ndarray, name: str, spec: TransformerSpec) -> np.ndarray:
        return tensor.T if name.startswith("h.") else tensor

    def fold_settings(
        self, weights: dict[str, Any], sources: Mapping[str, Source], folder: Path
    ) -> None:
        theirs = read_json(folder / CONFIG, _HubConfig, _ALIASES)
        for name, tensor in weights.items():
            part = sources[name].part
            if part.name == "query" and part.layer is not None:
                weights[name] = _scaled(tensor, theirs.query_factor(part.layer))


def _scaled(tensor: StoredArray, factor: float) -> StoredArray:
    return StoredArray(tensor.shape, lambda: np.multiply(tensor.read(), factor, dtype=np.float32))
