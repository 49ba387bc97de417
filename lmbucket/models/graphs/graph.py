"""A symbol as plain data, with names that do not depend on what else the process has built."""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, mxnet_cause

Entry = tuple[int, int]  # a node, and one of its outputs
Shape = tuple[int, ...]
VARIABLE = "null"
_VERSION = {"mxnet_version": ["int", 10901]}
# A cached graph that MXNet differentiates as one operator can lose the gradient of a skip
# connection, and part of PReLU's. Inlined, it is recorded an operator at a time, as on arrays.
INLINED = [("inline_limit", 2**31 - 1)]
SAMPLERS = re.compile(
    r"_shuffle|_random_.*|_sample_.*|_npi_(.*random.*|uniform.*|normal.*|bernoulli|choice"
    r"|multinomial|shuffle|gamma|exponential|gumbel|logistic|laplace|pareto|powerd|rayleigh"
    r"|weibull)"
)


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: tuple[Entry, ...] = ()
    subgraphs: Sequence[Any] = ()  # the bodies of a loop or a branch

    def setting(self, name: str, default: Any = None) -> Any:
        text = self.attrs.get(name, repr(default))
        try:
            return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            return text


def _settings(node: Mapping[str, Any]) -> dict[str, str]:
    """Without MXNet's own notes, which differ from one trace to the next."""
    return {name: text for name, text in sorted(node.get("attrs", {}).items()) if name[:2] != "__"}


def _plain_body(body: Mapping[str, Any]) -> dict[str, Any]:
    nodes = []
    for node in body["nodes"]:
        plain = {key: node[key] for key in ("op", "name", "inputs")} | {"attrs": _settings(node)}
        if "subgraphs" in node:
            plain["subgraphs"] = [_plain_body(inner) for inner in node["subgraphs"]]
        nodes.append(plain)
    return {**body, "nodes": nodes}


def input_names(count: int) -> list[str]:
    return [f"data{number or ''}" for number in range(count)]


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {mxnet_cause(error)}"


class Kind(NamedTuple):
    """All that a program's plan knows of an array."""

    shape: Shape
    dtype: Any


def kinds_of(arrays: Mapping[str, Any]) -> tuple[tuple[str, Kind], ...]:
    return tuple((name, Kind(array.shape, array.dtype)) for name, array in arrays.items())


@dataclass(frozen=True, eq=False)
class SymbolGraph:
    """Nodes come after their inputs."""

    nodes: Sequence[Node]
    heads: Sequence[Entry]

    @classmethod
    def parse(cls, text: str, names: Mapping[str, str] | None = None) -> "SymbolGraph":
        """From a symbol's JSON. `names` renames its variables."""
        parsed, nodes = json.loads(text), []
        for number, node in enumerate(parsed["nodes"]):
            if node["op"] == VARIABLE:
                nodes.append(Node(VARIABLE, names[node["name"]] if names else node["name"]))
                continue
            attrs = _settings(node)
            inputs = tuple((source, output) for source, output, *_ in node["inputs"])
            name = f"{node['op']}_{number}"
            bodies = [_plain_body(body) for body in node.get("subgraphs", ())]
            nodes.append(Node(node["op"], name, attrs, inputs, bodies))
        return cls(nodes, [(source, output) for source, output, *_ in parsed["heads"]])

    @cached_property
    def text(self) -> str:
        nodes = [
            {"op": node.op, "name": node.name, "attrs": node.attrs}
            | {"inputs": [[*entry, 0] for entry in node.inputs]}
            | ({"subgraphs": node.subgraphs} if node.subgraphs else {})
            for node in self.nodes
        ]
        heads, variables = [[*entry, 0] for entry in self.heads], list(self.variables.values())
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
        """Without the nodes that only the others need."""
        if count < len(self.heads) and count not in self._shortened:
            symbol = SymbolGraph(self.nodes, self.heads[:count]).symbol()
            self._shortened[count] = SymbolGraph.parse(symbol.tojson())
        return self._shortened.get(count, self)

    @property
    def logits_alone(self) -> "SymbolGraph":
        return self.first_outputs(1)

    def symbol(self) -> mx.sym.Symbol:
        return mx.sym.load_json(self.text)

    @cached_property
    def digest(self) -> str:
        def unnamed(table: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in table.items() if key != "name"}

        plain = json.dumps([json.loads(self.text, object_hook=unnamed), list(self.variables)])
        return hashlib.sha256(plain.encode()).hexdigest()[:16]

    @cached_property
    def wiring(self) -> frozenset[tuple[str, frozenset[str]]]:
        """Which operators and variables feed which. It is the same for a cell that is unrolled
        further, and for other constants."""
        labels = [node.name if node.op == VARIABLE else node.op for node in self.nodes]
        return frozenset(
            (node.op, frozenset(labels[source] for source, _ in node.inputs)) for node in self.nodes
        )

    @cached_property
    def samples(self) -> bool:
        """Whether it draws random numbers even in the mode of prediction."""
        return any(
            SAMPLERS.fullmatch(node.op)
            or (node.op == "Dropout" and node.setting("mode") == "always")
            for node in self.nodes
        )

    @cached_property
    def variables(self) -> dict[str, int]:
        return {node.name: n for n, node in enumerate(self.nodes) if node.op == VARIABLE}

    def upstream(
        self, entries: Iterable[Entry], inputs_of: Callable[[int], Iterable[Entry]] | None = None
    ) -> list[int]:
        """The nodes that these entries are made from, their own included, in order."""
        found, waiting = set(), [node for node, _ in entries]
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                inputs = inputs_of(number) if inputs_of else self.nodes[number].inputs
                waiting += [source for source, _ in inputs]
        return sorted(found)

    def infer(self, given: Mapping[str, Kind]) -> tuple[dict[Entry, Shape], dict[Entry, np.dtype]]:
        """The shape and type of every entry, from those of the variables."""
        entries = sorted({*self.heads, *(entry for node in self.nodes for entry in node.inputs)})
        whole = SymbolGraph(self.nodes, entries).symbol()
        own = whole.list_inputs()
        try:
            shapes = whole.infer_shape_partial(**{name: given[name].shape for name in own})[1]
            types = whole.infer_type_partial(**{name: given[name].dtype for name in own})[1]
        except mx.MXNetError as error:
            raise LmbucketError(cause_of(error)) from None
        if not all(shape and min(shape) > 0 for shape in shapes or [None]):
            raise LmbucketError("some of its shapes are not known until it runs")
        return (
            dict(zip(entries, shapes, strict=True)),
            dict(zip(entries, map(np.dtype, types), strict=True)),
        )
