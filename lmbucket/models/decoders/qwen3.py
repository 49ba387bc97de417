"""Qwen3 as transformers stores it: Qwen2 with normalised queries and keys in place of biases."""

from typing import ClassVar

from lmbucket.models.decoders.qwen import QwenForm


class Qwen3Form(QwenForm):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    names: ClassVar = {
        **QwenForm.names,
        "query_norm": "layers.{}.self_attn.q_norm.",
        "key_norm": "layers.{}.self_attn.k_norm.",
    }
    keys: ClassVar = {name: key for name, key in QwenForm.keys.items() if name != "mlp_bias"}
    structure: ClassVar = {**QwenForm.structure, "qk_norm": True}
    defaults: ClassVar = {**QwenForm.defaults, "head_dim": 128}
