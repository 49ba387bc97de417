"""A Transformer's operations on the kernels, for one pass over tokens without padding.

In training, each operation leaves its backward step on a tape, as an autograd would. Dropout and
the residual sum are put off until the norm that follows them, whose kernel does all three.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from lmbucket.kernels.attention import Attention, AttentionLayout, Triple
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.product import JointLinear, Linear
from lmbucket.kernels.rotary import Rotation
from lmbucket.kernels.rows import add_rows, multiply_both, put_rows, take_rows
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.spec import HEAD_NORMS, PROJECTIONS, Part, TransformerSpec
from lmbucket.models.transformer.tape import ParameterLookup, Tape, Tensor, gradient_of

# Where only some tokens are output, the last layer projects their queries apart from all the keys.
QUERY, KEY_AND_VALUE = PROJECTIONS[:1], PROJECTIONS[1:]


@dataclass
class Kernels:
    """The kernels' objects for all layers, with their weights and buffers. All passes use them."""

    projections: Mapping[tuple[int, tuple[str, ...]], JointLinear]  # by layer and parts
    linears: Mapping[Part, Linear]
    norms: Mapping[Part, LayerNorm]
    rotations: Mapping[Part, Rotation]  # by the query or key that they turn
    attentions: Sequence[Attention]
    norm_weights: dict[Part, Sequence[np.ndarray]] = field(default_factory=dict)


class Tokens(NamedTuple):
    """What a pass knows of its tokens."""

    layout: AttentionLayout
    output_layout: AttentionLayout
    # Those whose features are wanted, or None for all. From the last layer's attention on, only
    # those are computed.
    outputs: np.ndarray | None
    turns: np.ndarray  # each one's rotary cosines and then sines, if there are any
    cache: KVView | None


class PackedOperations:
    """A `seed` turns dropout on."""

    def __init__(
        self,
        spec: TransformerSpec,
        kernels: Kernels,
        tokens: Tokens,
        tape: Tape,
        seed: int | None = None,
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self._tokens = tokens
        self._tape = tape
        self._drops = seed is not None
        self._seeds = count(seed or 0)
        self._is_past_last_attention = False
        self._open_sum: Tensor | None = None  # the last `add`, until a norm has done it

    def linear(self, inputs: Tensor, part: Part, activation: str | None = None) -> Tensor:
        linear, tape = self._kernels.linears[part], self._tape
        shape = len(inputs.values), linear.shape[0]
        out = Tensor(tape.buffer(part.name, part.layer, shape))
        if activation and tape.learns:
            out.slopes = tape.buffer(f"{part.name} slopes", part.layer, shape)
        linear.forward(inputs.values, out.values, activation or "identity", out.slopes)

        def backward(gradients: ParameterLookup) -> None:
            linear.weight_gradient(inputs.values, gradient_of(out), *gradients(part))
            self._through_linear(linear, inputs, out)

        tape.record(backward)
        return out

    def gated_linear(self, inputs: Tensor, part: Part, gate: Tensor) -> Tensor:
        tape, slopes = self._tape, gate.slopes
        if slopes is None:  # nothing is learnt, so each tile can be multiplied as it is finished
            buffer = tape.buffer(part.name, part.layer, gate.values.shape)
            linear = self._kernels.linears[part]
            return Tensor(linear.forward(inputs.values, buffer, "by_slopes", gate.values))
        out = self.linear(inputs, part)
        # The slopes become the product's, by the gate's input.
        multiply_both(out.values, gate.values, slopes, slopes)

        def backward(_: ParameterLookup) -> None:
            gate.gradient = tape.new_gradient(gate)
            multiply_both(gradient_of(out), gate.values, slopes, gate.gradient)

        tape.record(backward)
        return out

    def dropout(self, inputs: Tensor, rate: float) -> Tensor:
        return Tensor(inputs.values, branch=inputs, rate=rate if self._drops else 0.0)

    def add(self, residual: Tensor, branch: Tensor) -> Tensor:
        if self._is_past_last_attention:
            self._is_past_last_attention = False
            residual = self._take_output_rows(residual)
        self._open_sum = replace(branch, residual=residual)
        return self._open_sum

    def norm(self, inputs: Tensor, part: Part) -> Tensor:
        total, self._open_sum = self._open_sum or inputs, None
        branch, residual, tape = total.branch, total.residual, self._tape
        assert branch is not None, "the kernel normalises the result of `dropout` or `add`"
        assert inputs is total or residual in (inputs, inputs.output_rows), "or that sum's residual"
        norm = self._kernels.norms[part]
        out = Tensor(tape.buffer(part.name, part.layer, total.values.shape))
        norm.forward(
            total.values,
            residual.values if residual else None,
            self._kernels.norm_weights[part],
            out.values,
            total.rate,
            next(self._seeds),
            of_residual=inputs is not total,
        )

        def backward(gradients: ParameterLookup) -> None:
            # The sum has a gradient already if it went on as the next branch's residual.
            d_out, d_carried = gradient_of(out), total.gradient
            d_residual = d_out if d_carried is None else d_carried
            branch.gradient = tape.new_gradient(branch)
            norm.backward(d_out, d_carried, d_residual, branch.gradient, gradients(part))
            if d_residual is not d_out:
                tape.release(d_out)
            if residual:
                assert residual.gradient is None, "the sum is the last use of a residual"
                residual.gradient = d_residual

        tape.record(backward)
        return out

    def self_attention(self, inputs: Tensor, layer: int) -> Tensor:
        tokens, tape, key_width = self._tokens, self._tape, self._spec.key_width
        layout, query_turns = tokens.layout, tokens.turns
        if tokens.outputs is not None and layer == self._spec.layers - 1:
            layout, self._is_past_last_attention = tokens.output_layout, True
            query_turns = tokens.turns[tokens.outputs]
            projected = [
                self._project(self._take_output_rows(inputs), layer, QUERY),
                self._project(inputs, layer, KEY_AND_VALUE),
            ]
        else:
            projected = [self._project(inputs, layer, PROJECTIONS)]
        queries, keys, values = self._split([tensor.values for tensor in projected])
        self._rotate(queries, Part("query", layer), query_turns)
        self._rotate(keys, Part("key", layer), tokens.turns)
        if tokens.cache:
            table = tokens.cache.tables[layer]
            put_rows(table, tokens.cache.new_rows, projected[-1].values[:, -2 * key_width :])
            keys, values = table[:, :key_width], table[:, key_width:]
        attention = self._kernels.attentions[layer]
        out = Tensor(tape.buffer("attended", layer, queries.shape))
        rate = self._spec.attention_dropout if self._drops else 0.0
        attention.forward((queries, keys, values), layout, out.values, rate, next(self._seeds))

        def backward(gradients: ParameterLookup) -> None:
            for tensor in projected:
                tensor.gradient = tape.new_gradient(tensor)
            d_queries, d_keys, d_values = self._split([gradient_of(part) for part in projected])
            attention.backward(gradient_of(out), (d_queries, d_keys, d_values))
            tape.release(gradient_of(out))
            self._rotate_back(d_queries, Part("query", layer), gradients)
            self._rotate_back(d_keys, Part("key", layer), gradients)

        tape.record(backward)
        return out

    def _split(self, arrays: Sequence[np.ndarray]) -> Triple:
        """Returns views of the queries, keys and values, which lie side by side in these arrays."""
        key_width = self._spec.key_width
        keys_and_values = arrays[-1][:, -2 * key_width :]
        queries = arrays[0][:, : self._spec.query_width]
        return queries, keys_and_values[:, :key_width], keys_and_values[:, key_width:]

    def _gamma(self, part: Part, lookup: ParameterLookup) -> np.ndarray | None:
        """Returns the array of a query's or key's norm, if it has one."""
        return lookup(Part(HEAD_NORMS[part.name], part.layer))[0] if self._spec.qk_norm else None

    def _rotate(self, values: np.ndarray, part: Part, turns: np.ndarray) -> None:
        if rotation := self._kernels.rotations.get(part):
            gamma = self._gamma(part, self._kernels.norm_weights.__getitem__)
            rotation.forward(values, turns, gamma, learns=self._tape.learns)

    def _rotate_back(self, d_values: np.ndarray, part: Part, gradients: ParameterLookup) -> None:
        if rotation := self._kernels.rotations.get(part):
            rotation.backward(d_values, self._gamma(part, gradients))

    def _project(self, inputs: Tensor, layer: int, names: tuple[str, ...]) -> Tensor:
        """Returns the named projections of the inputs, side by side."""
        projection = self._kernels.projections[layer, names]
        out = Tensor(self._tape.buffer(names[0], layer, (len(inputs.values), projection.shape[0])))
        projection.forward(inputs.values, out.values)

        def backward(gradients: ParameterLookup) -> None:
            by_part = [gradients(Part(name, layer)) for name in names]
            projection.weight_gradients(inputs.values, gradient_of(out), by_part)
            self._through_linear(projection, inputs, out)

        self._tape.record(backward)
        return out

    def _take_output_rows(self, inputs: Tensor) -> Tensor:
        """Returns the rows of the output tokens. They are taken once for each tensor."""
        if inputs.output_rows:
            return inputs.output_rows
        output_tokens, tape = self._tokens.outputs, self._tape
        assert output_tokens is not None
        name = "output sum" if inputs.branch else "output norm"
        buffer = tape.buffer(name, None, (len(output_tokens), self._spec.width))
        out = inputs.output_rows = Tensor(take_rows(inputs.values, output_tokens, buffer))

        def backward(_: ParameterLookup) -> None:
            if inputs.gradient is None:
                inputs.gradient = tape.new_gradient(inputs)
                inputs.gradient.fill(0)
            add_rows(inputs.gradient, output_tokens, gradient_of(out))
            tape.release(gradient_of(out))

        tape.record(backward)
        return out

    def _through_linear(self, linear: Linear, inputs: Tensor, out: Tensor) -> None:
        """Adds to the gradient of a linear layer's inputs, and frees that of its output."""
        has_gradient = inputs.gradient is not None
        if inputs.gradient is None:
            inputs.gradient = self._tape.new_gradient(inputs)
        d_out = gradient_of(out)
        linear.input_gradient(d_out, inputs.gradient, add=has_gradient, slopes=inputs.slopes)
        self._tape.release(d_out)
