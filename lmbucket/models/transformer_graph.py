"""The parts of an ONNX graph that all Transformers share."""

from collections.abc import Sequence

import numpy as np

from lmbucket.models.onnx_graph import Graph
from lmbucket.models.weights import Arrays

ACTIVATIONS = ("gelu", "approx_gelu", "relu")


def activate(graph: Graph, flow: str, activation: str) -> str:
    if activation == "relu":
        return graph.op("Relu", flow)
    if activation == "gelu":
        gate = graph.op("Erf", graph.op("Mul", flow, np.float32(0.5**0.5)))
    else:
        cubic = graph.op("Mul", graph.op("Pow", flow, np.float32(3)), np.float32(0.044715))
        slope = np.float32((2 / np.pi) ** 0.5)
        gate = graph.op("Tanh", graph.op("Mul", graph.op("Add", flow, cubic), slope))
    half = graph.op("Mul", flow, np.float32(0.5))
    return graph.op("Mul", half, graph.op("Add", gate, np.float32(1)))


def normalize(graph: Graph, flow: str, weights: Arrays, at: str, epsilon: float) -> str:
    scale, shift = weights[f"{at}gamma"], weights[f"{at}beta"]
    return graph.op("LayerNormalization", flow, scale, shift, epsilon=epsilon)


def attend(graph: Graph, inputs: Sequence[str], bias: str, heads: int, units: int) -> str:
    """From (batch, time, units) queries, keys and values. `bias` hides what may not be seen."""
    queries, keys, values = (
        graph.op("Transpose", graph.op("Reshape", own, [0, 0, heads, -1]), perm=order)
        for own, order in zip(inputs, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scaled = graph.op("Mul", graph.op("MatMul", queries, keys), np.float32((heads / units) ** 0.5))
    mixed = graph.op("MatMul", graph.op("Softmax", graph.op("Add", scaled, bias), axis=-1), values)
    return graph.op("Reshape", graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
