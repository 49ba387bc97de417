"""Transformer layers over packed tokens, forward and backward. A twin is GluonNLP's BERTEncoder.

Tokens lie sequence after sequence. Whether LayerNorm comes before or after, a stack is one chain:
a normalisation, and then a branch and a normalisation for each half of each layer. The two differ
only in what the residual carries on, the sum or its normalised form.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from lmbucket.kernels.attention import Attention, AttentionLayout, Triple, starts_of
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Pair, Precision, Workspace
from lmbucket.kernels.product import Activation, JointLinear, Linear, PackedMatrix
from lmbucket.kernels.recorded_step import RecordedStep, StepInputs
from lmbucket.kernels.rows import add_rows, put_rows, take_rows

# A layer's (weight, bias) or (gamma, beta) pairs, in the order of their use. Weights are
# (outputs, inputs). With LayerNorm first, a layer's last norm is the first of the layer above.
PARTS = ("query", "key", "value", "mix", "mix_norm", "expand", "contract", "contract_norm")
_PROJECTED: tuple[str, ...] = PARTS[:3]


class StackArrays(NamedTuple):
    """The parameters, or their gradients."""

    first_norm: Pair
    layers: Iterable[Mapping[str, Pair]]


@dataclass(frozen=True)
class Design:
    layers: int
    heads: int
    activation: Activation
    epsilon: float
    causal: bool = False
    norm_first: bool = False


class Dropout(NamedTuple):
    rate: float  # on the embeddings and on each branch
    attention_rate: float
    seed: int
    embedding_rate: float | None = None  # if it is not `rate`


class Past(NamedTuple):
    """Keys and values that are kept between calls. Sequences may share rows."""

    tables: Sequence[np.ndarray]  # for each layer, (rows, 2 * units)
    new_rows: np.ndarray  # where each of this call's tokens puts its own
    key_counts: np.ndarray  # each sequence's whole length
    key_rows: np.ndarray  # for each sequence, the rows of its earlier tokens and then of the new


class _Flow(NamedTuple):
    normalised: np.ndarray  # what the next branch reads
    residual: np.ndarray  # what it is added to


class _Pass:
    """What the layers of one call share."""

    def __init__(
        self,
        causal: bool,
        lengths: np.ndarray,
        read: np.ndarray | None,
        dropout: Dropout | None,
        past: Past | None,
    ) -> None:
        self.learns, self.past, self.read = dropout is not None, past, read
        self.rate, self.attention_rate, seed, first_rate = dropout or Dropout(0.0, 0.0, 0)
        self.embedding_rate = self.rate if first_rate is None else first_rate
        self.seeds = count(seed)
        keys, rows = (past.key_counts, past.key_rows) if past else (lengths, None)
        starts, visible = starts_of(lengths), None
        if causal:
            visible = np.arange(1, starts[-1] + 1) + np.repeat(keys - starts[1:], lengths)
        self.reach = self.last_reach = AttentionLayout(lengths, keys, visible, rows)
        if read is not None:
            if (np.diff(read) < 0).any():
                raise ValueError("the tokens to read must be in order")
            counts = np.diff(np.searchsorted(read, starts))
            self.last_reach = AttentionLayout(
                counts, keys, None if visible is None else visible[read], rows
            )


class _Layer:
    def __init__(
        self, design: Design, precision: Precision, scratch: PackedMatrix | None, shared: Workspace
    ) -> None:
        self._design, self._shared, self._kept = design, shared, Workspace()
        groups = _PROJECTED, _PROJECTED[:1], _PROJECTED[1:]
        self._projections = {names: JointLinear(precision, scratch) for names in groups}
        self._dense = {name: Linear(precision, scratch) for name in ("mix", "expand", "contract")}
        self._norms = {name: LayerNorm(design.epsilon) for name in ("mix", "contract")}
        self._attention = Attention(design.heads, shared)

    def use(self, arrays: Mapping[str, Pair]) -> None:
        self._norm_arrays = {name: arrays[f"{name}_norm"] for name in self._norms}
        for names, projection in self._projections.items():
            projection.use_all([arrays[name] for name in names])
        for name, dense in self._dense.items():
            dense.use(*arrays[name])

    def drop_unpacked(self, is_last: bool) -> None:
        if not is_last:
            self._projections = {_PROJECTED: self._projections[_PROJECTED]}
        for linear in (*self._projections.values(), *self._dense.values()):
            linear.drop_unpacked()

    def forward(self, flow: _Flow, number: int, call: _Pass) -> _Flow:
        """The last layer computes all keys and values, and the rest only for what is read."""
        space = self._space = self._kept if call.learns else self._shared
        is_last, inputs = number == self._design.layers - 1, flow.normalised
        self._read, units = call.read if is_last else None, inputs.shape[1]
        self._inputs: dict[tuple[str, ...], np.ndarray] = {_PROJECTED: inputs}
        if self._read is not None:
            shape = len(self._read), units
            flow = _Flow(
                take_rows(inputs, self._read, space("read", *shape)),
                take_rows(flow.residual, self._read, space("read residual", *shape)),
            )
            self._inputs = {_PROJECTED[1:]: inputs, _PROJECTED[:1]: flow.normalised}
        projected = self._projected(space, "")
        for names, own in self._inputs.items():
            self._projections[names].forward(own, projected[names])
        queries, keys, values = _split(projected)
        if call.past:
            table = call.past.tables[number]
            with_keys = projected[_PROJECTED if self._read is None else _PROJECTED[1:]]
            put_rows(table, call.past.new_rows, with_keys[:, -2 * units :])
            keys, values = table[:, :units], table[:, units:]
        self._mixed = self._attention.forward(
            (queries, keys, values),
            call.last_reach if is_last else call.reach,
            space("mixed", *queries.shape),
            call.attention_rate,
            next(call.seeds),
        )
        flow = self._join("mix", self._mixed, flow, call)
        self._middle, expand = flow.normalised, self._dense["expand"]
        self._inner = space("inner", len(queries), expand.shape[0])
        self._slopes = space("slopes", *self._inner.shape) if call.learns else None
        expand.forward(self._middle, self._inner, self._design.activation, self._slopes)
        return self._join("contract", self._inner, flow, call)

    def _projected(self, space: Workspace, prefix: str) -> dict[tuple[str, ...], np.ndarray]:
        return {
            names: space(prefix + names[0], len(own), len(names) * own.shape[1])
            for names, own in self._inputs.items()
        }

    def _join(self, name: str, inputs: np.ndarray, flow: _Flow, call: _Pass) -> _Flow:
        total = self._dense[name].forward(inputs, self._space(name, *flow.residual.shape))
        out, norm = self._space(f"{name}_norm", *total.shape), self._norm_arrays[name]
        self._norms[name].forward(total, flow.residual, norm, out, call.rate, next(call.seeds))
        return _Flow(out, total if self._design.norm_first else out)

    def backward(self, d_flow: _Flow, gradients: Mapping[str, Pair]) -> _Flow:
        """With LayerNorm after, the two halves of `d_flow` are one array, as the flow's were."""
        space, adds = self._shared, not self._design.norm_first
        d_inner = space("d_inner", *self._inner.shape)
        self._join_backward("contract", self._inner, d_flow, gradients, d_inner, self._slopes)
        self._dense["expand"].weight_gradient(self._middle, d_inner, *gradients["expand"])
        self._dense["expand"].input_gradient(d_inner, d_flow.normalised, add=adds)
        d_mixed = space("d_mixed", *self._mixed.shape)
        self._join_backward("mix", self._mixed, d_flow, gradients, d_mixed, None)
        d_projected = self._projected(space, "d_")
        self._attention.backward(d_mixed, _split(d_projected))
        for names, own in self._inputs.items():
            wanted = [gradients[name] for name in names]
            self._projections[names].weight_gradients(own, d_projected[names], wanted)

        def to_inputs(names: tuple[str, ...], out: np.ndarray, add: bool) -> np.ndarray:
            return self._projections[names].input_gradient(d_projected[names], out, add=add)

        if self._read is None:
            to_inputs(_PROJECTED, d_flow.normalised, adds)
            return d_flow
        d_all = _gradient_flow(self._design, space, "d_all", self._inputs[_PROJECTED[1:]].shape)
        to_inputs(_PROJECTED[1:], d_all.normalised, False)
        add_rows(d_all.normalised, self._read, to_inputs(_PROJECTED[:1], d_flow.normalised, adds))
        if not adds:
            add_rows(d_all.residual, self._read, d_flow.residual)
        return d_all

    def _join_backward(
        self,
        name: str,
        inputs: np.ndarray,
        d_flow: _Flow,
        gradients: Mapping[str, Pair],
        d_inputs: np.ndarray,
        slopes: np.ndarray | None,
    ) -> None:
        """It leaves the residual's gradient in `d_flow`."""
        d_branch = _norm_backward(
            self._norms[name], d_flow, gradients[f"{name}_norm"], self._shared
        )
        self._dense[name].weight_gradient(inputs, d_branch, *gradients[name])
        self._dense[name].input_gradient(d_branch, d_inputs, slopes=slopes)


def _split(projected: Mapping[tuple[str, ...], np.ndarray]) -> Triple:
    parts: dict[str, np.ndarray] = {}
    for names, own in projected.items():
        units = own.shape[1] // len(names)
        parts |= {name: own[:, n * units : (n + 1) * units] for n, name in enumerate(names)}
    return parts["query"], parts["key"], parts["value"]


def _gradient_flow(design: Design, space: Workspace, name: str, shape: tuple[int, ...]) -> _Flow:
    d_normalised = d_residual = space(name, *shape)
    if design.norm_first:
        d_residual = space(f"{name} residual", *shape)
        d_residual.fill(0)
    return _Flow(d_normalised, d_residual)


def _norm_backward(norm: LayerNorm, d_flow: _Flow, gradients: Pair, space: Workspace) -> np.ndarray:
    carried = None if d_flow.residual is d_flow.normalised else d_flow.residual
    d_branch = space("d_branch", *d_flow.residual.shape)
    norm.backward(d_flow.normalised, carried, d_flow.residual, d_branch, gradients)
    return d_branch


class PackedTransformer:
    """Call `use` first, and again whenever the weights have changed. Results are buffers.

    With a `scratch`, each weight is packed there just before its product, which suits training:
    it changes at every step anyway. Without, each is packed once and kept.
    """

    def __init__(
        self, design: Design, precision: Precision, scratch: PackedMatrix | None = None
    ) -> None:
        self._design, self._space = design, Workspace()
        self._first_norm, self._keeps_weights = LayerNorm(design.epsilon), scratch is None
        self._recorded: RecordedStep | None = None
        self._layers = [
            _Layer(design, precision, scratch, self._space) for _ in range(design.layers)
        ]

    def use(self, arrays: StackArrays, *, forward_only: bool = False) -> None:
        """If `forward_only`, each layer's weights are packed and let go before the next's come."""
        self._first_arrays, self._recorded = arrays.first_norm, None
        for layer, own in zip(self._layers, arrays.layers, strict=True):
            layer.use(own)
            if forward_only:
                layer.drop_unpacked(layer is self._layers[-1])

    def forward(
        self,
        embedded: np.ndarray,
        lengths: np.ndarray,
        read: np.ndarray | None = None,
        dropout: Dropout | None = None,
        past: Past | None = None,
    ) -> np.ndarray:
        """The normalised features of the tokens numbered in `read`, in order, or of all.

        `embedded` is used up. Pass `dropout`, even at rates of 0, if `backward` is to follow.
        """
        if past:
            past = past._replace(new_rows=past.new_rows.astype(np.int32))
            if read is None and dropout is None and self._keeps_weights and (lengths == 1).all():
                return self._step(embedded.copy(), lengths, past)
        self._recorded = None  # since its buffers may move
        read = None if read is None else read.astype(np.int32)
        return self._run(embedded, _Pass(self._design.causal, lengths, read, dropout, past))

    def _step(self, embedded: np.ndarray, lengths: np.ndarray, past: Past) -> np.ndarray:
        """As in generating, where the Python between the kernels would be much of the time."""
        call = _Pass(False, lengths, None, None, past)  # a last token sees every key anyway
        inputs = StepInputs(embedded, call.reach, past.tables, past.new_rows)
        if self._recorded and self._recorded.fits(inputs):
            self._recorded.replay(inputs)
        else:
            self._recorded = None  # also if the new one is interrupted
            self._recorded = RecordedStep(partial(self._run, embedded, call), inputs)
        return self._recorded.features

    def _run(self, embedded: np.ndarray, call: _Pass) -> np.ndarray:
        out = self._space("first_norm", *embedded.shape)
        self._first_norm.forward(
            embedded, None, self._first_arrays, out, call.embedding_rate, next(call.seeds)
        )
        flow = _Flow(out, embedded if self._design.norm_first else out)
        for number, layer in enumerate(self._layers):
            flow = layer.forward(flow, number, call)
        return flow.normalised

    def backward(self, d_features: np.ndarray, gradients: StackArrays) -> np.ndarray:
        """Add to `gradients`, and return that of the embeddings."""
        d_flow = _gradient_flow(self._design, self._space, "d_flow", d_features.shape)
        d_flow.normalised[:] = d_features
        for layer, own in zip(self._layers[::-1], list(gradients.layers)[::-1], strict=True):
            d_flow = layer.backward(d_flow, own)
        return _norm_backward(self._first_norm, d_flow, gradients.first_norm, self._space)
