"""Qwen2 and Qwen2.5 as transformers stores them: Llama with biases on queries, keys and values."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lmbucket.errors import LmbucketError
from lmbucket.models.decoders.config import RotaryConfig
from lmbucket.models.decoders.llama import LlamaForm
from lmbucket.models.forms.hub import Saved, read_json
from lmbucket.tokenization.tokenizer import Tokenizer

_PIECES = (  # into which Qwen's tokenizer first cuts a text
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class _Windows:
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[str] | None = None


class Qwen2Form(LlamaForm):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    keys: ClassVar = {name: key for name, key in LlamaForm.keys.items() if "bias" not in name}
    structure: ClassVar = {**LlamaForm.structure, "qkv_bias": True}
    defaults: ClassVar = {**LlamaForm.defaults, "max_position_embeddings": 32768}

    def window(self, config: RotaryConfig, path: Path) -> int | None:
        theirs = read_json(path, _Windows)
        slides = theirs.max_window_layers < config.layers
        if theirs.layer_types is not None:
            slides = set(theirs.layer_types) != {"full_attention"}
        return theirs.sliding_window if theirs.use_sliding_window and slides else None

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        if self.model_type == "qwen2" and not _is_qwens(tokenizer):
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
