"""A causal Transformer with rotary positions, such as Llama, Qwen and GPT-NeoX."""

from typing import ClassVar

from lmbucket.errors import LmbucketError
from lmbucket.models.decoders.config import ROTARY_PRESETS, RotaryConfig
from lmbucket.models.decoders.gpt_neox import GptNeoXForm
from lmbucket.models.decoders.llama import LlamaForm
from lmbucket.models.decoders.network import DecoderLM
from lmbucket.models.decoders.qwen2 import Qwen2Form
from lmbucket.models.decoders.qwen3 import Qwen3Form
from lmbucket.models.decoders.rotary_form import RotaryForm

_FORMS = LlamaForm(), Qwen2Form(), Qwen3Form(), GptNeoXForm()


class RotaryLM(DecoderLM):
    kind = "rotary"
    Config = RotaryConfig
    presets = ROTARY_PRESETS
    hub: ClassVar = {form.model_type: form for form in _FORMS}

    def hub_form(self) -> RotaryForm:
        """Returns the first family that can state all of its settings."""
        nearest = min(_FORMS, key=lambda form: len(form.unstated(self.config)))
        if unstated := nearest.unstated(self.config):
            raise LmbucketError(
                f"no model of transformers has these settings: the nearest, {nearest.model_type}, "
                f"cannot have this {' or '.join(unstated)}; export as onnx"
            )
        return nearest
