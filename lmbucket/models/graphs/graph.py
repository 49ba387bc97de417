"""A symbol as plain data, with names that do not depend on what else the process has built."""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, mxnet_cause
from lmbucket.models.symbols import operators_for

Entry = tuple[int, int]  # a node, and one of its outputs
Shape = tuple[int, ...]
VARIABLE = "null"  # the `op` of a node that is an input or a parameter
# Operators of our own, which only the kernels can run. Output n has the shape of input n.
TRANSFORMER, CELL_GATES = OWN_OPERATORS = "Transformer", "CellGates"
# In a symbol, each is written as an operator of MXNet's with that rule for its shapes. Its name
# and settings go in this attribute, as JSON.
_STAND_IN, _OWN_SETTINGS = "amp_multicast", "__lmbucket__"
_VERSION = {"mxnet_version": ["int", 10901]}
# A cached graph that MXNet differentiates as one operator can lose the gradient of a skip
# connection, and part of PReLU's. Inlined, it is recorded an operator at a time, as on arrays.
INLINED = [("inline_limit", 2**31 - 1)]
SAMPLERS = re.compile(
    r"_shuffle|_random_.*|_sample_.*|_npi_(.*random.*|uniform.*|normal.*|bernoulli|choice"
    r"|multinomial|shuffle|gamma|exponential|gumbel|logistic|laplace|pareto|powerd|rayleigh"
    r"|weibull)"
)


@lru_cache(4096)
def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: tuple[Entry, ...] = ()
    subgraphs: Sequence[Any] = ()  # the bodies of a loop or a branch

    def setting(self, name: str, default: Any = None) -> Any:
        """Returns an attribute as a Python value, or as its text if it is no literal."""
        return _parsed(self.attrs[name]) if name in self.attrs else default

    def with_inferred_shape(self, shapes: Mapping[Entry, Shape], number: int) -> "Node":
        """Returns node `number` with its whole shape written out, if it is one such as `_zeros`.

        Its own `shape` may hold a 0, which only the rest of the graph fills in.
        """
        if self.inputs or "shape" not in self.attrs:
            return self
        return replace(self, attrs=self.attrs | {"shape": str(shapes[number, 0])})


def own_operator(name: str, inputs: Sequence[Any], settings: Mapping[str, Any]) -> list[Any]:
    """Applies one of `OWN_OPERATORS` to symbols, or to arrays that are being recorded."""
    attrs = {setting: repr(value) for setting, value in settings.items()}
    stand_in = getattr(operators_for(inputs[0]), _STAND_IN)
    own_settings = {_OWN_SETTINGS: json.dumps([name, attrs])}
    return list(stand_in(*inputs, num_outputs=len(inputs), **own_settings))


def append_node(nodes: list[Node], node: Node) -> Entry:
    """Adds a node to a graph that is being built, and returns the entry of its first output."""
    nodes.append(node)
    return len(nodes) - 1, 0


def _settings(node: Mapping[str, Any]) -> dict[str, str]:
    """Returns a node's attributes without MXNet's own notes, which differ between traces."""
    attributes = sorted(node.get("attrs", {}).items())
    return {name: text for name, text in attributes if not name.startswith("__")}


def _plain_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the body of a loop or a branch without MXNet's own notes."""
    nodes = []
    for node in body["nodes"]:
        plain = {key: node[key] for key in ("op", "name", "inputs")}
        plain["attrs"] = _settings(node)
        if "subgraphs" in node:
            plain["subgraphs"] = [_plain_body(inner) for inner in node["subgraphs"]]
        nodes.append(plain)
    return {**body, "nodes": nodes}


def input_name(number: int) -> str:
    """Returns the name of one of a graph's data variables: data, data1, data2 and so on."""
    return f"data{number or ''}"


def input_names(count: int) -> list[str]:
    return list(map(input_name, range(count)))


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {mxnet_cause(error)}"


class ArraySpec(NamedTuple):
    """An array's shape and dtype, which is all that a program needs to know before it runs."""

    shape: Shape
    dtype: Any


def specs_of(arrays: Mapping[str, Any]) -> tuple[tuple[str, ArraySpec], ...]:
    """Returns each array's name and `ArraySpec`, in a form that can be a cache's key."""
    return tuple((name, ArraySpec(array.shape, array.dtype)) for name, array in arrays.items())


@dataclass(frozen=True, eq=False)
class SymbolGraph:
    """A symbol's nodes, each after its inputs, and its outputs. Graphs compare by digest."""

    nodes: Sequence[Node]
    heads: Sequence[Entry]

    @classmethod
    def parse(cls, text: str, names: Mapping[str, str] | None = None) -> "SymbolGraph":
        """Returns the graph of a symbol's JSON. `names` renames its variables."""
        parsed = json.loads(text)
        nodes = []
        for number, node in enumerate(parsed["nodes"]):
            if node["op"] == VARIABLE:
                nodes.append(Node(VARIABLE, names[node["name"]] if names else node["name"]))
                continue
            op, attrs = node["op"], _settings(node)
            if settings := node.get("attrs", {}).get(_OWN_SETTINGS):
                op, attrs = json.loads(settings)
            inputs = tuple((source, output) for source, output, *_ in node["inputs"])
            bodies = [_plain_body(body) for body in node.get("subgraphs", ())]
            nodes.append(Node(op, f"{op}_{number}", attrs, inputs, bodies))
        return cls(nodes, [(source, output) for source, output, *_ in parsed["heads"]])

    @classmethod
    def of(cls, symbol: mx.sym.Symbol, names: Mapping[str, str] | None = None) -> "SymbolGraph":
        """Returns a symbol's graph. MXNet would leave our operators' stand-in out of its JSON."""
        text = symbol.tojson(remove_amp_cast=False)
        if _OWN_SETTINGS not in text and '"amp_' in text:  # as stored digests were made
            text = symbol.tojson()
        return cls.parse(text, names)

    @cached_property
    def text(self) -> str:
        """Returns the graph as a symbol's JSON."""
        nodes = []
        for node in self.nodes:
            written: dict[str, Any] = {"op": node.op, "name": node.name, "attrs": node.attrs}
            if node.op in OWN_OPERATORS:
                written["op"] = _STAND_IN
                written["attrs"] = {
                    "num_outputs": str(len(node.inputs)),
                    _OWN_SETTINGS: json.dumps([node.op, node.attrs]),
                }
            written["inputs"] = [[*entry, 0] for entry in node.inputs]
            if node.subgraphs:
                written["subgraphs"] = node.subgraphs
            nodes.append(written)
        heads = [[*entry, 0] for entry in self.heads]
        variables = list(self.variables.values())
        return json.dumps(
            {"nodes": nodes, "arg_nodes": variables, "heads": heads, "attrs": _VERSION}
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolGraph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def _shortened(self) -> dict[int, "SymbolGraph"]:
        return {}

    def first_outputs(self, count: int) -> "SymbolGraph":
        """Returns the graph of the first `count` heads, without the nodes that only others need."""
        if count < len(self.heads) and count not in self._shortened:
            symbol = SymbolGraph(self.nodes, self.heads[:count]).symbol()
            self._shortened[count] = SymbolGraph.of(symbol)
        return self._shortened.get(count, self)

    @property
    def logits_alone(self) -> "SymbolGraph":
        return self.first_outputs(1)

    def symbol(self) -> mx.sym.Symbol:
        return mx.sym.load_json(self.text)

    @cached_property
    def digest(self) -> str:
        """Returns a hash of the graph. The names of its variables count, but not its operators'."""

        def unnamed(table: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in table.items() if key != "name"}

        plain = json.dumps([json.loads(self.text, object_hook=unnamed), list(self.variables)])
        return hashlib.sha256(plain.encode()).hexdigest()[:16]

    @cached_property
    def wiring(self) -> frozenset[tuple[str, frozenset[str]]]:
        """Returns which operators and variables feed which.

        The result is the same for a cell that is unrolled further, and for other constants.
        """
        labels = self._labels()
        return frozenset(
            (node.op, frozenset(labels[source] for source, _ in node.inputs)) for node in self.nodes
        )

    def _labels(self) -> list[str]:
        return [node.name if node.op == VARIABLE else node.op for node in self.nodes]

    @cached_property
    def entries(self) -> list[Entry]:
        """Returns each node's first output, and any further ones that are used."""
        read = (entry for node in self.nodes for entry in node.inputs)
        return sorted({*self.heads, *read, *((number, 0) for number in range(len(self.nodes)))})

    @cached_property
    def samples(self) -> bool:
        """Returns whether the graph draws random numbers even in the mode of prediction."""
        return any(
            SAMPLERS.fullmatch(node.op)
            or (node.op == "Dropout" and node.setting("mode") == "always")
            for node in self.nodes
        )

    @cached_property
    def variables(self) -> dict[str, int]:
        """Returns the node number of each variable, by name."""
        return {node.name: number for number, node in enumerate(self.nodes) if node.op == VARIABLE}

    def upstream(
        self, entries: Iterable[Entry], inputs_of: Callable[[int], Iterable[Entry]] | None = None
    ) -> list[int]:
        """Returns, in order, the numbers of these entries' nodes and of all that they are made of.

        `inputs_of` gives the inputs to follow from a node; by default, all are followed.
        """
        visited = set()
        waiting = [number for number, _ in entries]
        while waiting:
            number = waiting.pop()
            if number not in visited:
                visited.add(number)
                inputs = inputs_of(number) if inputs_of else self.nodes[number].inputs
                waiting += [source for source, _ in inputs]
        return sorted(visited)

    def source_variable(self, entries: Iterable[Entry]) -> str | None:
        """Returns the name of the first variable that these entries are made of, if any."""
        nodes = (self.nodes[number] for number in self.upstream(entries))
        return next((node.name for node in nodes if node.op == VARIABLE), None)

    def infer(
        self, given: Mapping[str, ArraySpec]
    ) -> tuple[dict[Entry, Shape], dict[Entry, np.dtype]]:
        """Returns the shape and the dtype of every entry, given those of the variables."""
        entries = self.entries
        whole = SymbolGraph(self.nodes, entries).symbol()
        names = whole.list_inputs()
        try:
            shapes = whole.infer_shape_partial(**{name: given[name].shape for name in names})[1]
            types = whole.infer_type_partial(**{name: given[name].dtype for name in names})[1]
        except mx.MXNetError as error:
            raise LmbucketError(cause_of(error)) from None
        if not shapes or not all(shape and min(shape) > 0 for shape in shapes):
            raise LmbucketError("some of its shapes are not known until it runs")
        return (
            dict(zip(entries, shapes, strict=True)),
            dict(zip(entries, map(np.dtype, types), strict=True)),
        )
