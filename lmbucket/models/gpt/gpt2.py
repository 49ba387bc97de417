"""GPT-2 as transformers stores it: a mapping of its config, and a table of its names."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray
from lmbucket.models.forms.hub import (
    CONFIG,
    HubForm,
    Saved,
    StatedIds,
    present_and_different,
    read_json,
)
from lmbucket.models.gpt.config import GptConfig
from lmbucket.models.hub.delimiters import END_OF_TEXT_ID
from lmbucket.models.transformer.activations import activation_from_hub, activation_to_hub
from lmbucket.models.transformer.checkpoint import (
    require_no_more_layers,
    require_shapes,
    sources_of,
    their_tensors,
)
from lmbucket.models.transformer.spec import PROJECTIONS, Part
from lmbucket.models.weights import set_weights
from lmbucket.tokenization.tokenizer import Tokenizer

NAMES = {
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
    bos_token_id: int | None = END_OF_TEXT_ID
    eos_token_id: int | tuple[int, ...] | None = END_OF_TEXT_ID

    def query_factor(self, layer: int) -> float:
        """The other ways to scale attention are folded into the queries' weights."""
        factor = 1.0 if self.scale_attn_weights else (self.n_embd / self.n_head) ** 0.5
        return factor / (layer + 1) if self.scale_attn_by_inverse_layer_idx else factor


class Gpt2Form(HubForm):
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

    def stated_ids(self, path: Path) -> StatedIds:
        theirs = read_json(path, _HubConfig)
        if isinstance(theirs.eos_token_id, int):
            return StatedIds(theirs.bos_token_id, (theirs.eos_token_id,))
        return StatedIds(theirs.bos_token_id, theirs.eos_token_id or ())

    def adjust_to_tensors(
        self, config: GptConfig, tensors: Mapping[str, StoredArray], folder: Path
    ) -> GptConfig:
        is_untied = present_and_different(_without_prefix(tensors), "wte.weight", "lm_head.weight")
        return replace(config, tie=False) if is_untied else config

    def load(
        self,
        block: Any,
        tensors: dict[str, StoredArray],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        config, theirs = block.config, read_json(folder / CONFIG, _HubConfig, _ALIASES)
        tensors = _without_prefix(tensors)
        if config.tie and "lm_head.weight" in tensors:  # some keep a tied matrix under this name
            tensors.setdefault("wte.weight", tensors["lm_head.weight"])
        require_no_more_layers(tensors, NAMES, config.layers, folder)
        sources = sources_of(block, NAMES)
        weights: dict[str, Any] = {
            name: _in_our_layout(tensors[source.tensor], source.part, theirs)
            for name, source in sources.items()
            if source.tensor in tensors
        }
        if config.has_output_bias:  # which the caller has asked for
            weights["decoder.bias"] = np.zeros(config.vocab_size, np.float32)
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        config, spec, end_id = block.config, block.spec, tokenizer.vocabulary.eos_id
        tensors = their_tensors(block, NAMES)
        if tensors.pop("lm_head.bias", np.zeros(1)).any():
            raise LmbucketError(
                "this model has an output bias, decoder.bias, which transformers' GPT-2 lacks; "
                "export as onnx, or train it again without output_bias"
            )
        start_id = end_id if config.start_id is None else config.start_id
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
            bos_token_id=start_id,
            eos_token_id=end_id,
        )
        settings = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **asdict(theirs)}
        in_their_layout = dict(starmap(_in_their_layout, tensors.items()))
        return Saved({CONFIG: settings}, in_their_layout, start_id=start_id)


def _in_their_layout(name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
    if name.startswith(NAMES["decoder"]):
        return name, tensor
    return f"transformer.{name}", tensor.T if name.startswith("h.") else tensor


def _without_prefix(tensors: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


def _in_our_layout(tensor: StoredArray, part: Part, theirs: _HubConfig) -> StoredArray:
    """Within GPT-2's layers, a weight is (inputs, outputs)."""
    if part.layer is None:
        return tensor
    if part.name not in PROJECTIONS:
        return tensor.viewed(np.transpose)
    third = tensor.viewed(lambda joint: np.array_split(joint.T, 3)[PROJECTIONS.index(part.name)])
    factor = theirs.query_factor(part.layer) if part.name == "query" else 1
    return StoredArray(third.shape, lambda: np.multiply(third.read(), factor, dtype=np.float32))
