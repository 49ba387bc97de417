"""A graph at one set of shapes, cut into kernels and the stock operators between them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.flow import Flow, Step
from lmbucket.models.graphs.gradient_paths import differentiable_inputs, unreached_operators
from lmbucket.models.graphs.graph import (
    CELL_GATES,
    OWN_OPERATORS,
    TRANSFORMER,
    VARIABLE,
    ArraySpec,
    Entry,
    SymbolGraph,
)
from lmbucket.models.graphs.kept import Kept
from lmbucket.models.graphs.numpy_steps import constant_value, numpy_step
from lmbucket.models.graphs.padding import KNOWN_OPERATORS, RowDependencies, rearrangement
from lmbucket.models.graphs.report import Swap, merged, parameter_of, work_at
from lmbucket.models.graphs.schedule import stages_of
from lmbucket.models.graphs.segment import Segment
from lmbucket.models.graphs.swaps.cell_gates import CellGates
from lmbucket.models.graphs.swaps.convolution import Convolution
from lmbucket.models.graphs.swaps.dense import Dense
from lmbucket.models.graphs.swaps.embedding import Embedding
from lmbucket.models.graphs.swaps.layer_norm import LayerNorm
from lmbucket.models.graphs.swaps.output_layer import OutputLayer
from lmbucket.models.graphs.swaps.recurrent import Recurrent
from lmbucket.models.graphs.swaps.site import Kernels, NotSwapped, Site
from lmbucket.models.graphs.swaps.transformer import Transformer

SWAPPABLE: dict[str, Any] = {
    "Embedding": Embedding,
    "RNN": Recurrent,
    TRANSFORMER: Transformer,
    CELL_GATES: CellGates,
    "FullyConnected": Dense,
    "Convolution": Convolution,
    "LayerNorm": LayerNorm,
}
# Each further segment costs about what the kernels gain on layers with so many weights.
_WEIGHTS_A_SEGMENT = 16384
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
        self._shapes, self._types = graph.infer(given)
        self.shape = self._shapes[self.head]

        self._constants: dict[Entry, np.ndarray] = {}  # of operators that read no values
        for number, node in enumerate(graph.nodes):
            value = constant_value(node, self._shapes[number, 0], self._types[number, 0])
            if value is not None:
                self._constants[number, 0] = value
        self._learned = self._entries_with_gradients(learned)

        self._swapped: dict[int, Any] = {}
        self._refusals: dict[int, str] = {}  # by node, why it is not swapped
        self.output_layer: OutputLayer | None = None
        self._output_node: int | None = None
        self._why_not_fused = ""
        # For each row of the output, its place before any reshapes that follow the output layer.
        self._source_rows = np.arange(math.prod(self.shape[:-1]))
        self._swap_output_layer(kernels)

        # The entries that the steps must make. The output layer comes after them, and is no step.
        self._ends = list(self.output_layer.inputs) if self.output_layer else [self.head]
        self._ends += self.state_heads
        self._swap_body(kernels)
        self._operators = self._live_operators(self._ends)
        self._in_numpy = {
            number: numpy_step(graph.nodes[number], number, self._shapes, self._types)
            for number in self._operators
        }
        self._unswap_what_does_not_gain()
        self._dependencies = self._row_dependencies()

        # Which rows are wanted can depend on lengths and masks, so those are made first.
        early = self._live_operators(self._dependencies.controls)
        late = sorted(set(self._operators) - set(early))
        self.has_segments = self.may_use_rng = False
        self._early_steps = self._schedule(early)
        self._late_steps = self._schedule(late)
        self.steps = self._early_steps + self._late_steps

    def _inputs_of(self, number: int) -> Sequence[Entry]:
        """Returns what a node reads. A kernel may read other entries than its operator did."""
        if (number, 0) in self._constants:
            return ()
        return self._swapped.get(number, self.graph.nodes[number]).inputs

    def _live_operators(self, entries: Collection[Entry]) -> list[int]:
        """Returns, in order, the operators that must run to make these entries."""
        return [
            number
            for number in self.graph.upstream(entries, self._inputs_of)
            if self.graph.nodes[number].op != VARIABLE and (number, 0) not in self._constants
        ]

    def _require_float32(self, entries: Sequence[Entry]) -> None:
        if any(self._types[entry] != np.float32 for entry in entries):
            raise NotSwapped("its arrays are not float32")

    def _swap_body(self, kernels: Kernels) -> None:
        """Makes a step on the kernels for each operator that can have one."""
        uses: Counter[str] = Counter()
        for number in self._live_operators(self._ends):
            node = self.graph.nodes[number]
            if node.op not in SWAPPABLE:
                continue
            name = parameter_of(self.graph, node)
            uses[name] += 1
            try:
                site = Site(self.graph, number, self._shapes, kernels, (name, uses[name]))
                step = SWAPPABLE[node.op](site)
                self._require_float32(step.float_inputs)
                if isinstance(step, Transformer) and step.mask in self._learned:
                    raise NotSwapped("its mask needs a gradient")
                self._swapped[number] = step
            except NotSwapped as reason:
                if node.op in OWN_OPERATORS:  # for which MXNet has no operator
                    raise LmbucketError(str(reason)) from None
                self._refusals[number] = str(reason)

    def _unswap_what_does_not_gain(self) -> None:
        """Leaves single layers to MXNet, if they are small and would cut up its segments.

        Only the weights' sizes count, so that the few rows of a trial run as the whole batch does.
        """
        optional = [
            number
            for number, step in self._swapped.items()
            if isinstance(step, Dense | Convolution | LayerNorm)
        ]
        segments = self._count_segments(self._swapped)
        if not segments:
            return
        further_segments = segments - self._count_segments(self._swapped.keys() - optional)
        weights = sum(math.prod(self._shapes[self._swapped[n].inputs[1]]) for n in optional)
        if weights < further_segments * _WEIGHTS_A_SEGMENT:
            for number in optional:
                del self._swapped[number]
                self._refusals[number] = "it is too small to gain between stock operators"

    def _count_segments(self, swapped: Collection[int]) -> int:
        stages = stages_of(self._operators, self._inputs_of, swapped)
        return sum(stage[0] not in swapped and not self._runs_in_numpy(stage) for stage in stages)

    def _runs_in_numpy(self, stage: Sequence[int]) -> bool:
        return all(self._in_numpy[number] for number in stage)

    def _swap_output_layer(self, kernels: Kernels) -> None:
        """Sets `output_layer`, if only reshapes come between a FullyConnected and the output."""
        nodes = self.graph.nodes
        live = self.graph.upstream(self.graph.heads)
        uses = Counter(self.graph.heads)
        uses.update(entry for number in live for entry in nodes[number].inputs)

        entry = self.head
        output_rows = self._source_rows.reshape(self.shape[:-1])  # where each row of `entry` goes
        node = nodes[entry[0]]
        while node.inputs and uses[entry] == 1:
            row_map = rearrangement(node, self._shapes[node.inputs[0]], self._shapes[entry])
            if row_map is None:
                break
            output_rows = row_map(output_rows)
            entry = node.inputs[0]
            node = nodes[entry[0]]

        if uses[entry] > 1:
            self._why_not_fused = "the logits are used twice"
        elif node.op != "FullyConnected":
            self._why_not_fused = f"{node.op} comes between the last Dense and the loss"
        elif any(self._types[source] != np.float32 for source in node.inputs):
            self._why_not_fused = "its arrays are not float32"
        if self._why_not_fused:
            return
        layer = OutputLayer(Site(self.graph, entry[0], self._shapes, kernels, OutputLayer))
        self.output_layer = layer
        self._output_node = entry[0]
        self._source_rows = np.argsort(output_rows.ravel())
        self._output_layer_rows = self._shapes[entry][:-1]

    def _entries_with_gradients(self, learned: Collection[str]) -> set[Entry]:
        """Returns the entries of floats that are made from the variables of these names."""
        variables = self.graph.variables
        numbers = {variables[name] for name in learned if name in variables}
        for number, node in enumerate(self.graph.nodes):
            if any(source in numbers for source, _ in differentiable_inputs(node)):
                numbers.add(number)
        return {
            entry
            for entry, dtype in self._types.items()
            if entry[0] in numbers and dtype.kind == "f"
        }

    def _row_dependencies(self) -> RowDependencies:
        features, *others = self._ends
        whole = dict.fromkeys(others, "all of it is used")
        if self.output_layer and self._output_layer_rows != self._shapes[features][:-1]:
            whole[features] = "FullyConnected flattens it"
        mixing = {
            number: step
            for number, step in self._swapped.items()
            if isinstance(step, Recurrent | Transformer)
        }
        dense = [number for number, step in self._swapped.items() if isinstance(step, Dense)]
        graph = SymbolGraph(self.graph.nodes, self._ends)
        live = graph.upstream(self._ends, self._inputs_of)
        skipping = {*mixing, *dense}
        return RowDependencies(graph, self._shapes, live, self._inputs_of, skipping, mixing, whole)

    def _schedule(self, operators: Sequence[int]) -> list[Step]:
        """Returns the steps for these operators, in order.

        A stage of stock operators is one segment, unless NumPy can run all of them.
        """
        steps: list[Any] = []
        for stage in stages_of(operators, self._inputs_of, self._swapped):
            if stage[0] in self._swapped:
                steps += [self._swapped[number] for number in stage]
            elif self._runs_in_numpy(stage):
                steps += [self._in_numpy[number] for number in stage]
            else:
                steps.append(self._segment(stage))
        return steps

    def _segment(self, members: Sequence[int]) -> Segment:
        inside = set(members)
        self.has_segments = True
        outputs = sorted(
            entry
            for entry, readers in self._readers.items()
            if entry[0] in inside and not readers <= inside
        )
        self.may_use_rng |= any(
            self.graph.nodes[number].op not in _NEVER_RANDOM for number in inside
        )
        return Segment(self.graph, members, outputs, self._shapes, self._learned, self._unreached)

    @cached_property
    def _readers(self) -> dict[Entry, set[int | None]]:
        """The operators that read each entry. None stands for whatever comes after the steps."""
        readers: dict[Entry, set[int | None]] = defaultdict(set)
        for entry in self._ends:
            readers[entry].add(None)
        for number in self._operators:
            for entry in self._inputs_of(number):
                readers[entry].add(number)
        return readers

    @cached_property
    def _unreached(self) -> set[int]:
        return unreached_operators(self.graph)

    def report(self) -> list[Swap]:
        """Returns what became of each operator that has a kernel, in the graph's order."""
        numbers = sorted(
            number for number in self._operators if self.graph.nodes[number].op in SWAPPABLE
        )
        if self._output_node is not None:
            numbers.append(self._output_node)
        swaps = merged(map(self._line_for, numbers))
        if self._why_not_fused and any(swap.operator == "FullyConnected" for swap in swaps):
            work = math.prod(self.shape)
            swaps.append(
                Swap("the softmax", "", swapped=False, reason=self._why_not_fused, work=work)
            )
        return swaps

    def without_kernels(self) -> list[Swap]:
        """Returns a line for each kind of operator in the graph that has no kernel."""
        nodes = self.graph.nodes
        lines = []
        for number in self._operators:
            if nodes[number].op not in SWAPPABLE:
                line = Swap(nodes[number].op, "", swapped=False, reason="it has no kernel")
                lines.append(replace(line, work=work_at(self.graph, number, self._shapes)))
        return merged(lines)

    def _line_for(self, number: int) -> Swap:
        node, step = self.graph.nodes[number], self._swapped.get(number)
        reason = self._refusals.get(number, "")
        if isinstance(step, Recurrent | Transformer) and not step.control:
            reason = self._dependencies.reasons.get((number, 0), step.reason)
        work = work_at(self.graph, number, self._shapes)
        return Swap(
            node.op, parameter_of(self.graph, node), number not in self._refusals, reason, work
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
        flow = Flow(ctx, self._shapes, values | self._constants, seed, kept=kept)
        for name, version in (versions or {}).items():
            if name in variables:
                flow.versions[variables[name], 0] = version
        if gradients is not None:
            flow.learned = self._learned
            for name, gradient in gradients.items():
                flow.gradients[variables[name], 0] = gradient
            for name, stale_rows in (uncleared_rows or {}).items():
                flow.uncleared_rows[variables[name], 0] = stale_rows
        rows = self._source_rows[rows]
        wanted = np.zeros(self._output_layer_rows if self.output_layer else self.shape[:-1], bool)
        wanted.flat[rows] = True
        with _silently():
            for step in self._early_steps:
                step.forward(flow)
            flow.wanted = self._dependencies.wanted_rows(self._ends[0], wanted, flow)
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
