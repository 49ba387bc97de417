"""Qwen2 and Qwen2.5 as transformers stores them: Llama with biases on queries, keys and values."""

import json
from typing import Any, ClassVar

from lmbucket.errors import LmbucketError
from lmbucket.models.decoders.qwen import QwenForm
from lmbucket.models.forms.hub import Saved
from lmbucket.tokenization.tokenizer import Tokenizer

_PIECES = (  # into which Qwen's tokenizer first cuts a text
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Qwen2Form(QwenForm):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    keys: ClassVar = {name: key for name, key in QwenForm.keys.items() if "bias" not in name}
    structure: ClassVar = {**QwenForm.structure, "qkv_bias": True}

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        if not _is_qwens(tokenizer):
            raise LmbucketError(
                "with qkv_bias alone this is a qwen2, whose text transformers always cuts as Qwen "
                "does, and it has another tokenizer; export as onnx"
            )
        return super().save(block, tokenizer)


def _is_qwens(tokenizer: Tokenizer) -> bool:
    document = json.loads(tokenizer.document or "{}")
    steps = (document.get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    return (
        steps[0].get("pattern") == {"Regex": _PIECES}
        and document.get("normalizer") == {"type": "NFC"}
        and not tokenizer.rules.lowercase
    )
