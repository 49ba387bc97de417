"""Each architecture as an ONNX graph with free length and batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from lmbucket.backend import mx
from lmbucket.inference.onnx_graph import FLOAT, INT64, Graph
from lmbucket.models.weights import get_weights, named_parameters
from lmbucket.models.zoo.params import to_gluonnlp

Weights = Mapping[str, np.ndarray]
# For each of ONNX's gates, its place among MXNet's.
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}


def onnx_model(block: mx.gluon.Block) -> onnx.ModelProto:
    graph = Graph(block.kind)
    if block.kind == "bert":
        _bert(graph, block.config, to_gluonnlp(block))
    else:
        _language_model(graph, block)
    return graph.model()


def _language_model(graph: Graph, block: mx.gluon.Block) -> None:
    widths = block.state_widths
    ids = graph.input("ids", ["time", "batch"], INT64)
    states = [graph.input(f"state_{n}", ["batch", width]) for n, width in enumerate(widths)]
    embedding = graph.constant(get_weights(block.embedding)["weight"])
    flow, after, each = graph.op("Gather", embedding, ids), [], len(states) // len(block.layers)
    for depth, layer in enumerate(block.layers):
        weights, own = get_weights(layer), states[depth * each : (depth + 1) * each]
        if block.kind == "big_rnn":
            flow, own = _projected_layer(graph, f"layer{depth}", weights, flow, own)
        else:
            flow, own = _layer(graph, getattr(block.config, "cell", "lstm"), weights, flow, own)
        after += own
    if "projection.weight" in named_parameters(block):
        flow = graph.op("MatMul", flow, get_weights(block.projection)["weight"].T)
    decoder = get_weights(block.decoder)
    tied = block.decoder.weight is block.embedding.weight
    logits = _decode(graph, flow, embedding if tied else decoder["weight"], decoder["bias"])
    graph.output("logits", logits, ["time", "batch", block.config.vocab_size])
    for number, (state, width) in enumerate(zip(after, widths, strict=True)):
        graph.output(f"next_state_{number}", state, ["batch", width])


def _decode(graph: Graph, flow: str, weight: str | np.ndarray, bias: np.ndarray) -> str:
    # Transposed in the graph, so that a tied matrix is stored once.
    return graph.op("Add", graph.op("MatMul", flow, graph.op("Transpose", weight)), bias)


def _layer(
    graph: Graph, cell: str, weights: Weights, flow: str, states: list[str]
) -> tuple[str, list[str]]:
    def reordered(name: str) -> np.ndarray:
        gates = np.split(weights[f"l0_{name}"], len(_GATE_ORDER[cell]))
        return np.concatenate([gates[place] for place in _GATE_ORDER[cell]])[None]

    outputs, *after = graph.ops(
        cell.upper(),
        1 + len(states),
        flow,
        reordered("i2h_weight"),
        reordered("h2h_weight"),
        np.concatenate([reordered("i2h_bias"), reordered("h2h_bias")], axis=1),
        "",  # every row has the whole length
        *[graph.op("Unsqueeze", state, [0]) for state in states],
        hidden_size=weights["l0_h2h_weight"].shape[1],
        **({"linear_before_reset": 1} if cell == "gru" else {}),
    )
    return graph.op("Squeeze", outputs, [1]), [graph.op("Squeeze", state, [0]) for state in after]


def _projected_layer(
    graph: Graph, name: str, weights: Weights, flow: str, states: list[str]
) -> tuple[str, list[str]]:
    """ONNX's LSTM has no projection, so the cell is the body of a Scan."""
    width, hidden = weights["h2r_weight"].shape
    step = Graph(name)
    output = step.input(f"{name}/output", ["batch", width])
    cell = step.input(f"{name}/cell", ["batch", hidden])
    incoming = step.input(f"{name}/incoming", ["batch", 4 * hidden])
    gates = step.op("Add", incoming, step.dense(output, weights, "h2h_"))
    admit, keep, candidate, show = step.ops("Split", 4, gates, axis=1)
    kept = step.op("Mul", step.op("Sigmoid", keep), cell)
    cell = step.op(
        "Add", kept, step.op("Mul", step.op("Sigmoid", admit), step.op("Tanh", candidate))
    )
    shown = step.op("Mul", step.op("Sigmoid", show), step.op("Tanh", cell))
    output = step.op("MatMul", shown, weights["h2r_weight"].T)
    step.output(f"{name}/next_output", output, ["batch", width])
    step.output(f"{name}/next_cell", cell, ["batch", hidden])
    step.output(f"{name}/flow", output, ["batch", width])
    incoming = graph.dense(flow, weights, "i2h_")
    *after, flow = graph.ops("Scan", 3, *states, incoming, body=step.finish(), num_scan_inputs=1)
    return flow, after


def _activate(graph: Graph, flow: str, activation: str) -> str:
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


def _attend(graph: Graph, flow: str, bias: str, config: Any, weights: Weights, at: str) -> str:
    def heads(part: str, order: list[int]) -> str:
        projected = graph.dense(flow, weights, f"{at}attention_cell.proj_{part}.")
        split = graph.op("Reshape", projected, [0, 0, config.heads, -1])
        return graph.op("Transpose", split, perm=order)

    products = graph.op("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scaled = graph.op("Mul", products, np.float32((config.units / config.heads) ** -0.5))
    attention = graph.op("Softmax", graph.op("Add", scaled, bias), axis=-1)
    mixed = graph.op("MatMul", attention, heads("value", [0, 2, 1, 3]))
    joined = graph.op("Reshape", graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
    return graph.dense(joined, weights, f"{at}proj.")


def _bert(graph: Graph, config: Any, weights: Weights) -> None:
    def normalize(flow: str, at: str) -> str:
        scale, shift = weights[f"{at}gamma"], weights[f"{at}beta"]
        return graph.op("LayerNormalization", flow, scale, shift, epsilon=config.layer_norm_eps)

    ids = graph.input("ids", ["batch", "time"], INT64)
    embedding = graph.constant(weights["word_embed.0.weight"])
    flow = graph.op("Gather", embedding, ids)
    if not config.roberta:
        segments = graph.input("segments", ["batch", "time"], INT64)
        typed = graph.op("Gather", weights["token_type_embed.0.weight"], segments)
        flow = graph.op("Add", flow, typed)
    lengths = graph.op("Reshape", graph.input("lengths", ["batch"], INT64), [-1, 1, 1, 1])
    places = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", ids), 1), 1)
    padding = graph.op("Cast", graph.op("GreaterOrEqual", places, lengths), to=FLOAT)
    bias = graph.op("Mul", padding, np.float32(-1e18))
    flow = graph.op("Add", flow, graph.op("Gather", weights["encoder.position_weight"], places))
    flow = normalize(flow, "encoder.layer_norm.")
    for depth in range(config.layers):
        at = f"encoder.transformer_cells.{depth}."
        attended = _attend(graph, flow, bias, config, weights, at)
        flow = normalize(graph.op("Add", flow, attended), f"{at}layer_norm.")
        inner = _activate(graph, graph.dense(flow, weights, f"{at}ffn.ffn_1."), config.activation)
        fed = graph.dense(inner, weights, f"{at}ffn.ffn_2.")
        flow = normalize(graph.op("Add", flow, fed), f"{at}ffn.layer_norm.")
    flow = normalize(
        _activate(graph, graph.dense(flow, weights, "decoder.0."), "gelu"), "decoder.2."
    )
    logits = _decode(graph, flow, embedding, weights["decoder.3.bias"])
    graph.output("logits", logits, ["batch", "time", config.vocab_size])
