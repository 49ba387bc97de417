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
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.runner import Runner
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.recurrent.graphs import build_recurrent, recurrent_symbol
from lmbucket.models.recurrent.packed_runner import PackedRunner, Stack
from lmbucket.models.weights import Arrays
from lmbucket.models.zoo.params import GluonNlpForm
from lmbucket.tokenization.tokenizer import Tokenizer, word_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary


class RecurrentBlock(LanguageBlock):
    """`embedding`, `layers` and `decoder`, with a `stack` that says how they are joined."""

    def stack(self) -> Stack:
        raise NotImplementedError

    @cached_property
    def state_widths(self) -> list[int]:
        """Layer by layer: the output, and for an LSTM the cell."""
        stack = self.stack()
        shapes = [layer["h2h_weight"].shape for layer in stack.layers]
        return [
            n for gates, width in shapes for n in (width, gates // 4)[: 1 + (stack.cell == "lstm")]
        ]

    @property
    def _is_its_stack(self) -> bool:
        return "stack" in vars(type(self))  # a subclass that does not say so may compute anything

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return self._is_its_stack and runs_kernels(ctx, use_kernels)

    def runner(
        self, ctx: mx.Context, use_kernels: bool = True, precision: Precision = "float32"
    ) -> Runner:
        if self.runs_packed(ctx, use_kernels):
            return PackedRunner(self, ctx, self.stack(), precision)
        return super().runner(ctx, use_kernels)

    def touched_rows(self, read: list[np.ndarray], drawn: list[np.ndarray]) -> dict[str, list]:
        if not self._is_its_stack:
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
        words, embed = arrays["embedding.0.weight"].shape
        layers = sum(name.endswith("h2h_weight") for name in arrays)
        hidden = arrays[self.layer_prefix.format(0) + "h2h_weight"].shape[1]
        return {"vocab_size": words, "embed": embed, "hidden": hidden, "layers": layers}

    def tokenizer(self, vocabulary: Path) -> Tokenizer:
        words = Vocabulary.load(vocabulary)
        if words.eos_id is None:
            raise LmbucketError(f"{vocabulary} has no end-of-sentence token; give the model's own")
        return word_tokenizer(words)

    def parameters(self, block: Any, spacing: int = 1) -> Mapping[str, mx.gluon.Parameter]:
        found = {"embedding.0.weight": block.embedding.weight}
        found |= {self.decoder_prefix + n: getattr(block.decoder, n) for n in ("weight", "bias")}
        for depth, layer in enumerate(block.stack().layers):
            found |= {self.layer_prefix.format(depth * spacing) + n: layer[n] for n in layer}
        return found

    def sizes(self, config: Any) -> dict[str, Any]:
        sizes = {"hidden_size": config.hidden, "num_layers": config.layers}
        return sizes | {"vocab_size": config.vocab_size, "embed_size": config.embed}

    def is_tied(self, arrays: Arrays) -> bool:
        embedding = arrays["embedding.0.weight"]
        return np.array_equal(embedding, arrays.get("decoder.0.weight", embedding))
