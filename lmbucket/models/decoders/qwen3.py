"""Qwen3 as transformers stores it: Qwen2 with normalised queries and keys in place of biases."""

from typing import ClassVar

from lmbucket.models.decoders.llama import LlamaForm
from lmbucket.models.decoders.qwen2 import Qwen2Form


class Qwen3Form(Qwen2Form):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    names: ClassVar = {
        **LlamaForm.names,
        "query_norm": "layers.{}.self_attn.q_norm.",
        "key_norm": "layers.{}.self_attn.k_norm.",
    }
    keys: ClassVar = {name: key for name, key in LlamaForm.keys.items() if name != "mlp_bias"}
    structure: ClassVar = {**LlamaForm.structure, "qk_norm": True}
    defaults: ClassVar = {**Qwen2Form.defaults, "head_dim": 128}
