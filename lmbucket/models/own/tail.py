"""The end of a graph, from its last products to its logits, run on a few rows at a time.

A *row* of an array is each index but the last. Logits take a row as wide as the vocabulary for
every token, so a long text's must never exist all at once.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.graph import VARIABLE, Entry, Node, Shape, SymbolGraph, append_node
from lmbucket.models.graphs.padding import rearrangement

_ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum", "power")
_WITH_A_NUMBER = ("plus", "minus", "rminus", "mul", "div", "rdiv", "maximum", "minimum", "power")
_NUMPY_ARITHMETIC = ("add", "subtract", "multiply", "true_divide")
_ELEMENTWISE = {
    *(f"{kind}_{name}" for kind in ("elemwise", "broadcast", "") for name in _ARITHMETIC),
    *(f"_{name}_scalar" for name in _WITH_A_NUMBER),
    *(f"_npi_{name}{end}" for name in _NUMPY_ARITHMETIC for end in ("", "_scalar")),
    "Activation",
    "relu",
    "tanh",
    "sigmoid",
    "softsign",
    "erf",
    "exp",
    "log",
    "sqrt",
    "square",
    "negative",
    "abs",
    "clip",
    "add_n",
    "Dropout",
    "BlockGrad",
    "Cast",
    "_npi_tanh",
    "_npi_log",
}
# The setting that must name the last axis, and its default.
_ALONG_ROWS = {
    "softmax": ("axis", -1),
    "log_softmax": ("axis", -1),
    "slice_axis": ("axis", -1),
    "sum": ("axis", None),
    "mean": ("axis", None),
    "max": ("axis", None),
    "Concat": ("dim", 1),
}
_PRODUCTS = ("FullyConnected", "dot")


class Features(NamedTuple):
    """An array that the tail reads by rows."""

    entry: Entry
    rows: np.ndarray  # for each row of the logits, the one that it is made from


class Tail:
    """A copy of the operators before the logits, as far back as they treat rows apart.

    The rest of the graph must give it `features`, and `constants`, which serve every row. Where
    nothing can be cut off, the features are the logits themselves.
    """

    def __init__(self, graph: SymbolGraph, shapes: Mapping[Entry, Shape]) -> None:
        self._graph = graph
        self._shapes = shapes
        self.features: list[Features] = []
        self.constants: list[Entry] = []
        self._nodes: list[Node] = []
        self._copies: dict[tuple[Entry, bytes], Entry] = {}
        leading = shapes[graph.heads[0]][:-1]
        head = self._by_rows(graph.heads[0], np.arange(math.prod(leading)).reshape(leading))
        # The head may be a bare variable.
        head = append_node(self._nodes, Node("_copy", "logits", inputs=(head,)))
        self._copies.clear()  # its keys are as long as the text
        symbol = SymbolGraph(self._nodes, [head]).symbol()
        self._input_names = symbol.list_inputs()
        self._operator = mx.nd.CachedOp(symbol)

    def logits(
        self, features: Sequence[np.ndarray], constants: Sequence[mx.nd.NDArray], ctx: mx.Context
    ) -> np.ndarray:
        """Returns some rows of the logits, given the same rows of each of the features.

        Each of `features` is a (rows, width) array.
        """
        arrays = {f"features {index}": to_ndarray(rows, ctx) for index, rows in enumerate(features)}
        arrays |= {f"constant {index}": array for index, array in enumerate(constants)}
        with mx.autograd.pause():
            logits = self._operator(*(arrays[name] for name in self._input_names))
        return logits.asnumpy().astype(np.float32, copy=False)

    def _by_rows(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        """Returns the tail's own entry for one of the graph's, as a (rows, width) matrix.

        `logit_rows` says in which row of the logits each row of the graph's entry ends up.
        """
        key = entry, logit_rows.tobytes()
        if key not in self._copies:
            self._copies[key] = self._copied(entry, logit_rows)
        return self._copies[key]

    def _copied(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        node = self._graph.nodes[entry[0]]
        shape = self._shapes[entry]
        input_shapes = [self._shapes[source] for source in node.inputs]
        if input_shapes and (row_map := rearrangement(node, input_shapes[0], shape)):
            return self._by_rows(node.inputs[0], row_map(logit_rows))
        if not _treats_rows_apart(node, input_shapes, shape):
            return self._as_features(entry, logit_rows)
        if node.op in _PRODUCTS:
            data, *weights = node.inputs
            inputs = [self._as_features(data, logit_rows), *map(self._as_constant, weights)]
        else:
            inputs = [
                self._by_rows(source, logit_rows)
                if source_shape[:-1] == shape[:-1]
                else self._as_one_row(source)
                for source, source_shape in zip(node.inputs, input_shapes, strict=True)
            ]
        settings = dict(node.attrs)
        if node.op in _ALONG_ROWS:
            axis_setting, _ = _ALONG_ROWS[node.op]
            settings[axis_setting] = "1"
        return append_node(self._nodes, replace(node, attrs=settings, inputs=tuple(inputs)))

    def _as_features(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        self.features.append(Features(entry, np.argsort(logit_rows.ravel())))
        return append_node(self._nodes, Node(VARIABLE, f"features {len(self.features) - 1}"))

    def _as_constant(self, entry: Entry) -> Entry:
        self.constants.append(entry)
        return append_node(self._nodes, Node(VARIABLE, f"constant {len(self.constants) - 1}"))

    def _as_one_row(self, entry: Entry) -> Entry:
        constant = self._as_constant(entry)
        reshape = Node("Reshape", f"row_{constant[0]}", {"shape": "(1, -1)"}, (constant,))
        return append_node(self._nodes, reshape)


def _treats_rows_apart(node: Node, input_shapes: Sequence[Shape], output_shape: Shape) -> bool:
    """Returns whether each row of the output needs only that row of the inputs, and constants."""
    keeps_rows = [shape[:-1] == output_shape[:-1] for shape in input_shapes]
    if node.op in _PRODUCTS:
        return keeps_rows[0] and len(input_shapes[1]) == 2 and not node.setting("transpose_a")
    if node.op in _ALONG_ROWS:
        names_last_axis = node.setting(*_ALONG_ROWS[node.op]) in (-1, len(output_shape) - 1)
        return all(keeps_rows) and names_last_axis and not node.setting("exclude")
    is_one_row = [math.prod(shape[:-1]) == 1 for shape in input_shapes]
    is_aligned = all(kept or single for kept, single in zip(keeps_rows, is_one_row, strict=True))
    return node.op in _ELEMENTWISE and any(keeps_rows) and is_aligned
