"""GPT-NeoX as transformers stores it, and so Pythia."""

from typing import ClassVar

import numpy as np

from lmbucket.files.tensors import StoredArray
from lmbucket.models.decoders.rotary_form import RotaryForm
from lmbucket.models.transformer.spec import PROJECTIONS, Part, TransformerSpec


class GptNeoXForm(RotaryForm):
    model_type = "gpt_neox"
    class_name = "GPTNeoXForCausalLM"
    body = "gpt_neox."
    names: ClassVar = {
        "word_embedding": "embed_in.",
        "attention_norm": "layers.{}.input_layernorm.",
        # One tensor has the first head's query, key and value, then the second head's, and so on.
        **dict.fromkeys(PROJECTIONS, "layers.{}.attention.query_key_value."),
        "attention_output": "layers.{}.attention.dense.",
        "feed_forward_norm": "layers.{}.post_attention_layernorm.",
        "up": "layers.{}.mlp.dense_h_to_4h.",
        "down": "layers.{}.mlp.dense_4h_to_h.",
        "final_norm": "final_layer_norm.",
        "decoder": "embed_out.",
    }
    keys: ClassVar = {
        **RotaryForm.keys,
        "dropout": "hidden_dropout",
        "layer_norm_eps": "layer_norm_eps",
        "parallel_residual": "use_parallel_residual",
        "qkv_bias": "attention_bias",
        "attention_output_bias": "attention_bias",
    }
    rope_keys: ClassVar = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    structure: ClassVar = {"rms_norm": False, "gated": False, "mlp_bias": True}
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "use_parallel_residual": True,
        "rotary_pct": 0.25,
        "attention_bias": True,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "tie_word_embeddings": False,
    }

    def in_our_layout(self, tensor: StoredArray, part: Part, spec: TransformerSpec) -> StoredArray:
        if part.name not in PROJECTIONS or tensor.shape[:1] != (3 * spec.width,):
            return tensor  # a wrong shape is refused later
        by_head = np.arange(3 * spec.width).reshape(spec.heads, 3, -1)
        rows = by_head[:, PROJECTIONS.index(part.name)].ravel()
        return StoredArray((spec.width, *tensor.shape[1:]), lambda: tensor.read()[rows])

    def in_their_layout(self, tensor: np.ndarray, name: str, spec: TransformerSpec) -> np.ndarray:
        if "query_key_value" not in name:
            return tensor
        return tensor.reshape(3, spec.heads, -1).swapaxes(0, 1).reshape(tensor.shape)
