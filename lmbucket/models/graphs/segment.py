"""The operators between two kernels, as one cached graph of MXNet's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.gradient_paths import unreached_operators, with_stops_before
from lmbucket.models.graphs.graph import INLINED, VARIABLE, Entry, Node, Shape, SymbolGraph

_WITH_BIAS = ("FullyConnected", "Convolution", "Deconvolution")


class Segment:
    def __init__(
        self,
        graph: SymbolGraph,
        members: Sequence[int],
        outputs: Sequence[Entry],
        shapes: Mapping[Entry, Shape],
        learned: Collection[Entry],
    ) -> None:
        own = set(members)
        needed = {entry for n in members for entry in graph.nodes[n].inputs if entry[0] not in own}
        # A cached graph needs an input, so one of constants alone passes any variable through.
        spare = [] if needed else [(min(graph.variables.values()), 0)]
        outside = {f"{number}.{output}": (number, output) for number, output in [*needed, *spare]}
        nodes = [Node(VARIABLE, name) for name in outside]
        places = {entry: (place, 0) for place, entry in enumerate(outside.values())}
        numbers = {number: place for place, number in enumerate(members, len(nodes))}

        def moved(entry: Entry) -> Entry:
            return places.get(entry) or (numbers[entry[0]], entry[1])

        for number in members:
            node = graph.nodes[number]
            if not node.inputs and "shape" in node.attrs:  # a 0 in it may be told only elsewhere
                node = replace(node, attrs=node.attrs | {"shape": str(shapes[number, 0])})
            nodes.append(replace(node, inputs=tuple(map(moved, node.inputs))))
        heads: list[Entry] = []
        for entry in [*outputs, *spare]:
            if entry not in learned or entry in spare:  # its operator may have no gradient
                nodes.append(Node("BlockGrad", f"head_{len(heads)}", inputs=(moved(entry),)))
                heads.append((len(nodes) - 1, 0))
            else:
                heads.append(moved(entry))
        unreached = {numbers[number] for number in unreached_operators(graph) & own}
        symbol = with_stops_before(SymbolGraph(nodes, heads), unreached).symbol()
        self.inputs, self._outputs = [outside[name] for name in symbol.list_inputs()], outputs
        # MKLDNN gives a bias its gradient only if the weight beside it gets one too.
        layers = (graph.nodes[number] for number in members)
        weights = [
            node.inputs[1]
            for node in layers
            if node.op in _WITH_BIAS and any(bias in learned for bias in node.inputs[2:])
        ]
        sources = set(graph.upstream(weights))
        self._beside_biases = {entry for entry in self.inputs if entry[0] in sources}
        self._operator = mx.nd.CachedOp(symbol, INLINED)

    def forward(self, flow: Flow) -> None:
        # Aliases, so that the parameters keep their own places in autograd.
        arrays = {entry: flow.ndarray(entry).detach() for entry in self.inputs}
        self._sums: dict[Entry, NDArray] = {}
        for entry, array in arrays.items():
            if entry in flow.learned:
                array.attach_grad()
                self._sums[entry] = array.grad
            elif flow.learned and entry in self._beside_biases:
                array.attach_grad()
        with flow.mode.scope(), flow.ctx:
            found = self._operator(*arrays.values())
        found = [found] if isinstance(found, mx.nd.NDArray) else found
        flow.values.update(zip(self._outputs, found, strict=False))

    def backward(self, flow: Flow) -> None:
        pulled = [e for e in self._outputs if e in flow.gradients and e in flow.learned]
        if pulled:
            heads = [flow.values[entry] for entry in pulled]
            pulls = [
                to_ndarray(flow.gradients[entry].astype(head.dtype, copy=False), flow.ctx)
                for entry, head in zip(pulled, heads, strict=True)
            ]
            flow.mode.backward(heads, pulls)
            for entry, gradient in self._sums.items():
                flow.add(entry, numpy_view(gradient, awaits_readers=False))
