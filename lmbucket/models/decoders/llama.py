"""Llama as transformers stores it, and so SmolLM2, TinyLlama and many others."""

from typing import ClassVar

from lmbucket.models.decoders.rotary_form import RotaryForm


class LlamaForm(RotaryForm):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    body = "model."
    names: ClassVar = {
        "word_embedding": "embed_tokens.",
        "attention_norm": "layers.{}.input_layernorm.",
        "query": "layers.{}.self_attn.q_proj.",
        "key": "layers.{}.self_attn.k_proj.",
        "value": "layers.{}.self_attn.v_proj.",
        "attention_output": "layers.{}.self_attn.o_proj.",
        "feed_forward_norm": "layers.{}.post_attention_layernorm.",
        "gate": "layers.{}.mlp.gate_proj.",
        "up": "layers.{}.mlp.up_proj.",
        "down": "layers.{}.mlp.down_proj.",
        "final_norm": "norm.",
        "decoder": "lm_head.",
    }
    keys: ClassVar = {
        **RotaryForm.keys,
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "layer_norm_eps": "rms_norm_eps",
        "qkv_bias": "attention_bias",
        "attention_output_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
    }
    structure: ClassVar = {"dropout": 0.0}
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0.0,
        "tie_word_embeddings": False,
    }
    fixed: ClassVar = {"rope_interleaved": False}
