"""Which positions of a graph's arrays the real labels depend on.

A mask has a flag for each *row* of an array: each index but the last. Masks go backward from the
output, through operators that treat rows apart. The kernels leave zeros in rows that nothing
wants, so those operators must also stay finite on zeros, forward and backward: log does not.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lmbucket.models.graphs.graph import Entry, Node, Shape, SymbolGraph

Mover = Callable[[np.ndarray], np.ndarray]  # from an output's rows to an input's
Wanted = np.ndarray | str  # a mask, or what it is that reads every row

_RESHAPES = {"Reshape", "Flatten", "expand_dims", "squeeze", "_copy", "_np_reshape", "_npx_reshape"}
_ON_EACH_INPUT = {
    *(f"{kind}_{name}" for kind in ("elemwise", "broadcast") for name in ("add", "sub", "mul")),
    *(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div")),
    *("add_n", "_maximum", "_minimum", "_maximum_scalar", "_minimum_scalar", "Concat"),
    *(f"_npi_{name}{kind}" for name in ("add", "subtract", "multiply") for kind in ("", "_scalar")),
}
_ON_THE_FIRST_INPUT = {
    *("Activation", "LeakyReLU", "relu", "tanh", "sigmoid", "softsign", "erf", "clip", "abs"),
    *("negative", "square", "Dropout", "BlockGrad", "Cast", "FullyConnected", "LayerNorm"),
    *("softmax", "log_softmax", "slice_axis", "SliceChannel", "_npi_tanh", "_npx_relu"),
}
# The setting that must name the last axis, and its default.
_AXES = {
    **dict.fromkeys(("LayerNorm", "softmax", "log_softmax", "slice_axis"), ("axis", -1)),
    **{"Concat": ("dim", 1), "SliceChannel": ("axis", 1)},
}
_LEAST_EPSILON = 1e-20  # with less, LayerNorm is not finite on a row of zeros
KNOWN_OPERATORS = {*_RESHAPES, *_ON_EACH_INPUT, *_ON_THE_FIRST_INPUT, "SwapAxis", "transpose"}


def rearrangement(node: Node, before: Shape, after: Shape) -> Mover | None:
    """For an operator that only moves whole rows about."""
    if node.op in _RESHAPES and before[-1] == after[-1]:
        return lambda rows: rows.reshape(before[:-1])
    order = list(range(len(before)))
    if node.op == "SwapAxis":
        one, other = node.setting("dim1", 0), node.setting("dim2", 0)
        order[one], order[other] = order[other], order[one]
    elif node.op == "transpose":
        order = [order[axis] for axis in node.setting("axes") or order[::-1]]
    else:
        return None
    back = np.argsort(order[:-1])
    return (lambda rows: rows.transpose(back)) if order[-1] == len(order) - 1 else None


def _mover(node: Node, place: int, before: Shape, after: Shape) -> Mover | None:
    if node.op in _AXES and (node.setting(*_AXES[node.op]) + 1) % len(before):
        return None
    if node.op == "LayerNorm" and node.setting("eps", 1e-5) < _LEAST_EPSILON:
        return None
    if node.op in _ON_EACH_INPUT or (node.op in _ON_THE_FIRST_INPUT and not place):
        return np.asarray if before[:-1] == after[:-1] else None
    return rearrangement(node, before, after)


class Demand:
    """For the `recurrent` nodes, each with its own mover, which of their outputs are wanted."""

    def __init__(
        self,
        graph: SymbolGraph,
        shapes: Mapping[Entry, Shape],
        live: Sequence[int],
        recurrent: Mapping[int, Mover],
    ) -> None:
        self._nodes, self._recurrent = graph.nodes, recurrent
        outputs = {number: shape for (number, _), shape in shapes.items()}
        self._links: dict[int, list[tuple[Entry, Mover | None]]] = {}
        for number in live:
            node = graph.nodes[number]
            links = [
                (entry, recurrent[number] if not place else None)
                if number in recurrent
                else (entry, _mover(node, place, shapes[entry], outputs[number]))
                for place, entry in enumerate(node.inputs)
                if entry[0] in self._links
            ]
            if links or number in recurrent:
                self._links[number] = links

    def __call__(self, heads: Sequence[tuple[Entry, Wanted]]) -> dict[int, Wanted]:
        wanted: dict[int, Wanted] = {}

        def want(entry: Entry, rows: Wanted) -> None:
            number, output = entry
            if output and number in self._recurrent:
                rows = "its last states are used"
            before = wanted.get(number, np.False_)
            if not isinstance(before, str):
                wanted[number] = rows if isinstance(rows, str) else before | rows

        for entry, rows in heads:
            want(entry, rows)
        for number, links in reversed(self._links.items()):
            rows = wanted[number]
            for entry, move in links:
                if move is None:
                    want(entry, f"{self._nodes[number].op} may read it")
                else:
                    want(entry, rows if isinstance(rows, str) else move(rows))
        return {number: wanted[number] for number in self._recurrent}
