"""The operators between two kernels, as one cached graph of MXNet's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.cached_graph import CachedGraph
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.gradient_paths import with_stops_before
from lmbucket.models.graphs.graph import VARIABLE, Entry, Node, Shape, SymbolGraph, append_node

_WITH_BIAS = ("FullyConnected", "Convolution", "Deconvolution")


def _cut_out(
    graph: SymbolGraph,
    members: Sequence[int],
    outputs: Sequence[Entry],
    shapes: Mapping[Entry, Shape],
    learned: Collection[Entry],
    unreached: Collection[int],
) -> tuple[CachedGraph, list[Entry]]:
    """Returns a cached graph of the `members` alone, and the entry for each of its inputs."""
    inside = set(members)
    needed = {
        entry
        for number in members
        for entry in graph.nodes[number].inputs
        if entry[0] not in inside
    }
    # A cached graph needs an input, so one of constants alone passes any variable through.
    spare = [] if needed else [(min(graph.variables.values()), 0)]
    outside = {f"{number}.{output}": (number, output) for number, output in [*needed, *spare]}
    nodes: list[Node] = []
    variables = {entry: append_node(nodes, Node(VARIABLE, name)) for name, entry in outside.items()}
    new_numbers = {number: new_number for new_number, number in enumerate(members, len(nodes))}

    def renumbered(entry: Entry) -> Entry:
        return variables[entry] if entry in variables else (new_numbers[entry[0]], entry[1])

    for number in members:
        node = graph.nodes[number].with_inferred_shape(shapes, number)
        nodes.append(replace(node, inputs=tuple(map(renumbered, node.inputs))))
    heads: list[Entry] = []
    for entry in [*outputs, *spare]:
        head = renumbered(entry)
        if entry not in learned or entry in spare:  # its operator may have no gradient
            head = append_node(nodes, Node("BlockGrad", f"head_{len(heads)}", inputs=(head,)))
        heads.append(head)
    stopped = {new_numbers[number] for number in members if number in unreached}
    cached = CachedGraph(with_stops_before(SymbolGraph(nodes, heads), stopped))
    return cached, [outside[name] for name in cached.input_names]


class Segment:
    """A step that runs the nodes in `members`, and gives later steps their `outputs`.

    `unreached` holds the graph's `unreached_operators`.
    """

    def __init__(
        self,
        graph: SymbolGraph,
        members: Sequence[int],
        outputs: Sequence[Entry],
        shapes: Mapping[Entry, Shape],
        learned: Collection[Entry],
        unreached: Collection[int],
    ) -> None:
        self._operator, self.inputs = _cut_out(graph, members, outputs, shapes, learned, unreached)
        self._outputs = outputs
        # MKLDNN gives a bias its gradient only if the weight beside it gets one too.
        layers = (graph.nodes[number] for number in members)
        weights = [
            node.inputs[1]
            for node in layers
            if node.op in _WITH_BIAS and any(bias in learned for bias in node.inputs[2:])
        ]
        sources = set(graph.upstream(weights))
        self._beside_biases = {entry for entry in self.inputs if entry[0] in sources}

    def forward(self, flow: Flow) -> None:
        # Aliases, so that the parameters keep their own places in autograd.
        arrays = {entry: flow.ndarray(entry).detach() for entry in self.inputs}
        input_gradients: dict[Entry, NDArray] = {}
        for entry, array in arrays.items():
            if entry in flow.learned:
                array.attach_grad()
                input_gradients[entry] = array.grad
            elif flow.learned and entry in self._beside_biases:
                array.attach_grad()
        with flow.mode.scope(), flow.ctx:
            outputs = self._operator(*arrays.values())
        if isinstance(outputs, mx.nd.NDArray):
            outputs = [outputs]
        flow.values.update(zip(self._outputs, outputs, strict=False))
        flow.saved[self] = input_gradients, list(outputs)

    def backward(self, flow: Flow) -> None:
        with_gradients = [
            entry for entry in self._outputs if entry in flow.gradients and entry in flow.learned
        ]
        if not with_gradients:
            return
        input_gradients, outputs = flow.saved.pop(self)
        heads = [outputs[self._outputs.index(entry)] for entry in with_gradients]
        head_gradients = [
            to_ndarray(flow.gradients[entry].astype(head.dtype, copy=False), flow.ctx)
            for entry, head in zip(with_gradients, heads, strict=True)
        ]
        flow.mode.backward(heads, head_gradients)
        for entry, gradient in input_gradients.items():
            flow.add(entry, numpy_view(gradient, awaits_readers=False))
