"""Decides which of a graph's operators run on the kernels, at one set of shapes."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.gradient_paths import differentiable_inputs
from lmbucket.models.graphs.graph import (
    CELL_GATES,
    OWN_OPERATORS,
    TRANSFORMER,
    VARIABLE,
    ArraySpec,
    Entry,
    SymbolGraph,
)
from lmbucket.models.graphs.numpy_steps import constant_value, numpy_step
from lmbucket.models.graphs.padding import rearrangement
from lmbucket.models.graphs.report import parameter_of
from lmbucket.models.graphs.schedule import stages_of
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


class Swapping:
    """`swapped` has a step for each of the `operators` that has a kernel, and `in_numpy` one for
    each that is cheap. They make the `ends`, and any `output_layer` comes after those.

    `learned` names the variables with gradients.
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
        self.shapes, self._types = graph.infer(given)
        self.shape = self.shapes[self.head]

        self.constants: dict[Entry, np.ndarray] = {}  # of operators that read no values
        for number, node in enumerate(graph.nodes):
            value = constant_value(node, self.shapes[number, 0], self._types[number, 0])
            if value is not None:
                self.constants[number, 0] = value
        self.learned = self._entries_with_gradients(learned)

        self.swapped: dict[int, Any] = {}
        self.refusals: dict[int, str] = {}  # by node, why it is not swapped
        self.output_layer: OutputLayer | None = None
        self.output_node: int | None = None
        self.why_not_fused = ""
        # For each row of the output, its place before any reshapes that follow the output layer.
        self.source_rows = np.arange(math.prod(self.shape[:-1]))
        self.output_rows = self.shape[:-1]  # the leading axes of what the output layer gives
        self._swap_output_layer(kernels)

        self.ends = list(self.output_layer.inputs) if self.output_layer else [self.head]
        self.ends += self.state_heads
        self._swap_body(kernels)
        self.operators = self.live_operators(self.ends)
        self.in_numpy = {
            number: numpy_step(graph.nodes[number], number, self.shapes, self._types)
            for number in self.operators
        }
        self._unswap_what_does_not_gain()

    def inputs_of(self, number: int) -> Sequence[Entry]:
        """Returns what a node reads. A kernel may read other entries than its operator did."""
        if (number, 0) in self.constants:
            return ()
        return self.swapped.get(number, self.graph.nodes[number]).inputs

    def live_operators(self, entries: Collection[Entry]) -> list[int]:
        """Returns, in order, the operators that must run to make these entries."""
        return [
            number
            for number in self.graph.upstream(entries, self.inputs_of)
            if self.graph.nodes[number].op != VARIABLE and (number, 0) not in self.constants
        ]

    def _require_float32(self, entries: Sequence[Entry]) -> None:
        if any(self._types[entry] != np.float32 for entry in entries):
            raise NotSwapped("its arrays are not float32")

    def _swap_body(self, kernels: Kernels) -> None:
        """Makes a step on the kernels for each operator that can have one."""
        uses: Counter[str] = Counter()
        for number in self.live_operators(self.ends):
            node = self.graph.nodes[number]
            if node.op not in SWAPPABLE:
                continue
            name = parameter_of(self.graph, node)
            uses[name] += 1
            try:
                site = Site(self.graph, number, self.shapes, kernels, (name, uses[name]))
                step = SWAPPABLE[node.op](site)
                self._require_float32(step.float_inputs)
                if isinstance(step, Transformer) and step.mask in self.learned:
                    raise NotSwapped("its mask needs a gradient")
                self.swapped[number] = step
            except NotSwapped as reason:
                if node.op in OWN_OPERATORS:  # for which MXNet has no operator
                    raise LmbucketError(str(reason)) from None
                self.refusals[number] = str(reason)

    def _unswap_what_does_not_gain(self) -> None:
        """Leaves single layers to MXNet, if they are small and would cut up its segments.

        Only the weights' sizes count, so that the few rows of a trial run as the whole batch does.
        """
        optional = [
            number
            for number, step in self.swapped.items()
            if isinstance(step, Dense | Convolution | LayerNorm)
        ]
        segments = self._count_segments(self.swapped)
        if not segments:
            return
        further_segments = segments - self._count_segments(self.swapped.keys() - optional)
        weights = sum(math.prod(self.shapes[self.swapped[n].inputs[1]]) for n in optional)
        if weights < further_segments * _WEIGHTS_A_SEGMENT:
            for number in optional:
                del self.swapped[number]
                self.refusals[number] = "it is too small to gain between stock operators"

    def _count_segments(self, swapped: Collection[int]) -> int:
        stages = stages_of(self.operators, self.inputs_of, swapped)
        return sum(stage[0] not in swapped and not self.runs_in_numpy(stage) for stage in stages)

    def runs_in_numpy(self, stage: Sequence[int]) -> bool:
        return all(self.in_numpy[number] for number in stage)

    def _swap_output_layer(self, kernels: Kernels) -> None:
        """Sets `output_layer`, if only reshapes come between a FullyConnected and the output."""
        nodes = self.graph.nodes
        live = self.graph.upstream(self.graph.heads)
        uses = Counter(self.graph.heads)
        uses.update(entry for number in live for entry in nodes[number].inputs)

        entry = self.head
        output_rows = self.source_rows.reshape(self.shape[:-1])  # where each row of `entry` goes
        node = nodes[entry[0]]
        while node.inputs and uses[entry] == 1:
            row_map = rearrangement(node, self.shapes[node.inputs[0]], self.shapes[entry])
            if row_map is None:
                break
            output_rows = row_map(output_rows)
            entry = node.inputs[0]
            node = nodes[entry[0]]

        if uses[entry] > 1:
            self.why_not_fused = "the logits are used twice"
        elif node.op != "FullyConnected":
            self.why_not_fused = f"{node.op} comes between the last Dense and the loss"
        elif any(self._types[source] != np.float32 for source in node.inputs):
            self.why_not_fused = "its arrays are not float32"
        if self.why_not_fused:
            return
        self.output_layer = OutputLayer(
            Site(self.graph, entry[0], self.shapes, kernels, OutputLayer)
        )
        self.output_node = entry[0]
        self.source_rows = np.argsort(output_rows.ravel())
        self.output_rows = self.shapes[entry][:-1]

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
