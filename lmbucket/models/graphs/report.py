"""Says what became of a block's operators, and how much of its arithmetic the kernels do."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.graph import CELL_GATES, TRANSFORMER, Entry, Node, Shape, SymbolGraph
from lmbucket.models.graphs.indexing import RESHAPES

_MOVEMENTS = {*RESHAPES, "SwapAxis", "transpose", "BlockGrad", "_rnn_param_concat"}
_WITHOUT_PRODUCTS = ("Embedding", "LayerNorm", CELL_GATES)


@dataclass(frozen=True)
class Swap:
    """A line of the report on a block: whether a kernel runs in place of one operator or layer.

    If none does, `reason` says why. If one does, `reason` says why it must compute the padding too,
    and is empty if it need not. `work` is what `work_of` counts, over all its uses in one batch.
    """

    operator: str
    parameter: str
    swapped: bool
    reason: str = ""
    work: int = field(default=0, compare=False)

    @property
    def name(self) -> str:
        return f"{self.operator} of {self.parameter}" if self.parameter else self.operator

    def __str__(self) -> str:
        if not self.swapped:
            return f"{self.name}: stock, because {self.reason}"
        if self.reason:
            return f"{self.name}: kernels, padding included, because {self.reason}"
        return f"{self.name}: kernels"


def merged(swaps: Iterable[Swap]) -> list[Swap]:
    """Returns each line once, with the work of all its uses."""
    totals: Counter[Swap] = Counter()
    for swap in swaps:
        totals[swap] += swap.work
    return [replace(swap, work=work) for swap, work in totals.items()]


def parameter_of(graph: SymbolGraph, node: Node) -> str:
    """Returns the name of the operator's first parameter, which tells a user where it is."""
    if node.op == CELL_GATES:  # which has none, but whose last product does
        inputs = (graph.nodes[number] for number, _ in reversed(node.inputs))
        node = next(source for source in inputs if source.op == "FullyConnected")
    position = 2 if node.op == TRANSFORMER and node.setting("has_control") else 1
    return graph.source_variable(node.inputs[position : position + 1]) or ""


def work_of(node: Node, input_shapes: Sequence[Shape], output_shape: Shape) -> int:
    """Returns a matrix product's multiplications, padding included, or else the output's size."""
    size = math.prod(output_shape)
    if node.op in _MOVEMENTS:
        return 0
    if node.op in ("FullyConnected", "Convolution", "Deconvolution"):
        return size * math.prod(input_shapes[1][1:])
    if node.op in ("dot", "batch_dot"):
        return size * input_shapes[0][-2 if node.setting("transpose_a") else -1]
    if node.op == "RNN":
        return math.prod(input_shapes[0][:2]) * math.prod(input_shapes[1])
    if node.op == TRANSFORMER or node.subgraphs:  # every token meets every matrix
        matrices = [shape for shape in input_shapes[1:] if len(shape) == 2]
        return math.prod(output_shape[:-1]) * sum(map(math.prod, matrices))
    return size


def work_at(graph: SymbolGraph, number: int, shapes: Mapping[Entry, Shape]) -> int:
    node = graph.nodes[number]
    return work_of(node, [shapes[entry] for entry in node.inputs], shapes[number, 0])


def summary(swaps: Sequence[Swap], unfused_layers: Sequence[Swap] = ()) -> str:
    """Returns how much of the work is on the kernels, and what keeps the largest part off them.

    The `parameter` of each of `unfused_layers` is its path in the block. Such a layer runs an
    operator at a time, and is as large as the operators on its parameters.
    """
    total = sum(swap.work for swap in swaps)
    share = sum(swap.work for swap in swaps if swap.swapped) / max(total, 1)
    line = f"the kernels do {math.floor(1000 * share) / 10:g}% of the block's arithmetic"
    remaining = [swap for swap in merged(swaps) if not swap.swapped and swap.work]
    for layer in unfused_layers:
        prefix = f"{layer.parameter}." if layer.parameter else ""
        inside = [swap for swap in swaps if swap.parameter.startswith(prefix)]
        remaining.insert(0, replace(layer, work=sum(swap.work for swap in inside)))
    if not remaining:
        return line
    largest = max(remaining, key=lambda swap: swap.work)
    if largest in unfused_layers:
        return f"{line}; {largest.name} runs an operator at a time, because {largest.reason}"
    return f"{line}; the largest part left is {largest.name}, because {largest.reason}"


def require_products_on_kernels(swaps: Sequence[Swap], precision: Precision) -> None:
    """Refuses a precision that would go unheeded, since stock operators work in float32."""
    products = [swap for swap in swaps if swap.operator not in _WITHOUT_PRODUCTS]
    if precision != "float32" and not any(swap.swapped for swap in products):
        cause = products[0] if products else "it has no Dense, Conv1D or recurrent layer"
        raise LmbucketError(
            f"precision {precision} is for products on the kernels, and this block has none there "
            f"({cause}); leave it out"
        )
