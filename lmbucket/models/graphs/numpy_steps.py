"""Cheap operators as steps in NumPy, which cost less than waking MXNet's threads for them."""

from collections.abc import Mapping, Sequence

import numpy as np

from lmbucket.kernels.rows import drop_out
from lmbucket.models.graphs import formulas
from lmbucket.models.graphs.batch_dot import BatchDot
from lmbucket.models.graphs.flow import Flow, Step
from lmbucket.models.graphs.graph import Entry, Node, Shape
from lmbucket.models.graphs.indexing import (
    Index,
    as_tuple,
    reads_lengths,
    selections,
    sequence_index,
)

_FILLS = {"zeros_like": 0, "ones_like": 1, "_zeros": 0, "_ones": 1}
_CAST_TYPES = (np.float32, np.int32, np.int64)


def _summed_to(shape: Shape, gradient: np.ndarray) -> np.ndarray:
    """Returns the gradient of an array of this shape, given that of its broadcast form."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return gradient.sum(axes).reshape(shape)


class ByFormula:
    def __init__(self, node: Node, number: int, formula: formulas.Formula) -> None:
        self._inputs = node.inputs
        self._output = number, 0
        self._formula = formula
        self._scalar = [np.float32(node.attrs["scalar"])] if "scalar" in node.attrs else []

    def forward(self, flow: Flow) -> None:
        flow.values[self._output] = self._formula.value(
            *map(flow.view, self._inputs), *self._scalar
        )

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient(self._output)
        if d_output is None:
            return
        arrays = [flow.values[self._output], *map(flow.view, self._inputs), *self._scalar]
        for entry, gradient in zip(self._inputs, self._formula.gradients, strict=False):
            if gradient and entry in flow.learned:
                flow.add(entry, _summed_to(flow.shapes[entry], gradient(d_output, *arrays)))


class Selection:
    """A slice or a split: each output is a part of the input."""

    def __init__(self, node: Node, number: int, places: Sequence[Index]) -> None:
        self._input = node.inputs[0]
        self._places = {(number, output): place for output, place in enumerate(places)}

    def forward(self, flow: Flow) -> None:
        whole = flow.view(self._input)
        for output, place in self._places.items():
            flow.values[output] = whole[place]

    def backward(self, flow: Flow) -> None:
        for output, place in self._places.items():
            if (d_output := flow.take_gradient(output)) is not None:
                flow.add_rows(self._input, place, d_output)


class ByLengths:
    """SequenceMask, SequenceLast or SequenceReverse, with lengths."""

    def __init__(self, node: Node, number: int) -> None:
        self._node = node
        self._output = number, 0

    def forward(self, flow: Flow) -> None:
        data, lengths = map(flow.view, self._node.inputs)
        index = flow.saved[self] = sequence_index(self._node, lengths, data.shape)
        if self._node.op == "SequenceMask":
            out = data.copy()
            out[~index] = self._node.setting("value", 0)
        else:
            out = data[index]
        flow.values[self._output] = out.reshape(flow.shapes[self._output])

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient(self._output)
        if d_output is not None:
            index = flow.saved.pop(self)
            d_read = d_output[index] if self._node.op == "SequenceMask" else d_output
            flow.add_rows(self._node.inputs[0], index, d_read)


class Dropout:
    """Its mask comes from the kernels' hash, so the backward pass makes it again."""

    def __init__(self, node: Node, number: int) -> None:
        self._input = node.inputs[0]
        self._number = number
        self._rate = node.setting("p", 0.5)
        self._shared_axes = as_tuple(node.setting("axes"))

    def _dropped(self, values: np.ndarray, flow: Flow) -> np.ndarray:
        seed = flow.seed_of(self._number)
        if seed is None or not self._rate:
            return values
        if not self._shared_axes:
            rows = np.ascontiguousarray(values).reshape(-1, values.shape[-1])
            return drop_out(rows, self._rate, seed, np.empty_like(rows)).reshape(values.shape)
        shape = list(values.shape)
        for axis in self._shared_axes:
            shape[axis] = 1
        mask = np.ones(shape, np.float32)
        drop_out(mask.reshape(1, -1), self._rate, seed)
        return values * mask

    def forward(self, flow: Flow) -> None:
        flow.values[self._number, 0] = self._dropped(flow.view(self._input), flow)

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient((self._number, 0))
        if d_output is not None and self._input in flow.learned:
            flow.add(self._input, self._dropped(d_output, flow))


def constant_value(node: Node, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
    """Returns the output of an operator that reads no values, but at most a shape."""
    if node.op in _FILLS:
        return np.broadcast_to(dtype.type(_FILLS[node.op]), shape)
    if node.op == "_contrib_arange_like" and node.setting("repeat", 1) == 1:
        counted = np.arange(np.prod(shape)).reshape(shape)
        return (node.setting("start", 0) + node.setting("step", 1) * counted).astype(dtype)
    return None


def numpy_step(
    node: Node, number: int, shapes: Mapping[Entry, Shape], types: Mapping[Entry, np.dtype]
) -> Step | None:
    """Returns a step that runs this operator in NumPy, or None if it is not a cheap one.

    Arithmetic must be in float32: on other types, NumPy's is not MXNet's.
    """
    input_shapes = [shapes[entry] for entry in node.inputs]
    input_types = [types[entry] for entry in node.inputs]
    if not node.inputs:
        return None
    if places := selections(node, input_shapes[0]):
        return Selection(node, number, places)
    shape, dtype = shapes[number, 0], types[number, 0]
    if reads_lengths(node):
        return ByLengths(node, number)
    is_float32 = all(kind == np.float32 for kind in [*input_types, dtype])
    if node.op == "Dropout":
        only_in_training = node.setting("mode", "training") == "training"
        is_usual = is_float32 and only_in_training and node.setting("p", 0.5) < 1
        return Dropout(node, number) if is_usual else None
    if node.op == "batch_dot":
        return BatchDot(node, number) if is_float32 and not node.setting("transpose_a") else None
    formula = formulas.movement(node, input_shapes, shape)
    if node.op == "Cast" and input_types[0] in _CAST_TYPES and dtype in _CAST_TYPES:
        formula = formulas.cast(dtype)
    elif formula is None and is_float32:
        formula = formulas.arithmetic(node, input_shapes, shape)
    return ByFormula(node, number, formula) if formula else None
