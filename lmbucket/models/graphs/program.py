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
from lmbucket.models.graphs.graph import VARIABLE, ArraySpec, Entry, SymbolGraph
from lmbucket.models.graphs.numpy_steps import numpy_step
from lmbucket.models.graphs.padding import (
    KNOWN_OPERATORS,
    RowDependencies,
    WantedRows,
    rearrangement,
)
from lmbucket.models.graphs.segment import Segment
from lmbucket.models.graphs.swaps import SWAPS, Kernels, NotSwapped, OutputLayer, Recurrent

_NEVER_RANDOM = (KNOWN_OPERATORS | {VARIABLE}) - {"Dropout", "LeakyReLU"}
_OUTPUT_LAYER = -1  # its place among the operators that have kernels; the others count from 0


@dataclass(frozen=True)
class Swap:
    """A line of the report on a block: whether a kernel runs in place of one operator.

    If none does, `reason` says why. If one does, `reason` says why it must compute the padding too,
    and is empty if it need not.
    """

    operator: str
    parameter: str
    swapped: bool
    reason: str = ""

    def __str__(self) -> str:
        name = f"{self.operator} of {self.parameter}" if self.parameter else self.operator
        if not self.swapped:
            return f"{name}: stock, because {self.reason}"
        if self.reason:
            return f"{name}: kernels, padding included, because {self.reason}"
        return f"{name}: kernels"


def new_kernels(precision: Precision = "float32") -> Kernels:
    """Returns a maker of kernels that makes each once, so that all buckets share its buffers."""

    @cache
    def kernel(operator: int, layer: int, kernel_class: type, *arguments: Any) -> Any:
        # The first two only tell apart kernels that are otherwise alike.
        return kernel_class(*arguments, precision)

    return kernel


def require_products_on_kernels(swaps: Sequence[Swap], precision: Precision) -> None:
    """Refuses a precision that would go unheeded, since stock operators work in float32."""
    products = [swap for swap in swaps if swap.operator != "Embedding"]
    if precision != "float32" and not any(swap.swapped for swap in products):
        cause = products[0] if products else "it has no recurrent layer, and does not end in Dense"
        raise LmbucketError(
            f"precision {precision} is for products on the kernels, and this block has none there "
            f"({cause}); leave it out"
        )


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

        self._refusals: dict[int, str] = {}  # by node, why it is not swapped
        self._swapped = self._swap_body(kernels)
        self.output_layer: OutputLayer | None = None
        self._output_node: int | None = None
        # For each row of the output, its place before any reshapes that follow the output layer.
        self._source_rows = np.arange(math.prod(self.shape[:-1]))
        self._swap_output_layer(kernels)

        # The entries that the steps must make. The output layer comes after them, and is no step.
        ends = list(self.output_layer.inputs) if self.output_layer else [self.head]
        ends += self.state_heads
        live = graph.upstream(ends, self._inputs_of)
        self._learned = self._entries_with_gradients(learned)
        self.steps = self._schedule(live, ends)

        row_maps = {
            number: step.input_rows
            for number, step in self._swapped.items()
            if isinstance(step, Recurrent)
        }
        self._dependencies = RowDependencies(graph, self._shapes, graph.upstream(ends), row_maps)
        stock = {graph.nodes[number].op for number in live if number not in self._swapped}
        self.may_use_rng = not stock <= _NEVER_RANDOM

    def _inputs_of(self, number: int) -> Sequence[Entry]:
        """Returns what a node reads. A kernel may read other entries than its operator did."""
        return self._swapped.get(number, self.graph.nodes[number]).inputs

    def _require_float32(self, entries: Sequence[Entry]) -> None:
        if any(self._types[entry] != np.float32 for entry in entries):
            raise NotSwapped("its arrays are not float32")

    def _swap_body(self, kernels: Kernels) -> dict[int, Any]:
        """Returns, by node, a step on the kernels for each operator that can have one."""
        steps: dict[int, Any] = {}
        for number in self.graph.upstream(self.graph.heads):
            if step_class := SWAPS.get(self.graph.nodes[number].op):
                try:
                    step_kernels = partial(kernels, len(steps))
                    step = step_class(self.graph, number, self._shapes, step_kernels)
                    self._require_float32(step.float_inputs)
                    steps[number] = step
                except NotSwapped as reason:
                    self._refusals[number] = str(reason)
        return steps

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

        try:
            if uses[entry] > 1:
                raise NotSwapped("the logits are used twice")
            if node.op != "FullyConnected":
                raise NotSwapped(f"{node.op} comes between it and the loss")
            layer = OutputLayer(self.graph, entry[0], partial(kernels, _OUTPUT_LAYER))
            self._require_float32(layer.float_inputs)
        except NotSwapped as reason:
            dense = [number for number in live if nodes[number].op == "FullyConnected"]
            if dense:
                self._refusals[dense[-1]] = str(reason)
            return
        self.output_layer = layer
        self._output_node = entry[0]
        self._source_rows = np.argsort(output_rows.ravel())
        self._output_layer_rows = self._shapes[entry][:-1]

    def _entries_with_gradients(self, learned: Collection[str]) -> set[Entry]:
        """Returns the entries of floats that are made from the variables of these names."""
        variables = self.graph.variables
        numbers = {variables[name] for name in learned if name in variables}
        for number, node in enumerate(self.graph.nodes):
            if node.op != "BlockGrad" and any(source in numbers for source, _ in node.inputs):
                numbers.add(number)
        return {
            entry
            for entry, dtype in self._types.items()
            if entry[0] in numbers and dtype.kind == "f"
        }

    def _stages(self, live: list[int]) -> dict[int, int]:
        """Returns the earliest stage for each operator: even for a stock one, odd for a kernel."""
        stages: dict[int, int] = {}
        for number in live:
            if self.graph.nodes[number].op == VARIABLE:
                continue
            sources = [source for source, _ in self._inputs_of(number) if source in stages]
            stage = max((stages[source] for source in sources), default=0)
            is_for_kernels = stage % 2 == 1
            stages[number] = stage if is_for_kernels == (number in self._swapped) else stage + 1
        return stages

    def _schedule(self, live: list[int], ends: list[Entry]) -> list[Step]:
        """Returns the steps in order.

        A stage of stock operators is one segment, unless NumPy can run all of them.
        """
        stages = self._stages(live)
        steps: list[Step] = []
        for stage in sorted(set(stages.values())):
            members = [number for number in stages if stages[number] == stage]
            if stage % 2 == 1:
                steps += [self._swapped[number] for number in members]
                continue
            in_numpy = [
                numpy_step(self.graph.nodes[number], number, self._types) for number in members
            ]
            if all(in_numpy):
                steps += filter(None, in_numpy)
                continue
            read_later = set(ends)
            for number in stages:
                if stages[number] > stage:
                    read_later.update(self._inputs_of(number))
            outputs = sorted(entry for entry in read_later if stages.get(entry[0]) == stage)
            steps.append(Segment(self.graph, members, outputs, self._shapes, self._learned))
        return steps

    def _wanted_rows(self, rows: np.ndarray) -> dict[int, WantedRows]:
        """Returns the rows of each recurrent node that these rows of the output depend on."""
        if self.output_layer:
            features, *weights = self.output_layer.inputs
            mask = np.zeros(self._output_layer_rows, bool)
        else:
            features, weights = self.head, []
            mask = np.zeros(self.shape[:-1], bool)
        mask.flat[self._source_rows[rows]] = True
        keeps_rows = mask.shape == self._shapes[features][:-1]
        heads: list[tuple[Entry, WantedRows]] = [
            (features, mask if keeps_rows else "FullyConnected flattens it")
        ]
        heads += [(entry, "all of it is used") for entry in [*self.state_heads, *weights]]
        return self._dependencies.wanted_rows(heads)

    def report(self) -> list[Swap]:
        """Returns what became of each operator that has a kernel, in the graph's order."""
        reasons = dict.fromkeys(self._swapped, "")
        if self._output_node is not None:
            reasons[self._output_node] = ""
        for number, rows in self._wanted_rows(np.zeros(0, int)).items():
            reasons[number] = rows if isinstance(rows, str) else self._swapped[number].reason
        reasons |= self._refusals
        swaps = []
        for number, reason in sorted(reasons.items()):
            node = self.graph.nodes[number]
            parameter = self.graph.source_variable(node.inputs[1:2]) or ""
            swaps.append(Swap(node.op, parameter, number not in self._refusals, reason))
        return swaps

    def forward(
        self,
        given: Mapping[str, NDArray],
        rows: np.ndarray,
        ctx: mx.Context,
        seed: int | None = None,
        gradients: Mapping[str, np.ndarray] | None = None,
        uncleared_rows: Mapping[str, Any] | None = None,
        versions: Mapping[str, int] | None = None,
    ) -> "Pass":
        """Runs the steps for these `rows` of the output, as in training if there is a `seed`.

        The backward pass will add to `gradients`, which holds those of the learned variables.
        `uncleared_rows` gives the rows of each that hold an earlier step's values, to be cleared
        first. A parameter that is named in `versions` is packed once for each version.
        """
        variables = self.graph.variables
        values = {(number, 0): given[name] for name, number in variables.items()}
        flow = Flow(ctx, self._shapes, values, self._wanted_rows(rows), seed)
        for name, version in (versions or {}).items():
            if name in variables:
                flow.versions[variables[name], 0] = version
        if gradients is not None:
            flow.learned = self._learned
            for name, gradient in gradients.items():
                flow.gradients[variables[name], 0] = gradient
            for name, stale_rows in (uncleared_rows or {}).items():
                flow.uncleared_rows[variables[name], 0] = stale_rows
        for step in self.steps:
            step.forward(flow)
        return Pass(self, flow, self._source_rows[rows])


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
            for step in reversed(self.program.steps):
                step.backward(self.flow)
        # No step has added to these, so they are not yet clear.
        for entry in list(self.flow.uncleared_rows):
            self.flow.gradient(entry)

    def touched_rows(self) -> dict[str, np.ndarray]:
        """Returns the rows that have a gradient, for each table that only one lookup gave any."""
        nodes = self.program.graph.nodes
        return {nodes[number].name: rows for (number, _), rows in self.flow.touched.items()}
