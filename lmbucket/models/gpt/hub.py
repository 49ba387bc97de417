"""GPT-2 in transformers' form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.files.tensors import StoredArray
from lmbucket.models.gpt.config import GptConfig
from lmbucket.models.hub.delimiters import END_OF_TEXT_ID, StatedIds
from lmbucket.models.hub.form import (
    CONFIG,
    HubForm,
    activation_of,
    both_differ,
    read_json,
    require_no_more_layers,
    require_shapes,
)
from lmbucket.models.weights import named_parameters, set_weights

_THEIRS = {
    **{"embedding": "wte", "positions": "wpe", "last_norm": "ln_f", "decoder": "lm_head"},
    **{"layers": "h", "attention_norm": "ln_1", "feed_norm": "ln_2", "mix": "attn.c_proj"},
    **{"expand": "mlp.c_fc", "contract": "mlp.c_proj", "gamma": "weight", "beta": "bias"},
}
_JOINED = ("query", "key", "value")  # side by side in one tensor
_THEIRS |= dict.fromkeys(_JOINED, "attn.c_attn")
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class _Settings:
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
    bos_token_id: int | None = END_OF_TEXT_ID
    eos_token_id: int | tuple[int, ...] | None = END_OF_TEXT_ID

    def query_factor(self, depth: int) -> float:
        """The other ways to scale attention are folded into the queries' weights."""
        factor = 1.0 if self.scale_attn_weights else (self.n_embd / self.n_head) ** 0.5
        return factor / (depth + 1 if self.scale_attn_by_inverse_layer_idx else 1)


def _in_a_layer(name: str, tensor: StoredArray, settings: _Settings) -> StoredArray:
    """Their weights are (inputs, outputs)."""
    _, depth, part, _ = name.split(".")
    if part not in _JOINED:
        return tensor.viewed(np.transpose)
    third = tensor.viewed(lambda own: np.array_split(own.T, 3)[_JOINED.index(part)])
    factor = settings.query_factor(int(depth)) if part == "query" else 1
    return StoredArray(third.shape, lambda: np.multiply(third.read(), factor, dtype=np.float32))


def _by_bare_names(tensors: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


class Gpt2Form(HubForm):
    def stated_ids(self, path: Path) -> StatedIds:
        settings = read_json(path, _Settings)
        ends = settings.eos_token_id
        return StatedIds(settings.bos_token_id, (ends,) if isinstance(ends, int) else ends or ())

    def fitted(self, config: GptConfig, tensors: Mapping[str, StoredArray]) -> GptConfig:
        is_untied = both_differ(_by_bare_names(tensors), "wte.weight", "lm_head.weight")
        return replace(config, tie=False) if is_untied else config

    def config(self, path: Path) -> GptConfig:
        settings = read_json(path, _Settings, _ALIASES)
        return GptConfig(
            vocab_size=settings.vocab_size,
            layers=settings.n_layer,
            hidden=settings.n_embd,
            heads=settings.n_head,
            inner=settings.n_inner,
            max_length=settings.n_positions,
            dropout=settings.resid_pdrop,
            attention_dropout=settings.attn_pdrop,
            embedding_dropout=settings.embd_pdrop,
            activation=activation_of(settings.activation_function, "activation_function", path),
            layer_norm_eps=settings.layer_norm_epsilon,
            tie=settings.tie_word_embeddings,
        )

    def load(
        self,
        block: Any,
        tensors: dict[str, StoredArray],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        config, settings = block.config, read_json(folder / CONFIG, _Settings, _ALIASES)
        tensors = _by_bare_names(tensors)
        if config.tie and "lm_head.weight" in tensors:  # some keep a tied matrix under this name
            tensors.setdefault("wte.weight", tensors["lm_head.weight"])
        require_no_more_layers(tensors, "h.", config.layers, folder)
        sources = {
            name: ".".join(_THEIRS.get(part, part) for part in name.split("."))
            for name in named_parameters(block)
        }
        weights: dict[str, Any] = {
            name: _in_a_layer(name, tensors[at], settings) if at[:2] == "h." else tensors[at]
            for name, at in sources.items()
            if at in tensors
        }
        weights["decoder.bias"] = np.zeros(config.vocab_size, np.float32)
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)
