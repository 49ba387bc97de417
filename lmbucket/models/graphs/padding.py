"""Which positions of a graph's arrays the real labels depend on.

A mask has a flag for each *row* of an array: each index but the last. Masks go backward from the
output, through operators that treat rows apart. The kernels leave zeros in rows that nothing
wants, so those operators must also stay finite on zeros, forward and backward: log does not.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lmbucket.models.graphs.graph import Entry, Node, Shape, SymbolGraph

# Takes an array with a value for each row of an operator's output, and returns it for an input's.
RowMap = Callable[[np.ndarray], np.ndarray]
# A mask of the rows that are needed or, where all are, a text that says why.
WantedRows = np.ndarray | str

_RESHAPES = {"Reshape", "Flatten", "expand_dims", "squeeze", "_copy", "_np_reshape", "_npx_reshape"}
_ROWWISE_IN_ALL_INPUTS = {
    *(f"{kind}_{name}" for kind in ("elemwise", "broadcast") for name in ("add", "sub", "mul")),
    *(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div")),
    "add_n",
    "_maximum",
    "_minimum",
    "_maximum_scalar",
    "_minimum_scalar",
    "Concat",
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
    "slice_axis",
    "SliceChannel",
    "_npi_tanh",
    "_npx_relu",
}
# The setting that must name the last axis, and its default.
_AXES = {
    "LayerNorm": ("axis", -1),
    "softmax": ("axis", -1),
    "log_softmax": ("axis", -1),
    "slice_axis": ("axis", -1),
    "Concat": ("dim", 1),
    "SliceChannel": ("axis", 1),
}
_MIN_EPSILON = 1e-20  # with less, LayerNorm is not finite on a row of zeros
KNOWN_OPERATORS = {
    *_RESHAPES,
    *_ROWWISE_IN_ALL_INPUTS,
    *_ROWWISE_IN_FIRST_INPUT,
    "SwapAxis",
    "transpose",
}


def rearrangement(node: Node, input_shape: Shape, output_shape: Shape) -> RowMap | None:
    """Returns the row map of an operator that only moves whole rows about, or else None."""
    if node.op in _RESHAPES and input_shape[-1] == output_shape[-1]:
        return lambda rows: rows.reshape(input_shape[:-1])
    order = list(range(len(input_shape)))
    if node.op == "SwapAxis":
        one, other = node.setting("dim1", 0), node.setting("dim2", 0)
        order[one], order[other] = order[other], order[one]
    elif node.op == "transpose":
        order = [order[axis] for axis in node.setting("axes") or order[::-1]]
    else:
        return None
    if order[-1] != len(order) - 1:
        return None
    inverse = np.argsort(order[:-1])
    return lambda rows: rows.transpose(inverse)


def _row_map(node: Node, position: int, input_shape: Shape, output_shape: Shape) -> RowMap | None:
    """Returns the row map for the node's input at `position`, or None if any row may be read."""
    if node.op in _AXES:
        is_along_last_axis = (node.setting(*_AXES[node.op]) + 1) % len(input_shape) == 0
        if not is_along_last_axis:
            return None
    if node.op == "LayerNorm" and node.setting("eps", 1e-5) < _MIN_EPSILON:
        return None
    if node.op in _ROWWISE_IN_ALL_INPUTS or (node.op in _ROWWISE_IN_FIRST_INPUT and position == 0):
        return np.asarray if input_shape[:-1] == output_shape[:-1] else None
    return rearrangement(node, input_shape, output_shape)


class RowDependencies:
    """How the rows of a graph's heads depend on the rows of its recurrent nodes' outputs.

    `live` are the nodes that the heads are made of, in order. `recurrent` has, for each recurrent
    node, the row map from its output to its data.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        shapes: Mapping[Entry, Shape],
        live: Sequence[int],
        recurrent: Mapping[int, RowMap],
    ) -> None:
        self._nodes = graph.nodes
        self._recurrent = recurrent
        output_shapes = {number: shape for (number, _), shape in shapes.items()}
        # For each node at or after a recurrent one, its inputs that are so too, with their maps.
        self._links: dict[int, list[tuple[Entry, RowMap | None]]] = {}
        for number in live:
            node = graph.nodes[number]
            links = []
            for position, entry in enumerate(node.inputs):
                if entry[0] not in self._links:
                    continue
                if number in recurrent:
                    row_map = recurrent[number] if position == 0 else None
                else:
                    row_map = _row_map(node, position, shapes[entry], output_shapes[number])
                links.append((entry, row_map))
            if links or number in recurrent:
                self._links[number] = links

    def wanted_rows(self, heads: Sequence[tuple[Entry, WantedRows]]) -> dict[int, WantedRows]:
        """Returns the wanted rows of each recurrent node's output, given those of each head."""
        wanted: dict[int, WantedRows] = {}

        def want(entry: Entry, rows: WantedRows) -> None:
            number, output = entry
            if output > 0 and number in self._recurrent:
                rows = "its last states are used"
            so_far = wanted.get(number, np.False_)
            if not isinstance(so_far, str):
                wanted[number] = rows if isinstance(rows, str) else so_far | rows

        for entry, rows in heads:
            want(entry, rows)
        for number, links in reversed(self._links.items()):
            rows = wanted[number]
            for entry, row_map in links:
                if row_map is None:
                    want(entry, f"{self._nodes[number].op} may read it")
                else:
                    want(entry, rows if isinstance(rows, str) else row_map(rows))
        return {number: wanted[number] for number in self._recurrent}
