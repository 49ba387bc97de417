"""Which positions of a graph's arrays the real labels depend on.

A mask has a flag for each *row* of an array: each index but the last. Masks go backward from the
output, through operators that treat rows apart. The kernels leave zeros in rows that nothing
wants, so those operators must also stay finite on zeros, forward and backward: log does not.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import CELL_GATES, Entry, Node, Shape, SymbolGraph
from lmbucket.models.graphs.indexing import (
    RESHAPES,
    Index,
    axis_order,
    placements,
    reads_lengths,
    selections,
    sequence_index,
)

# Takes an array with a value for each row of an operator's output, and returns it for an input's.
RowMap = Callable[[np.ndarray], np.ndarray]

_ROWWISE_IN_ALL_INPUTS = {
    *(f"{kind}_{name}" for kind in ("elemwise", "broadcast") for name in ("add", "sub", "mul")),
    *(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div")),
    "add_n",
    "_maximum",
    "_minimum",
    "_maximum_scalar",
    "_minimum_scalar",
    "where",
    CELL_GATES,
    *(f"_npi_{name}{kind}" for name in ("add", "subtract", "multiply") for kind in ("", "_scalar")),
}
_ROWWISE_IN_FIRST_INPUT = {
    "Activation",
    "LeakyReLU",
    "relu",
    "tanh",
    "sigmoid",
    "softsign",
    "erf",
    "clip",
    "abs",
    "negative",
    "square",
    "Dropout",
    "BlockGrad",
    "Cast",
    "FullyConnected",
    "LayerNorm",
    "softmax",
    "log_softmax",
    "_npi_tanh",
    "_npx_relu",
}
_WITH_AN_AXIS = ("LayerNorm", "softmax", "log_softmax")  # which must be the last
_MIN_EPSILON = 1e-20  # with less, LayerNorm is not finite on a row of zeros
KNOWN_OPERATORS = {
    *RESHAPES,
    *_ROWWISE_IN_ALL_INPUTS,
    *_ROWWISE_IN_FIRST_INPUT,
    "SwapAxis",
    "transpose",
    "Concat",
    "slice_axis",
    "SliceChannel",
}


def rearrangement(node: Node, input_shape: Shape, output_shape: Shape) -> RowMap | None:
    """Returns the row map of an operator that only moves whole rows about, or else None."""
    if node.op in RESHAPES and input_shape[-1] == output_shape[-1]:
        return lambda rows: rows.reshape(input_shape[:-1])
    order = axis_order(node, len(input_shape))
    if not order or order[-1] != len(order) - 1:
        return None
    inverse = np.argsort(order[:-1])
    return lambda rows: rows.transpose(inverse)


def _row_map(node: Node, position: int, input_shape: Shape, output_shape: Shape) -> RowMap | None:
    """Returns the row map for the node's input at `position`, or None if any row may be read."""
    if node.op in _WITH_AN_AXIS and (node.setting("axis", -1) + 1) % len(input_shape):
        return None
    if node.op == "LayerNorm" and node.setting("eps", 1e-5) < _MIN_EPSILON:
        return None
    if node.setting("output_mean_var"):
        return None
    if node.op in _ROWWISE_IN_ALL_INPUTS or (node.op in _ROWWISE_IN_FIRST_INPUT and position == 0):
        return np.asarray if input_shape[:-1] == output_shape[:-1] else None
    return rearrangement(node, input_shape, output_shape)


def _selected_rows(place: Index, shape: Shape, rows: np.ndarray) -> np.ndarray:
    input_rows = np.zeros(shape[:-1], bool)
    input_rows[place[:-1]] = rows
    return input_rows


def _placed_rows(place: Index, rows: np.ndarray) -> np.ndarray:
    return rows[place[:-1]]


def _rows_by_lengths(node: Node, rows: np.ndarray, flow: Flow) -> np.ndarray:
    data, lengths = node.inputs
    index = sequence_index(node, flow.view(lengths), flow.shapes[data])
    input_rows = np.zeros(flow.shapes[data][:-1], bool)
    input_rows[index] = rows[index] if node.op == "SequenceMask" else rows
    return input_rows


class MixesPositions(Protocol):
    """A swapped operator whose first output reads other rows of its first input than its own."""

    control: Entry | None

    def input_rows(self, wanted: np.ndarray, flow: Flow) -> np.ndarray:
        """Returns a mask of the rows that the `wanted` ones depend on."""


class _Link(NamedTuple):
    """How one output of a node reads one of its inputs. Without `rows`, it may read any row."""

    output: Entry
    source: Entry
    rows: Callable[..., np.ndarray] | None  # a RowMap, which with `reads_flow` takes the flow too
    reads_all: bool = True  # whether a whole output needs the whole input
    reads_flow: bool = False
    control: Entry | None = None


class RowDependencies:
    """How the rows of a graph's heads depend on the rows of the nodes that can skip some.

    `live` are the nodes that the heads are made of, in order, and `inputs_of` says what each reads.
    `skipping` are the nodes that can skip rows, and `mixing` has the steps of those that mix them.
    `whole` has the heads of which every row is needed, each with the reason.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        shapes: Mapping[Entry, Shape],
        live: Sequence[int],
        inputs_of: Callable[[int], Sequence[Entry]],
        skipping: Collection[int],
        mixing: Mapping[int, MixesPositions],
        whole: Mapping[Entry, str],
    ) -> None:
        self._nodes = graph.nodes
        self._shapes = shapes
        self._inputs_of = inputs_of
        self._mixing = mixing
        self._skipping = [number for number in live if number in skipping]
        self._after = set(self._skipping)  # the nodes at or after one that skips
        for number in live:
            if any(source in self._after for source, _ in inputs_of(number)):
                self._after.add(number)

        self._whole = set(whole)
        self._links: list[_Link] = []  # those that a pass has to follow, from the last back
        self.reasons = dict(whole)  # by entry, why its padding is needed too
        self.controls: set[Entry] = set()  # whose values `wanted_rows` reads
        self._outputs: dict[int, set[int]] = {number: set() for number in live}  # that are used
        for number, output in (*graph.heads, *whole):
            self._outputs.setdefault(number, set()).add(output)
        for number in reversed(live):
            for source, output in inputs_of(number):
                self._outputs[source].add(output)
            if number in mixing and self._outputs[number] - {0}:
                self._need_whole((number, 0), "its last states are used")
            if number in self._after:
                for link in self._links_of(number):
                    self._add(link)

    def _need_whole(self, entry: Entry, reason: str) -> None:
        self._whole.add(entry)
        self.reasons.setdefault(entry, reason)

    def _add(self, link: _Link) -> None:
        if link.source[0] not in self._after:
            return
        control_comes_late = link.control is not None and link.control[0] in self._after
        if link.rows is None or control_comes_late:
            self._need_whole(link.source, f"{self._nodes[link.output[0]].op} may read it")
            return
        if link.control is not None:
            self.controls.add(link.control)
        elif link.output in self.reasons:
            self.reasons.setdefault(link.source, self.reasons[link.output])
        if link.reads_all and not link.reads_flow and link.output in self._whole:
            self._whole.add(link.source)
        else:
            self._links.append(link)

    def _links_of(self, number: int) -> Iterator[_Link]:
        node, inputs, first = self._nodes[number], self._inputs_of(number), (number, 0)
        shapes = [self._shapes[entry] for entry in inputs]
        if step := self._mixing.get(number):
            yield _Link(first, inputs[0], step.input_rows, reads_flow=True, control=step.control)
            yield from (_Link(first, entry, None) for entry in inputs[1:])
        elif reads_lengths(node) and len(shapes[0]) > 2:
            by_lengths = partial(_rows_by_lengths, node)
            yield _Link(first, inputs[0], by_lengths, reads_flow=True, control=inputs[1])
            yield _Link(first, inputs[1], None)
        elif (places := selections(node, shapes[0])) and isinstance(places[0][-1], slice):
            is_whole_split = len(self._outputs[number]) == len(places) > 1 and all(
                (number, output) in self._whole for output in self._outputs[number]
            )
            for output in sorted(self._outputs[number]):
                rows = partial(_selected_rows, places[output], shapes[0])
                yield _Link((number, output), inputs[0], rows, reads_all=is_whole_split)
        elif (places := placements(node, shapes)) and isinstance(places[0][-1], slice):
            for entry, place in zip(inputs, places, strict=True):
                yield _Link(first, entry, partial(_placed_rows, place))
        else:
            for output, position in product(sorted(self._outputs[number]), range(len(inputs))):
                row_map = _row_map(node, position, shapes[position], self._shapes[number, output])
                yield _Link((number, output), inputs[position], row_map)

    def wanted_rows(self, head: Entry, rows: np.ndarray, flow: Flow) -> dict[int, np.ndarray]:
        """Returns the wanted rows of each node that can skip some, given those of the head.

        A node is left out if all its rows are wanted. `flow` must hold the `controls`.
        """
        wanted = {head: rows}
        for link in self._links:
            if link.source in self._whole:
                continue
            assert link.rows is not None
            if link.output in self._whole:
                rows = np.ones(self._shapes[link.output][:-1], bool)
            else:
                rows = wanted[link.output]
            rows = link.rows(rows, flow) if link.reads_flow else link.rows(rows)
            wanted[link.source] = wanted[link.source] | rows if link.source in wanted else rows
        return {
            number: wanted[number, 0] for number in self._skipping if (number, 0) not in self._whole
        }
