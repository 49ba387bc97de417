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
from lmbucket.models.graphs.graph import VARIABLE, Entry, Node, Shape, SymbolGraph
from lmbucket.models.graphs.padding import rearrangement

_ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum", "power")
_WITH_A_NUMBER = ("plus", "minus", "rminus", "mul", "div", "rdiv", "maximum", "minimum", "power")
_NUMPY_ARITHMETIC = ("add", "subtract", "multiply", "true_divide")
_ELEMENTWISE = {
    *(f"{kind}_{name}" for kind in ("elemwise", "broadcast", "") for name in _ARITHMETIC),
    *(f"_{name}_scalar" for name in _WITH_A_NUMBER),
    *(f"_npi_{name}{end}" for name in _NUMPY_ARITHMETIC for end in ("", "_scalar")),
    *("Activation", "relu", "tanh", "sigmoid", "softsign", "erf", "exp", "log", "sqrt", "square"),
    *("negative", "abs", "clip", "add_n", "Dropout", "BlockGrad", "Cast", "_npi_tanh", "_npi_log"),
}
# The setting that must name the last axis, and its default.
_ALONG_ROWS = {
    **dict.fromkeys(("softmax", "log_softmax", "slice_axis"), ("axis", -1)),
    **dict.fromkeys(("sum", "mean", "max"), ("axis", None)),
    "Concat": ("dim", 1),
}
_PRODUCTS = ("FullyConnected", "dot")


class Features(NamedTuple):
    """An array that the tail reads by rows."""

    entry: Entry
    rows: np.ndarray  # for each row of the logits, the one that it is made from


class Tail:
    """It reaches back from the logits for as long as operators treat rows apart.

    The rest of the graph must give it `features`, and `constants`, which serve every row. Where
    nothing can be cut off, the features are the logits themselves.
    """

    def __init__(self, graph: SymbolGraph, shapes: Mapping[Entry, Shape]) -> None:
        self._graph, self._shapes = graph, shapes
        self.features: list[Features] = []
        self.constants: list[Entry] = []
        self._nodes: list[Node] = []
        self._copies: dict[tuple[Entry, bytes], Entry] = {}
        leading = shapes[graph.heads[0]][:-1]
        head = self._by_rows(graph.heads[0], np.arange(math.prod(leading)).reshape(leading))
        head = self._added(Node("_copy", "logits", inputs=(head,)))  # it may be a bare variable
        self._copies.clear()  # its keys are as long as the text
        symbol = SymbolGraph(self._nodes, [head]).symbol()
        self._input_names, self._operator = symbol.list_inputs(), mx.nd.CachedOp(symbol)

    def logits(
        self, features: Sequence[np.ndarray], constants: Sequence[mx.nd.NDArray], ctx: mx.Context
    ) -> np.ndarray:
        """From the (rows, width) values of the same rows of each of the features."""
        arrays = {f"features {n}": to_ndarray(rows, ctx) for n, rows in enumerate(features)}
        arrays |= {f"constant {n}": array for n, array in enumerate(constants)}
        with mx.autograd.pause():
            logits = self._operator(*(arrays[name] for name in self._input_names))
        return logits.asnumpy().astype(np.float32, copy=False)

    def _added(self, node: Node) -> Entry:
        self._nodes.append(node)
        return len(self._nodes) - 1, 0

    def _by_rows(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        """The entry as a matrix of the tail's. `logit_rows` says where each of its rows ends up."""
        key = entry, logit_rows.tobytes()
        if key not in self._copies:
            self._copies[key] = self._copied(entry, logit_rows)
        return self._copies[key]

    def _copied(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        node, shape = self._graph.nodes[entry[0]], self._shapes[entry]
        before = [self._shapes[source] for source in node.inputs]
        if before and (move := rearrangement(node, before[0], shape)):
            return self._by_rows(node.inputs[0], move(logit_rows))
        if not _treats_rows_apart(node, before, shape):
            return self._as_features(entry, logit_rows)
        if node.op in _PRODUCTS:
            data, *weights = node.inputs
            inputs = [self._as_features(data, logit_rows), *map(self._as_constant, weights)]
        else:
            inputs = [
                self._by_rows(source, logit_rows)
                if source_shape[:-1] == shape[:-1]
                else self._as_one_row(source)
                for source, source_shape in zip(node.inputs, before, strict=True)
            ]
        settings = dict(node.attrs)
        if node.op in _ALONG_ROWS:
            settings[_ALONG_ROWS[node.op][0]] = "1"
        return self._added(replace(node, attrs=settings, inputs=tuple(inputs)))

    def _as_features(self, entry: Entry, logit_rows: np.ndarray) -> Entry:
        self.features.append(Features(entry, np.argsort(logit_rows.ravel())))
        return self._added(Node(VARIABLE, f"features {len(self.features) - 1}"))

    def _as_constant(self, entry: Entry) -> Entry:
        self.constants.append(entry)
        return self._added(Node(VARIABLE, f"constant {len(self.constants) - 1}"))

    def _as_one_row(self, entry: Entry) -> Entry:
        whole = self._as_constant(entry)
        return self._added(Node("Reshape", f"row_{whole[0]}", {"shape": "(1, -1)"}, (whole,)))


def _treats_rows_apart(node: Node, before: Sequence[Shape], after: Shape) -> bool:
    keeps_rows = [shape[:-1] == after[:-1] for shape in before]
    if node.op in _PRODUCTS:
        return keeps_rows[0] and len(before[1]) == 2 and not node.setting("transpose_a")
    if node.op in _ALONG_ROWS:
        names_last_axis = node.setting(*_ALONG_ROWS[node.op]) in (-1, len(after) - 1)
        return all(keeps_rows) and names_last_axis and not node.setting("exclude")
    is_one_row = [math.prod(shape[:-1]) == 1 for shape in before]
    is_aligned = all(kept or single for kept, single in zip(keeps_rows, is_one_row, strict=True))
    return node.op in _ELEMENTWISE and any(keeps_rows) and is_aligned
