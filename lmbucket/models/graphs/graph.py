"""A symbol as plain data, with names that do not depend on what else the process has built."""

import ast
import hashlib
import json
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
            attrs = {n: v for n, v in sorted(node.get("attrs", {}).items()) if n[:2] != "__"}
            inputs = tuple((source, output) for source, output, *_ in node["inputs"])
            name = f"{node['op']}_{number}"
            nodes.append(Node(node["op"], name, attrs, inputs, node.get("subgraphs", ())))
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
    def logits_alone(self) -> "SymbolGraph":
        return SymbolGraph(self.nodes, self.heads[:1]) if self.heads[1:] else self

    def symbol(self) -> mx.sym.Symbol:
        return mx.sym.load_json(self.text)

    @cached_property
    def digest(self) -> str:
        def unnamed(table: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in table.items() if key != "name"}

        plain = json.dumps([json.loads(self.text, object_hook=unnamed), list(self.variables)])
        return hashlib.sha256(plain.encode()).hexdigest()[:16]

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
        if not all(shape and all(shape) for shape in shapes or [None]):
            raise LmbucketError("some of its shapes are not known until it runs")
        return (
            dict(zip(entries, shapes, strict=True)),
            dict(zip(entries, map(np.dtype, types), strict=True)),
        )
