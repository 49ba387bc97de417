"""What the Qwens' config.json shares: its defaults, and how it states a sliding window."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lmbucket.models.decoders.config import RotaryConfig
from lmbucket.models.decoders.llama import LlamaForm
from lmbucket.models.forms.hub import read_json


@dataclass(frozen=True)
class _Windows:
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[str] | None = None


class QwenForm(LlamaForm):
    defaults: ClassVar = {**LlamaForm.defaults, "max_position_embeddings": 32768}

    def window(self, config: RotaryConfig, path: Path) -> int | None:
        theirs = read_json(path, _Windows)
        slides = theirs.max_window_layers < config.layers
        if theirs.layer_types is not None:
            slides = set(theirs.layer_types) != {"full_attention"}
        return theirs.sliding_window if theirs.use_sliding_window and slides else None
