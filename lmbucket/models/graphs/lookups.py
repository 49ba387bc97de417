"""The ids that a graph's tables will be asked for, known before the graph runs.

MXNet clips an id that is outside its table, so a caller that wants an error must look first.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.graphs.formulas import movement
from lmbucket.models.graphs.graph import (
    SAMPLERS,
    VARIABLE,
    Entry,
    Node,
    Shape,
    SymbolGraph,
    append_node,
)
from lmbucket.models.graphs.numpy_steps import constant_value

# By operator, the input of which it reads the shape and no values.
_SHAPE_INPUT = {
    "zeros_like": 0,
    "ones_like": 0,
    "_npi_full_like": 0,
    "shape_array": 0,
    "size_array": 0,
    "_contrib_arange_like": 0,
    "_contrib_index_array": 0,
    "broadcast_like": 1,
    "reshape_like": 1,
    "slice_like": 1,
}
# These would not give the same values twice, and running them would disturb a seeded run.
_UNREPEATABLE = re.compile(f"Custom|Dropout|{SAMPLERS.pattern}")
_SPARE = "spare input"


class Lookup(NamedTuple):
    table: str  # the name of its variable
    size: int  # its rows
    ids: np.ndarray  # in the graph's own type, which may be a float; do not write to them


class Lookups:
    """Every Embedding of a graph at one set of shapes, as `SymbolGraph.infer` gives them.

    Left out are ids that depend on a parameter's values, on a variable that is not in the data or
    on a random draw, and lookups in the body of a loop or a branch. `with_take` adds every `take`
    that would clip.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        shapes: Mapping[Entry, Shape],
        types: Mapping[Entry, np.dtype],
        *,
        with_take: bool = False,
    ) -> None:
        self._tables: list[tuple[str, int, _Ids]] = []
        for number in graph.upstream(graph.heads):
            node = graph.nodes[number]
            if node.op in ("Embedding", "_contrib_SparseEmbedding"):
                ids, table = node.inputs
                size = shapes[table][0]
            elif with_take and node.op == "take" and node.setting("mode", "clip") == "clip":
                table, ids = node.inputs
                size = shapes[table][node.setting("axis", 0)]
            else:
                continue
            source = _Ids(graph, ids, shapes, types)
            if source.is_repeatable:
                self._tables.append((_table_name(graph, table), size, source))

    def __call__(self, data: Mapping[str, np.ndarray]) -> Iterator[Lookup]:
        """Yields each lookup whose ids follow from `data`, the graph's data variables by name."""
        for table, size, source in self._tables:
            if all(name in data for name in source.variables):
                yield Lookup(table, size, source.values(data))


def _table_name(graph: SymbolGraph, table: Entry) -> str:
    """Returns the name of the variable that a table is derived from, as by dropout or a cast.

    A table that is computed from no variable gets the name of its operator.
    """
    return graph.source_variable([table]) or graph.nodes[table[0]].name


def _reads_values(node: Node, position: int) -> bool:
    return _SHAPE_INPUT.get(node.op) != position


class _Ids:
    """One entry of a graph, worked out on the CPU from the variables whose values it needs."""

    def __init__(
        self,
        graph: SymbolGraph,
        entry: Entry,
        shapes: Mapping[Entry, Shape],
        types: Mapping[Entry, np.dtype],
    ) -> None:
        def value_inputs(number: int) -> list[Entry]:
            node = graph.nodes[number]
            return [
                source
                for position, source in enumerate(node.inputs)
                if _reads_values(node, position)
            ]

        self._graph = graph
        self._entry = entry
        self._shapes = shapes
        self._types = types
        self._members = graph.upstream([entry], value_inputs)
        nodes = {number: graph.nodes[number] for number in self._members}
        self.variables = {
            node.name: types[number, 0] for number, node in nodes.items() if node.op == VARIABLE
        }
        self.is_repeatable = not any(_UNREPEATABLE.fullmatch(node.op) for node in nodes.values())
        self._operator: mx.nd.CachedOp | None = None
        self._constant: np.ndarray | None = None

    def values(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        if (ids := self._in_numpy(self._entry, data)) is not None:
            return ids
        if self.variables:
            return self._run(data)
        if self._constant is None:
            self._constant = self._run({})
        return self._constant

    def _in_numpy(self, entry: Entry, data: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Returns the entry's value without MXNet, if it is only data or a constant rearranged."""
        node, shape = self._graph.nodes[entry[0]], self._shapes[entry]
        if node.op == VARIABLE:
            return data[node.name]
        constant = constant_value(node, shape, self._types[entry])
        if constant is not None or len(node.inputs) != 1:
            return constant
        formula = movement(node, [self._shapes[node.inputs[0]]], shape)
        source = self._in_numpy(node.inputs[0], data) if formula else None
        return formula.value(source) if formula and source is not None else None

    def _run(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        if self._operator is None:
            symbol = self._small_graph().symbol()
            self._input_names = symbol.list_inputs()
            self._operator = mx.nd.CachedOp(symbol)
        with mx.autograd.pause(), mx.cpu():
            arrays = {
                name: mx.nd.array(data[name], dtype=dtype) for name, dtype in self.variables.items()
            }
            if not arrays:
                arrays[_SPARE] = mx.nd.zeros(1)
            outputs = self._operator(*(arrays[name] for name in self._input_names))
        return (outputs if self.variables else outputs[0]).asnumpy()

    def _small_graph(self) -> SymbolGraph:
        """Returns the graph that makes the entry, with zeros for arrays that only lend a shape."""
        nodes: list[Node] = []
        new_numbers: dict[int, int] = {}

        def zeros_like(entry: Entry) -> Entry:
            settings = {"shape": str(self._shapes[entry]), "dtype": self._types[entry].name}
            return append_node(nodes, Node("_zeros", f"zeros_{len(nodes)}", settings))

        for number in self._members:
            node = self._graph.nodes[number].with_inferred_shape(self._shapes, number)
            inputs = []
            for position, (source, output) in enumerate(node.inputs):
                if _reads_values(node, position):
                    inputs.append((new_numbers[source], output))
                else:
                    inputs.append(zeros_like((source, output)))
            settings = {name: value for name, value in node.attrs.items() if name != "ctx"}
            new_numbers[number] = len(nodes)
            nodes.append(replace(node, attrs=settings, inputs=tuple(inputs)))
        heads = [(new_numbers[self._entry[0]], self._entry[1])]
        if not self.variables:  # a cached graph needs an input
            spare = append_node(nodes, Node(VARIABLE, _SPARE))
            heads.append(append_node(nodes, Node("_copy", "spare", inputs=(spare,))))
        return SymbolGraph(nodes, heads)
