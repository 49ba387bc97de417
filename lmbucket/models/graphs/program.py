"""A graph at one set of shapes, cut into kernels and the stock operators between them."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.flow import Flow, Step
from lmbucket.models.graphs.graph import VARIABLE, Entry, Kind, SymbolGraph
from lmbucket.models.graphs.light import light_step
from lmbucket.models.graphs.padding import KNOWN_OPERATORS, Demand, Wanted, rearrangement
from lmbucket.models.graphs.segment import Segment
from lmbucket.models.graphs.swaps import SWAPS, Kernels, NotSwapped, OutputLayer, Recurrent


@dataclass(frozen=True)
class Swap:
    """What became of one operator. `reason` says why it is not swapped, or else why it does the
    work of the padding too; it is empty for a kernel that has no such need."""

    operator: str
    parameter: str
    swapped: bool
    reason: str = ""

    def __str__(self) -> str:
        name = f"{self.operator} of {self.parameter}" if self.parameter else self.operator
        if not self.swapped:
            return f"{name}: stock, because {self.reason}"
        return f"{name}: kernels" + f", padding included, because {self.reason}" * bool(self.reason)


def new_kernels(precision: Precision = "float32") -> Kernels:
    return cache(lambda node, place, kind, *arguments: kind(*arguments, precision))


def require_products_on_kernels(swaps: Sequence[Swap], precision: Precision) -> None:
    """Stock operators work in float32, so with them alone a precision would go unheeded."""
    products = [swap for swap in swaps if swap.operator != "Embedding"]
    if precision != "float32" and not any(swap.swapped for swap in products):
        cause = products[0] if products else "it has no recurrent layer, and does not end in Dense"
        raise LmbucketError(
            f"precision {precision} is for products on the kernels, and this block has none there "
            f"({cause}); leave it out"
        )


class Program:
    """The first head is the output, which is asked for by its rows. Any others are states.

    One pass at a time may use a set of `kernels`. `learned` names the variables with gradients.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        given: Mapping[str, Kind],
        learned: Collection[str],
        kernels: Kernels,
    ) -> None:
        self._graph, (self._head, *self._states) = graph, graph.heads
        self._shapes, self._types = graph.infer(given)
        self.shape = self._shapes[self._head]
        self._refused: dict[int, str] = {}
        self._swaps = self._swap_body(kernels)
        self._rows = np.arange(math.prod(self.shape[:-1]))  # each row's place before any views
        self._last, self.output_layer = self._swap_output(kernels)
        ends = [*(self.output_layer.inputs if self.output_layer else [self._head]), *self._states]
        live = graph.upstream(ends, self._inputs_of)
        self._learned = self._reached({graph.variables[n] for n in learned if n in graph.variables})
        self._steps = self._schedule(live, ends)
        recurrent = {n: own.reads for n, own in self._swaps.items() if isinstance(own, Recurrent)}
        self._demand = Demand(graph, self._shapes, graph.upstream(ends), recurrent)
        stock = {graph.nodes[number].op for number in live if number not in self._swaps}
        self.draws = not stock <= (KNOWN_OPERATORS | {VARIABLE}) - {"Dropout", "LeakyReLU"}

    def _inputs_of(self, number: int) -> Any:
        return self._swaps.get(number, self._graph.nodes[number]).inputs

    def _checked(self, swap: Any) -> Any:
        if any(self._types[entry] != np.float32 for entry in swap.numbers):
            raise NotSwapped("its arrays are not float32")
        return swap

    def _swap_body(self, kernels: Kernels) -> dict[int, Any]:
        swaps: dict[int, Any] = {}
        for number in self._graph.upstream(self._graph.heads):
            if make := SWAPS.get(self._graph.nodes[number].op):
                try:
                    own = partial(kernels, len(swaps))
                    swaps[number] = self._checked(make(self._graph, number, self._shapes, own))
                except NotSwapped as reason:
                    self._refused[number] = str(reason)
        return swaps

    def _swap_output(self, kernels: Kernels) -> tuple[list[int], OutputLayer | None]:
        nodes, entry, shapes = self._graph.nodes, self._head, self._shapes
        live = self._graph.upstream(self._graph.heads)
        uses = Counter([*self._graph.heads, *(e for n in live for e in nodes[n].inputs)])
        moved = self._rows.reshape(self.shape[:-1])
        while (node := nodes[entry[0]]).inputs and (
            move := rearrangement(node, shapes[node.inputs[0]], shapes[entry])
        ):
            if uses[entry] > 1:
                break
            moved, entry = move(moved), node.inputs[0]
        dense = [number for number in live if nodes[number].op == "FullyConnected"]
        try:
            if uses[entry] > 1:
                raise NotSwapped("the logits are used twice")
            if node.op != "FullyConnected":
                raise NotSwapped(f"{node.op} comes between it and the loss")
            layer = self._checked(OutputLayer(self._graph, entry[0], partial(kernels, -1)))
        except NotSwapped as reason:
            self._refused.update(dict.fromkeys(dense[-1:], str(reason)))
            return [], None
        self._rows, self._dense_rows = np.argsort(moved.ravel()), shapes[entry][:-1]
        return [entry[0]], layer

    def _reached(self, numbers: set[int]) -> set[Entry]:
        for number, node in enumerate(self._graph.nodes):
            if node.op != "BlockGrad" and any(source in numbers for source, _ in node.inputs):
                numbers.add(number)
        return {e for e, kind in self._types.items() if e[0] in numbers and kind.kind == "f"}

    def _schedule(self, live: list[int], ends: list[Entry]) -> list[Step]:
        """Even stages are segments, and odd ones kernels. Each node takes the earliest it can."""
        stages: dict[int, int] = {}
        for number in live:
            if self._graph.nodes[number].op != VARIABLE:
                after = [
                    stages[source] for source, _ in self._inputs_of(number) if source in stages
                ]
                stage = max(after, default=0)
                stages[number] = stage + (stage % 2 != (number in self._swaps))
        steps: list[Step] = []
        for stage in sorted(set(stages.values())):
            members = [number for number in stages if stages[number] == stage]
            if stage % 2:
                steps += [self._swaps[number] for number in members]
                continue
            light = [light_step(self._graph.nodes[n], n, self._types) for n in members]
            if all(light):
                steps += filter(None, light)
                continue
            later = [e for n in stages if stages[n] > stage for e in self._inputs_of(n)]
            outputs = sorted({entry for entry in [*later, *ends] if stages.get(entry[0]) == stage})
            steps.append(Segment(self._graph, members, outputs, self._shapes, self._learned))
        return steps

    def _wanted(self, rows: np.ndarray) -> dict[int, Wanted]:
        entry, shape, whole = self._head, self.shape[:-1], self._states
        if self.output_layer:
            (entry, *weights), shape = self.output_layer.inputs, self._dense_rows
            whole = [*whole, *weights]
        mask = np.zeros(shape, bool)
        mask.flat[self._rows[rows]] = True
        own = mask if shape == self._shapes[entry][:-1] else "FullyConnected flattens it"
        return self._demand([(entry, own), *((each, "all of it is used") for each in whole)])

    def report(self) -> list[Swap]:
        nodes, wanted = self._graph.nodes, self._wanted(np.zeros(0, int))
        reasons = {n: w if isinstance(w, str) else self._swaps[n].reason for n, w in wanted.items()}
        reasons |= self._refused
        found = []
        for number in sorted({*self._swaps, *self._refused, *self._last}):
            sources = self._graph.upstream(nodes[number].inputs[1:2])
            name = next((nodes[n].name for n in sources if nodes[n].op == VARIABLE), "")
            swapped = number not in self._refused
            found.append(Swap(nodes[number].op, name, swapped, reasons.get(number, "")))
        return found

    def forward(
        self,
        given: Mapping[str, NDArray],
        rows: np.ndarray,
        ctx: mx.Context,
        seed: int | None = None,
        gradients: Mapping[str, np.ndarray] | None = None,
        stale: Mapping[str, Any] | None = None,
    ) -> "Pass":
        """For these rows of the output, in training if there is a `seed`. The `gradients` of the
        learned variables will be added to, once the rows that `stale` names are cleared."""
        variables = self._graph.variables
        values = {(number, 0): given[name] for name, number in variables.items()}
        flow = Flow(ctx, self._shapes, values, self._wanted(rows), seed)
        if gradients is not None:
            flow.learned = self._learned
            flow.gradients = {(variables[name], 0): own for name, own in gradients.items()}
            flow.stale = {(variables[name], 0): own for name, own in (stale or {}).items()}
        for step in self._steps:
            step.forward(flow)
        return Pass(self, flow, self._rows[rows])


@dataclass(frozen=True)
class Pass:
    """Ask for `losses`, where the program has an output layer, or else for `outputs`."""

    program: Program
    flow: Flow
    rows: np.ndarray

    def states(self) -> list[NDArray]:
        return [self.flow.ndarray(entry).detach() for entry in self.program._states]

    def losses(self, labels: np.ndarray, scale: float = 0.0) -> np.ndarray:
        """Each row's softmax loss. With gradients, the whole backward pass is done too."""
        assert self.program.output_layer is not None
        losses = self.program.output_layer.losses(self.flow, self.rows, labels, scale)
        self._walk_back()
        return losses

    def outputs(self) -> np.ndarray:
        """(rows, width)"""
        if layer := self.program.output_layer:
            return layer.outputs(self.flow, self.rows)
        return self.flow.array(self.program._head).reshape(-1, self.program.shape[-1])[self.rows]

    def backward(self, d_outputs: np.ndarray) -> None:
        if layer := self.program.output_layer:
            layer.pull(self.flow, d_outputs)
        else:
            whole = self.flow.gradient(self.program._head)
            whole.reshape(-1, self.program.shape[-1])[self.rows] += d_outputs
        self._walk_back()

    def _walk_back(self) -> None:
        for step in reversed(self.program._steps) if self.flow.learned else ():
            step.backward(self.flow)
        for entry in list(self.flow.stale):
            self.flow.gradient(entry)

    def touched_rows(self) -> dict[str, np.ndarray]:
        """For the tables that one lookup alone has given a gradient, the rows that have it."""
        nodes = self.program._graph.nodes
        return {nodes[number].name: rows for (number, _), rows in self.flow.touched.items()}
