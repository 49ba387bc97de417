"""The one description of a Transformer: its settings, its parts, and what its layers compute.

`run_layers` is written over `Operations`. The kernels (packed_operations.py), Gluon (gluon.py) and
ONNX (onnx.py) each supply those, so a change here reaches all three forms.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

Hidden = TypeVar("Hidden")  # a row of `width` features for each token, in a form's own type

PROJECTIONS: tuple[str, ...] = ("query", "key", "value")
NORMS = ("attention_norm", "feed_forward_norm")
HEAD_NORMS = {"query": "query_norm", "key": "key_norm"}


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    """Whether a part has a bias is not said here: it shows in the part's parameters.

    Stored graphs hold these fields, so a new one needs a default that changes nothing.
    """

    layers: int
    width: int
    inner_width: int  # inside the feed-forward layers
    heads: int
    activation: str  # a name in activations.py
    epsilon: float  # of every norm
    causal: bool = False
    norm_first: bool = False  # a norm before each branch (GPT-2), or after each sum (BERT)
    bare: bool = False  # for layers like BERT's: no `outer_norm` or dropout comes before them
    dropout: float = 0.0  # on each branch
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    group: int = 1  # the heads of queries that share each head of keys and values
    head_dim: int | None = None  # a head's width, unless the heads divide `width` among them
    rms_norm: bool = False  # in place of LayerNorm
    gated: bool = False  # the activation acts on "gate", which then multiplies "up"
    parallel_residual: bool = False  # with `norm_first`: both branches read the layer's input
    # Rotary positions. With n frequencies, a head's features k and n + k turn by the token's
    # position times frequency k, and are multiplied by the scale. Later features stay as they are.
    rotary_frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1.0
    qk_norm: bool = False  # an RMSNorm on each head of queries and keys, before they turn

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        """Of all heads' keys together. The values are as wide."""
        return self.query_width // self.group

    @property
    def linears(self) -> tuple[str, ...]:
        """The names of a layer's linear parts, other than the projections."""
        gate = ("gate",) if self.gated else ()
        return "attention_output", *gate, "up", "down"

    @property
    def head_norms(self) -> tuple[str, ...]:
        return tuple(HEAD_NORMS.values()) if self.qk_norm else ()

    @property
    def outer_norm(self) -> "Part":
        """The one norm that belongs to no layer."""
        return Part("final_norm" if self.norm_first else "embedding_norm")

    def parts(self, names: tuple[str, ...] | None = None) -> list["Part"]:
        """Returns each layer's parts of these names, or all, and `outer_norm` along with NORMS."""
        if names is None:
            names = (*PROJECTIONS, *self.linears, *NORMS, *self.head_norms)
        parts = [Part(name, layer) for layer in range(self.layers) for name in names]
        has_outer_norm = not self.bare and NORMS[0] in names
        return [self.outer_norm, *parts] if has_outer_norm else parts


class Part(NamedTuple):
    """Names a weight with any bias, a gamma with any beta, or a table.

    Weights are (outputs, inputs).
    """

    name: str
    layer: int | None = None


class Operations(Protocol[Hidden]):
    def linear(self, inputs: Hidden, part: Part, activation: str | None = None) -> Hidden: ...

    def gated_linear(self, inputs: Hidden, part: Part, gate: Hidden) -> Hidden:
        """Returns `linear(inputs, part) * gate`."""

    def norm(self, inputs: Hidden, part: Part) -> Hidden: ...

    def self_attention(self, inputs: Hidden, layer: int) -> Hidden:
        """Projects the inputs to queries, keys and values, gives the first two any norm and
        rotation, and returns all heads' outputs."""

    def dropout(self, inputs: Hidden, rate: float) -> Hidden: ...

    def add(self, residual: Hidden, branch: Hidden) -> Hidden: ...


def run_layers(ops: Operations[Hidden], spec: TransformerSpec, embedded: Hidden) -> Hidden:
    """Returns the final, normalised features, given each token's summed embeddings."""

    def attention(inputs: Hidden, layer: int) -> Hidden:
        attended = ops.self_attention(inputs, layer)
        return ops.dropout(ops.linear(attended, Part("attention_output", layer)), spec.dropout)

    def feed_forward(inputs: Hidden, layer: int) -> Hidden:
        if spec.gated:
            gate = ops.linear(inputs, Part("gate", layer), spec.activation)
            inner = ops.gated_linear(inputs, Part("up", layer), gate)
        else:
            inner = ops.linear(inputs, Part("up", layer), spec.activation)
        return ops.dropout(ops.linear(inner, Part("down", layer)), spec.dropout)

    hidden = embedded if spec.bare else ops.dropout(embedded, spec.embedding_dropout)
    if not spec.norm_first and not spec.bare:
        hidden = ops.norm(hidden, spec.outer_norm)
    for layer in range(spec.layers):
        first_norm, second_norm = (Part(name, layer) for name in NORMS)
        if spec.norm_first:
            attended = ops.add(hidden, attention(ops.norm(hidden, first_norm), layer))
            source = hidden if spec.parallel_residual else attended
            hidden = ops.add(attended, feed_forward(ops.norm(source, second_norm), layer))
        else:
            attended = ops.norm(ops.add(hidden, attention(hidden, layer)), first_norm)
            hidden = ops.norm(ops.add(attended, feed_forward(attended, layer)), second_norm)
    if spec.norm_first:
        hidden = ops.norm(hidden, spec.outer_norm)
    return hidden
