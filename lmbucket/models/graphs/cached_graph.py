"""Stock operators as one cached graph of MXNet's."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import INLINED, SymbolGraph

# Settings with which an operator does in training what it does in prediction.
_AS_IN_PREDICTION = {
    "Dropout": {"p": "0"},
    "RNN": {"p": "0"},
    "BatchNorm": {"use_global_stats": "True"},
}


class CachedGraph:
    """It is called on an array for each of `input_names`.

    Max pooling notes its maxima only in training, and without them its gradient is arbitrary. So
    the first-run check, which takes gradients in prediction, runs a graph that pools in training.
    """

    def __init__(self, graph: SymbolGraph) -> None:
        self._graph = graph
        symbol = graph.symbol()
        self.input_names: list[str] = symbol.list_inputs()
        self._operator = mx.nd.CachedOp(symbol, INLINED)
        self._pools = any(node.op == "Pooling" for node in graph.nodes)

    def __call__(self, *arrays: NDArray) -> Any:
        if self._pools and Mode(None, has_gradients=True).holds():
            with mx.autograd.train_mode():
                return self._as_in_prediction(*arrays)
        return self._operator(*arrays)

    @cached_property
    def _as_in_prediction(self) -> mx.nd.CachedOp:
        nodes = [
            replace(node, attrs=node.attrs | _AS_IN_PREDICTION.get(node.op, {}))
            for node in self._graph.nodes
        ]
        return mx.nd.CachedOp(SymbolGraph(nodes, self._graph.heads).symbol(), INLINED)
