"""A graph at one set of shapes, cut into kernels and the stock operators between them."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.flow import Flow, Step
from lmbucket.models.graphs.gradient_paths import unreached_operators
from lmbucket.models.graphs.graph import ArraySpec, Entry, SymbolGraph
from lmbucket.models.graphs.kept import Kept
from lmbucket.models.graphs.padding import KNOWN_OPERATORS, RowDependencies
from lmbucket.models.graphs.report import Swap, merged, parameter_of, work_at
from lmbucket.models.graphs.schedule import stages_of
from lmbucket.models.graphs.segment import Segment
from lmbucket.models.graphs.swapping import SWAPPABLE, Swapping
from lmbucket.models.graphs.swaps.dense import Dense
from lmbucket.models.graphs.swaps.recurrent import Recurrent
from lmbucket.models.graphs.swaps.site import Kernels
from lmbucket.models.graphs.swaps.transformer import Transformer

_NEVER_RANDOM = KNOWN_OPERATORS - {"Dropout", "LeakyReLU"}


class Program:
    """The steps that run a graph on variables of the `given` shapes and dtypes.

    The graph's first head is the output, which is asked for by its rows. Any others are states.
    `learned` names the variables with gradients. One pass at a time may use a set of `kernels`.
    `may_use_rng` says whether a stock operator may draw from MXNet's random generator.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        given: Mapping[str, ArraySpec],
        learned: Collection[str],
        kernels: Kernels,
    ) -> None:
        self.graph = graph
        self.head, *self.state_heads = graph.heads
        self._swapping = Swapping(graph, given, learned, kernels)
        self.shape, self.output_layer = self._swapping.shape, self._swapping.output_layer
        self._dependencies = self._row_dependencies()

        # Which rows are wanted can depend on lengths and masks, so those are made first.
        early = self._swapping.live_operators(self._dependencies.controls)
        late = sorted(set(self._swapping.operators) - set(early))
        self._in_segments: set[int] = set()
        self._early_steps = self._schedule(early)
        self._late_steps = self._schedule(late)
        self.steps = self._early_steps + self._late_steps
        self.has_segments = bool(self._in_segments)
        self.may_use_rng = any(graph.nodes[n].op not in _NEVER_RANDOM for n in self._in_segments)

    def _row_dependencies(self) -> RowDependencies:
        features, *others = self._swapping.ends
        whole = dict.fromkeys(others, "all of it is used")
        if self.output_layer and self._swapping.output_rows != self._swapping.shapes[features][:-1]:
            whole[features] = "FullyConnected flattens it"
        mixing = {
            number: step
            for number, step in self._swapping.swapped.items()
            if isinstance(step, Recurrent | Transformer)
        }
        dense = [
            number for number, step in self._swapping.swapped.items() if isinstance(step, Dense)
        ]
        graph = SymbolGraph(self.graph.nodes, self._swapping.ends)
        live = graph.upstream(self._swapping.ends, self._swapping.inputs_of)
        skipping = {*mixing, *dense}
        return RowDependencies(
            graph, self._swapping.shapes, live, self._swapping.inputs_of, skipping, mixing, whole
        )

    def _schedule(self, operators: Sequence[int]) -> list[Step]:
        """Returns the steps for these operators, in order.

        A stage of stock operators is one segment, unless NumPy can run all of them.
        """
        steps: list[Any] = []
        for stage in stages_of(operators, self._swapping.inputs_of, self._swapping.swapped):
            if stage[0] in self._swapping.swapped:
                steps += [self._swapping.swapped[number] for number in stage]
            elif self._swapping.runs_in_numpy(stage):
                steps += [self._swapping.in_numpy[number] for number in stage]
            else:
                steps.append(self._segment(stage))
        return steps

    def _segment(self, members: Sequence[int]) -> Segment:
        inside = set(members)
        self._in_segments |= inside
        outputs = sorted(
            entry
            for entry, readers in self._readers.items()
            if entry[0] in inside and not readers <= inside
        )
        return Segment(
            self.graph,
            members,
            outputs,
            self._swapping.shapes,
            self._swapping.learned,
            self._unreached,
        )

    @cached_property
    def _readers(self) -> dict[Entry, set[int | None]]:
        """The operators that read each entry. None stands for whatever comes after the steps."""
        readers: dict[Entry, set[int | None]] = defaultdict(set)
        for entry in self._swapping.ends:
            readers[entry].add(None)
        for number in self._swapping.operators:
            for entry in self._swapping.inputs_of(number):
                readers[entry].add(number)
        return readers

    @cached_property
    def _unreached(self) -> set[int]:
        return unreached_operators(self.graph)

    def report(self) -> list[Swap]:
        """Returns what became of each operator that has a kernel, in the graph's order."""
        numbers = sorted(
            number
            for number in self._swapping.operators
            if self.graph.nodes[number].op in SWAPPABLE
        )
        if self._swapping.output_node is not None:
            numbers.append(self._swapping.output_node)
        swaps = merged(map(self._line_for, numbers))
        if self._swapping.why_not_fused and any(
            swap.operator == "FullyConnected" for swap in swaps
        ):
            work = math.prod(self.shape)
            swaps.append(
                Swap(
                    "the softmax", "", swapped=False, reason=self._swapping.why_not_fused, work=work
                )
            )
        return swaps

    def without_kernels(self) -> list[Swap]:
        """Returns a line for each kind of operator in the graph that has no kernel."""
        nodes = self.graph.nodes
        lines = []
        for number in self._swapping.operators:
            draws_on_kernels = nodes[number].op == "Dropout" and number not in self._in_segments
            if nodes[number].op not in SWAPPABLE and not draws_on_kernels:
                line = Swap(nodes[number].op, "", swapped=False, reason="it has no kernel")
                lines.append(replace(line, work=work_at(self.graph, number, self._swapping.shapes)))
        return merged(lines)

    def _line_for(self, number: int) -> Swap:
        node, step = self.graph.nodes[number], self._swapping.swapped.get(number)
        reason = self._swapping.refusals.get(number, "")
        if isinstance(step, Recurrent | Transformer) and not step.control:
            reason = self._dependencies.reasons.get((number, 0), step.reason)
        work = work_at(self.graph, number, self._swapping.shapes)
        return Swap(
            node.op,
            parameter_of(self.graph, node),
            number not in self._swapping.refusals,
            reason,
            work,
        )

    def forward(
        self,
        given: Mapping[str, NDArray | np.ndarray],
        rows: np.ndarray,
        ctx: mx.Context,
        seed: int | None = None,
        gradients: Mapping[str, np.ndarray] | None = None,
        uncleared_rows: Mapping[str, Any] | None = None,
        versions: Mapping[str, int] | None = None,
        kept: Kept | None = None,
    ) -> "Pass":
        """Runs the steps for these `rows` of the output, as in training if there is a `seed`.

        The backward pass will add to `gradients`, which holds those of the learned variables.
        `uncleared_rows` gives the rows of each that hold an earlier step's values, to be cleared
        first. A parameter that is named in `versions` is packed once for each version.
        """
        variables = self.graph.variables
        values = {(number, 0): given[name] for name, number in variables.items()}
        flow = Flow(ctx, self._swapping.shapes, values | self._swapping.constants, seed, kept=kept)
        for name, version in (versions or {}).items():
            if name in variables:
                flow.versions[variables[name], 0] = version
        if gradients is not None:
            flow.learned = self._swapping.learned
            for name, gradient in gradients.items():
                flow.gradients[variables[name], 0] = gradient
            for name, stale_rows in (uncleared_rows or {}).items():
                flow.uncleared_rows[variables[name], 0] = stale_rows
        rows = self._swapping.source_rows[rows]
        wanted = np.zeros(self._swapping.output_rows, bool)
        wanted.flat[rows] = True
        with _silently():
            for step in self._early_steps:
                step.forward(flow)
            flow.wanted = self._dependencies.wanted_rows(self._swapping.ends[0], wanted, flow)
            for step in self._late_steps:
                step.forward(flow)
        return Pass(self, flow, rows)


def _silently() -> np.errstate:
    """NumPy is to be as silent as MXNet. The loop reports a loss that is not finite."""
    return np.errstate(all="ignore")


@dataclass(frozen=True)
class Pass:
    """A forward pass that has run up to the output layer, for some `rows` of the output.

    Ask for `losses`, where the program has an output layer, or else for `outputs`.
    """

    program: Program
    flow: Flow
    rows: np.ndarray

    def states(self) -> list[NDArray]:
        return [self.flow.ndarray(entry).detach() for entry in self.program.state_heads]

    def losses(self, labels: np.ndarray, scale: float = 0.0) -> np.ndarray:
        """Returns each row's softmax loss.

        With gradients, it also does the whole backward pass, for `scale` times the losses' sum.
        """
        assert self.program.output_layer is not None
        losses = self.program.output_layer.losses(self.flow, self.rows, labels, scale)
        self._backward_through_steps()
        return losses

    def outputs(self) -> np.ndarray:
        """Returns the (rows, width) output."""
        if layer := self.program.output_layer:
            return layer.outputs(self.flow, self.rows)
        return self.flow.array(self.program.head).reshape(-1, self.program.shape[-1])[self.rows]

    def backward(self, d_outputs: np.ndarray) -> None:
        """Does the backward pass, given the gradient of what `outputs` returned."""
        if layer := self.program.output_layer:
            layer.backward(self.flow, d_outputs)
        else:
            d_head = self.flow.gradient(self.program.head)
            d_head.reshape(-1, self.program.shape[-1])[self.rows] += d_outputs
        self._backward_through_steps()

    def _backward_through_steps(self) -> None:
        if self.flow.learned:
            with _silently():
                for step in reversed(self.program.steps):
                    step.backward(self.flow)
        # No step has added to these, so they are not yet clear.
        for entry in list(self.flow.uncleared_rows):
            self.flow.gradient(entry)

    def gradient_of(self, name: str) -> np.ndarray | None:
        """Returns what the backward pass has sent to a learned variable, if anything."""
        entry = self.program.graph.variables[name], 0
        return self.flow.gradients.get(entry) if entry in self.flow.learned else None

    def touched_rows(self) -> dict[str, np.ndarray]:
        """Returns the rows that have a gradient, for each table that only lookups gave any."""
        nodes = self.program.graph.nodes
        return {nodes[number].name: rows for (number, _), rows in self.flow.touched.items()}
