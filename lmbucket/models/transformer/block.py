"""What a Gluon block states about itself to get the packed and ONNX forms of a Transformer."""

from collections.abc import Mapping

from lmbucket.backend import mx
from lmbucket.kernels.native import PRECISIONS, Precision
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.architecture import Architecture
from lmbucket.models.transformer.spec import Part, TransformerSpec
from lmbucket.models.weights import Parameter, parameter_paths, weight_bytes

# By a part's name, how the names of its parameters begin. "{}" stands for a layer's number.
NameTable = Mapping[str, str]
# How a parameter's name ends in Gluon, and in PyTorch. A part has one or two, in this order.
ENDINGS = {"weight": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}


def prefixes_by_part(table: NameTable, layers: int) -> dict[Part, str]:
    prefixes: dict[Part, str] = {}
    for name, prefix in table.items():
        if "{}" in prefix:
            prefixes |= {Part(name, layer): prefix.format(layer) for layer in range(layers)}
        else:
            prefixes[Part(name)] = prefix
    return prefixes


class TransformerBlock(Architecture):
    """Its config has a `spec`. Beside the parts of spec.py, `names` has "word_embedding" and
    "decoder", and may have "position_embedding", "segment_embedding" and further heads."""

    @property
    def names(self) -> NameTable:
        raise NotImplementedError

    @property
    def spec(self) -> TransformerSpec:
        return self.config.spec

    def child(self, part: Part) -> mx.gluon.Block:
        """Returns the block that holds a part's parameters."""
        block = self
        for name in self.names[part.name].format(part.layer).rstrip(".").split("."):
            block = block._children[name]
        return block

    def parts(self) -> dict[Part, tuple[Parameter, ...]]:
        """Returns the parameters of each part that this block has."""
        paths = dict(parameter_paths(self))
        parts = {}
        for part, prefix in prefixes_by_part(self.names, self.spec.layers).items():
            names = [prefix + ending for ending in ENDINGS if prefix + ending in paths]
            if names:
                parts[part] = tuple(paths[name] for name in names)
        return parts

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return runs_kernels(ctx, use_kernels)

    def scoring_bytes(self, precision: Precision) -> float:
        """A scorer keeps the large matrices only in their packed form."""
        return weight_bytes(self) / 4 * PRECISIONS[precision].bytes_per_weight
