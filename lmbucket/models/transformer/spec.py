"""The one description of a Transformer: its settings, its parts, and what its layers compute.

`run_layers` is written over `Operations`. The kernels (packed_operations.py), Gluon (gluon.py) and
ONNX (onnx.py) each supply those, so a change here reaches all three forms.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

Hidden = TypeVar("Hidden")  # a row of `width` features for each token, in a form's own type

PROJECTIONS: tuple[str, ...] = ("query", "key", "value")
LINEARS = ("attention_output", "up", "down")
NORMS = ("attention_norm", "feed_forward_norm")


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    width: int
    inner_width: int  # inside the feed-forward layers
    heads: int
    activation: str  # a name in activations.py
    epsilon: float  # LayerNorm's
    causal: bool = False
    norm_first: bool = False  # LayerNorm before each branch (GPT-2), or after each sum (BERT)
    bare: bool = False  # for layers like BERT's: no `outer_norm` or dropout comes before them
    dropout: float = 0.0  # on each branch
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0

    @property
    def outer_norm(self) -> "Part":
        """The one LayerNorm that belongs to no layer."""
        return Part("final_norm" if self.norm_first else "embedding_norm")

    def parts(self, names: tuple[str, ...] = (*PROJECTIONS, *LINEARS, *NORMS)) -> list["Part"]:
        """Returns each layer's parts of these names, and `outer_norm` along with the norms."""
        parts = [Part(name, layer) for layer in range(self.layers) for name in names]
        has_outer_norm = not self.bare and NORMS[0] in names
        return [self.outer_norm, *parts] if has_outer_norm else parts


class Part(NamedTuple):
    """Names a (weight, bias) or (gamma, beta) pair, or a table. Weights are (outputs, inputs)."""

    name: str
    layer: int | None = None


class Operations(Protocol[Hidden]):
    def linear(self, inputs: Hidden, part: Part, activation: str | None = None) -> Hidden: ...

    def norm(self, inputs: Hidden, part: Part) -> Hidden: ...

    def self_attention(self, inputs: Hidden, layer: int) -> Hidden:
        """Projects the inputs to queries, keys and values, and returns all heads' outputs."""

    def dropout(self, inputs: Hidden, rate: float) -> Hidden: ...

    def add(self, residual: Hidden, branch: Hidden) -> Hidden: ...


def run_layers(ops: Operations[Hidden], spec: TransformerSpec, embedded: Hidden) -> Hidden:
    """Returns the final, normalised features, given each token's summed embeddings."""

    def attention(inputs: Hidden, layer: int) -> Hidden:
        attended = ops.self_attention(inputs, layer)
        return ops.dropout(ops.linear(attended, Part("attention_output", layer)), spec.dropout)

    def feed_forward(inputs: Hidden, layer: int) -> Hidden:
        inner = ops.linear(inputs, Part("up", layer), spec.activation)
        return ops.dropout(ops.linear(inner, Part("down", layer)), spec.dropout)

    hidden = embedded if spec.bare else ops.dropout(embedded, spec.embedding_dropout)
    if not spec.norm_first and not spec.bare:
        hidden = ops.norm(hidden, spec.outer_norm)
    for layer in range(spec.layers):
        for branch, norm_name in (
            (attention, "attention_norm"),
            (feed_forward, "feed_forward_norm"),
        ):
            norm = Part(norm_name, layer)
            if spec.norm_first:
                hidden = ops.add(hidden, branch(ops.norm(hidden, norm), layer))
            else:
                hidden = ops.norm(ops.add(hidden, branch(hidden, layer)), norm)
    if spec.norm_first:
        hidden = ops.norm(hidden, spec.outer_norm)
    return hidden
