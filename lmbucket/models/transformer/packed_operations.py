"""A Transformer's operations on the kernels, for one pass over tokens without padding.

In training, each operation leaves its backward step on a tape, as an autograd would. Dropout and
the residual sum are put off until the LayerNorm that follows them, whose kernel does all three.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from lmbucket.kernels.attention import Attention, AttentionLayout
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Pair, Workspace
from lmbucket.kernels.product import JointLinear, Linear
from lmbucket.kernels.rows import add_rows, put_rows, take_rows
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.spec import PROJECTIONS, Part, TransformerSpec

ParameterLookup = Callable[[Part], Pair]  # gives a part's two parameters, or their gradients
# Where only some tokens are output, the last layer projects their queries apart from all the keys.
QUERY, KEY_AND_VALUE = PROJECTIONS[:1], PROJECTIONS[1:]


@dataclass
class Kernels:
    """The kernels' objects for all layers, with their weights and buffers. All passes use them."""

    projections: Mapping[tuple[int, tuple[str, ...]], JointLinear]  # by layer and parts
    linears: Mapping[Part, Linear]
    norms: Mapping[Part, LayerNorm]
    attentions: Sequence[Attention]
    workspace: Workspace
    norm_weights: dict[Part, Pair] = field(default_factory=dict)


@dataclass(eq=False)
class Tensor:
    values: np.ndarray  # (tokens, width)
    gradient: np.ndarray | None = None
    # An activation's derivative. The next linear layer multiplies by it on the way back.
    slopes: np.ndarray | None = None
    output_rows: "Tensor | None" = None  # the rows of the output tokens, once taken
    # `norm` turns the values, which are still the branch's, into `residual + dropout(branch)`.
    branch: "Tensor | None" = None
    rate: float = 0.0
    residual: "Tensor | None" = None


class PackedOperations:
    """`output_tokens` holds the tokens whose features are wanted, or is None for all. From the last
    layer's attention on, only those are computed. A `seed` turns dropout on. A pass that `learns`
    can go backward."""

    def __init__(
        self,
        spec: TransformerSpec,
        kernels: Kernels,
        layouts: tuple[AttentionLayout, AttentionLayout],
        output_tokens: np.ndarray | None,
        cache: KVView | None,
        seed: int | None = None,
        *,
        learns: bool = False,
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self._layout, self._output_layout = layouts
        self._output_tokens = output_tokens
        self._cache = cache
        self._learns = learns
        self._drops = seed is not None
        self._seeds = count(seed or 0)
        self._is_past_last_attention = False
        self._tape: list[Callable[[ParameterLookup], None]] = []
        self._gradient_buffers: dict[str, np.ndarray] = {}  # those that are in use

    def linear(self, inputs: Tensor, part: Part, activation: str | None = None) -> Tensor:
        linear = self._kernels.linears[part]
        shape = len(inputs.values), linear.shape[0]
        out = Tensor(self._buffer(part.name, part.layer, shape))
        if activation and self._learns:
            out.slopes = self._buffer(f"{part.name} slopes", part.layer, shape)
        linear.forward(inputs.values, out.values, activation or "identity", out.slopes)

        def backward(gradients: ParameterLookup) -> None:
            linear.weight_gradient(inputs.values, _gradient_of(out), *gradients(part))
            self._through_linear(linear, inputs, out)

        self._record(backward)
        return out

    def dropout(self, inputs: Tensor, rate: float) -> Tensor:
        return Tensor(inputs.values, branch=inputs, rate=rate if self._drops else 0.0)

    def add(self, residual: Tensor, branch: Tensor) -> Tensor:
        if self._is_past_last_attention:
            self._is_past_last_attention = False
            residual = self._take_output_rows(residual)
        return replace(branch, residual=residual)

    def norm(self, inputs: Tensor, part: Part) -> Tensor:
        norm, branch, residual = self._kernels.norms[part], inputs.branch, inputs.residual
        assert branch is not None, "the kernel normalises the result of `dropout` or `add`"
        out = Tensor(self._buffer(part.name, part.layer, inputs.values.shape))
        norm.forward(
            inputs.values,
            residual.values if residual else None,
            self._kernels.norm_weights[part],
            out.values,
            inputs.rate,
            next(self._seeds),
        )

        def backward(gradients: ParameterLookup) -> None:
            # The sum has a gradient already if it went on as the next branch's residual.
            d_out, d_carried = _gradient_of(out), inputs.gradient
            d_sum = d_out if d_carried is None else d_carried
            branch.gradient = self._new_gradient(branch)
            norm.backward(d_out, d_carried, d_sum, branch.gradient, gradients(part))
            if d_sum is not d_out:
                self._release(d_out)
            if residual:
                assert residual.gradient is None, "the sum is the last use of a residual"
                residual.gradient = d_sum

        self._record(backward)
        return out

    def self_attention(self, inputs: Tensor, layer: int) -> Tensor:
        width, layout = self._spec.width, self._layout
        if self._output_tokens is not None and layer == self._spec.layers - 1:
            layout, self._is_past_last_attention = self._output_layout, True
            projected = [
                self._project(self._take_output_rows(inputs), layer, QUERY),
                self._project(inputs, layer, KEY_AND_VALUE),
            ]
        else:
            projected = [self._project(inputs, layer, PROJECTIONS)]
        queries, keys, values = _split([tensor.values for tensor in projected], width)
        if self._cache:
            table = self._cache.tables[layer]
            put_rows(table, self._cache.new_rows, projected[-1].values[:, -2 * width :])
            keys, values = table[:, :width], table[:, width:]
        attention = self._kernels.attentions[layer]
        out = Tensor(self._buffer("attended", layer, queries.shape))
        rate = self._spec.attention_dropout if self._drops else 0.0
        attention.forward((queries, keys, values), layout, out.values, rate, next(self._seeds))

        def backward(_: ParameterLookup) -> None:
            for tensor in projected:
                tensor.gradient = self._new_gradient(tensor)
            d_projected = _split([_gradient_of(tensor) for tensor in projected], width)
            attention.backward(_gradient_of(out), d_projected)
            self._release(_gradient_of(out))

        self._record(backward)
        return out

    def backward(
        self, features: Tensor, d_features: np.ndarray, gradients: ParameterLookup
    ) -> None:
        """Adds to the parameters' `gradients`, and gives the pass's input its own."""
        features.gradient = self._new_gradient(features)
        features.gradient[:] = d_features
        while self._tape:
            self._tape.pop()(gradients)

    def _project(self, inputs: Tensor, layer: int, names: tuple[str, ...]) -> Tensor:
        """Returns the named projections of the inputs, side by side."""
        projection = self._kernels.projections[layer, names]
        out = Tensor(self._buffer(names[0], layer, (len(inputs.values), projection.shape[0])))
        projection.forward(inputs.values, out.values)

        def backward(gradients: ParameterLookup) -> None:
            pairs = [gradients(Part(name, layer)) for name in names]
            projection.weight_gradients(inputs.values, _gradient_of(out), pairs)
            self._through_linear(projection, inputs, out)

        self._record(backward)
        return out

    def _take_output_rows(self, inputs: Tensor) -> Tensor:
        """Returns the rows of the output tokens. They are taken once for each tensor."""
        if inputs.output_rows:
            return inputs.output_rows
        output_tokens = self._output_tokens
        assert output_tokens is not None
        name = "output sum" if inputs.branch else "output norm"
        buffer = self._buffer(name, None, (len(output_tokens), self._spec.width))
        out = inputs.output_rows = Tensor(take_rows(inputs.values, output_tokens, buffer))

        def backward(_: ParameterLookup) -> None:
            if inputs.gradient is None:
                inputs.gradient = self._new_gradient(inputs)
                inputs.gradient.fill(0)
            add_rows(inputs.gradient, output_tokens, _gradient_of(out))
            self._release(_gradient_of(out))

        self._record(backward)
        return out

    def _through_linear(self, linear: Linear, inputs: Tensor, out: Tensor) -> None:
        """Adds to the gradient of a linear layer's inputs, and frees that of its output."""
        has_gradient = inputs.gradient is not None
        if inputs.gradient is None:
            inputs.gradient = self._new_gradient(inputs)
        d_out = _gradient_of(out)
        linear.input_gradient(d_out, inputs.gradient, add=has_gradient, slopes=inputs.slopes)
        self._release(d_out)

    def _record(self, backward: Callable[[ParameterLookup], None]) -> None:
        if self._learns:
            self._tape.append(backward)

    def _buffer(self, name: str, layer: int | None, shape: tuple[int, ...]) -> np.ndarray:
        """The backward pass needs every layer's values. Otherwise all layers share a buffer."""
        if self._learns:
            name = f"{name} {layer}"
        return self._kernels.workspace(name, *shape)

    def _new_gradient(self, tensor: Tensor) -> np.ndarray:
        """Returns a free buffer of the tensor's shape. Few are in use at once."""
        names = (f"gradient {number} of width {tensor.values.shape[1]}" for number in count())
        name = next(name for name in names if name not in self._gradient_buffers)
        self._gradient_buffers[name] = self._kernels.workspace(name, *tensor.values.shape)
        return self._gradient_buffers[name]

    def _release(self, gradient: np.ndarray) -> None:
        buffers = self._gradient_buffers
        del buffers[next(name for name in buffers if buffers[name] is gradient)]


def _gradient_of(tensor: Tensor) -> np.ndarray:
    assert tensor.gradient is not None, "no consumer has given this tensor a gradient"
    return tensor.gradient


def _split(arrays: Sequence[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns views of the queries, keys and values, which lie side by side in these arrays."""
    queries, keys, values = (
        array[:, start : start + width]
        for array in arrays
        for start in range(0, array.shape[1], width)
    )
    return queries, keys, values
