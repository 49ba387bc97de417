"""A causal Transformer with learned positions, such as GPT-2."""

from typing import Any, ClassVar

from lmbucket.models.decoders.config import GPT_PRESETS, GptConfig
from lmbucket.models.decoders.gpt2 import Gpt2Form
from lmbucket.models.decoders.network import DecoderLM
from lmbucket.models.symbols import operators_for


class GptLM(DecoderLM):
    kind = "gpt"
    Config = GptConfig
    presets = GPT_PRESETS
    hub: ClassVar = {"gpt2": Gpt2Form()}
    kept_on_resume = ("output_bias",)

    @property
    def format_version(self) -> int:
        return 1 if self.config.has_output_bias and not self.config.end_ids else 3

    def embed(self, ids: Any, positions: Any) -> Any:
        return operators_for(ids).broadcast_add(self.embedding(ids), self.positions(positions))
