"""What the recurrent architectures share."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.forms.gluonnlp import GluonNlpForm
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.recurrent_states import RecurrentStates
from lmbucket.models.language.runner import Runner
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.recurrent.graphs import build_recurrent, recurrent_symbol
from lmbucket.models.recurrent.packed_body import PackedRecurrentBody
from lmbucket.models.recurrent.stack import Stack
from lmbucket.models.weights import Arrays, Parameter
from lmbucket.tokenization.tokenizer import Tokenizer, word_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary


class RecurrentBlock(LanguageBlock):
    """`embedding`, `layers` and `decoder`, with a `stack` that says how they are joined."""

    def stack(self) -> Stack:
        raise NotImplementedError

    @cached_property
    def state_widths(self) -> list[int]:
        """Layer by layer: the output's width, and for an LSTM the cell's."""
        stack = self.stack()
        widths = []
        for layer in stack.layers:
            gate_rows, output_width = layer["h2h_weight"].shape
            widths.append(output_width)
            if stack.cell == "lstm":
                widths.append(gate_rows // 4)
        return widths

    @property
    def _computes_its_stack(self) -> bool:
        return "stack" in vars(type(self))  # a subclass that does not say so may compute anything

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return self._computes_its_stack and runs_kernels(ctx, use_kernels)

    def runner(
        self,
        ctx: mx.Context,
        use_kernels: bool = True,
        precision: Precision = "float32",
        *,
        trains: bool = True,
    ) -> Runner:
        if not self.runs_packed(ctx, use_kernels):
            return super().runner(ctx, use_kernels)
        body = PackedRecurrentBody(self, ctx, precision, trains=trains)
        state_kind = RecurrentStates(body, body.head, self.state_widths)
        return Runner(body, body.head, state_kind, self.state_widths)

    def touched_rows(self, read: list[np.ndarray], drawn: list[np.ndarray]) -> dict[str, list]:
        if not self._computes_its_stack:
            return {}
        if self.decoder.weight is self.embedding.weight:
            return {"embedding.weight": read + drawn if drawn else []}
        return {"embedding.weight": read, "decoder.weight": drawn}

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        return recurrent_symbol(self, self.stack())

    def build_onnx(self, graph: Graph) -> None:
        build_recurrent(graph, self, self.stack())


class RecurrentForm(GluonNlpForm):
    context = "stream"
    layer_prefix: ClassVar[str]  # in GluonNLP, with {} for the layer's number
    decoder_prefix = "decoder.0."

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        vocab_size, embed = arrays["embedding.0.weight"].shape
        layers = sum(name.endswith("h2h_weight") for name in arrays)
        hidden = arrays[self.layer_prefix.format(0) + "h2h_weight"].shape[1]
        return {"vocab_size": vocab_size, "embed": embed, "hidden": hidden, "layers": layers}

    def tokenizer(self, vocabulary: Path) -> Tokenizer:
        words = Vocabulary.load(vocabulary)
        if words.eos_id is None:
            raise LmbucketError(f"{vocabulary} has no end-of-sentence token; give the model's own")
        return word_tokenizer(words)

    def parameters(self, block: Any, spacing: int = 1) -> Mapping[str, Parameter]:
        """GluonNLP's numbers for the layers are `spacing` apart."""
        parameters = {
            "embedding.0.weight": block.embedding.weight,
            f"{self.decoder_prefix}weight": block.decoder.weight,
            f"{self.decoder_prefix}bias": block.decoder.bias,
        }
        for depth, layer in enumerate(block.stack().layers):
            prefix = self.layer_prefix.format(depth * spacing)
            parameters |= {prefix + name: parameter for name, parameter in layer.items()}
        return parameters

    def sizes(self, config: Any) -> dict[str, Any]:
        """Returns the arguments that all of GluonNLP's recurrent models take."""
        return {
            "hidden_size": config.hidden,
            "num_layers": config.layers,
            "vocab_size": config.vocab_size,
            "embed_size": config.embed,
        }

    def is_tied(self, arrays: Arrays) -> bool:
        embedding = arrays["embedding.0.weight"]
        return np.array_equal(embedding, arrays.get("decoder.0.weight", embedding))
