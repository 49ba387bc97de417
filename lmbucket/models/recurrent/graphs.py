"""Recurrent models as graphs to export, with free length and batch."""

from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.recurrent import PROJECTION
from lmbucket.models.onnx_graph import INT64, Graph
from lmbucket.models.recurrent.stack import Stack, states_by_layer
from lmbucket.models.weights import Arrays, weights_of

# For each of ONNX's gates, its place among MXNet's.
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0], "rnn_relu": [0]}
_ATTRIBUTES: dict[str, Any] = {
    "gru": {"linear_before_reset": 1},
    "rnn_relu": {"activations": ["Relu"]},
}


def recurrent_symbol(block: Any, stack: Stack) -> tuple[list[str], mx.sym.Symbol]:
    inputs = ["ids", *(f"state_{number}" for number in range(len(block.state_widths)))]
    ids, *states = map(mx.sym.var, inputs)
    first_states = states_by_layer(states, len(stack.layers))
    hidden = block.embedding(ids)
    last_states = []
    for depth, layer in enumerate(block.layers):
        if PROJECTION in stack.layers[depth]:  # a cell, so the loop has to be in the graph
            name = f"layer{depth}"
            hidden, states = mx.sym.contrib.foreach(layer, hidden, first_states[depth], name=name)
            last_states += states
        else:
            hidden, states = layer(hidden, [state.expand_dims(0) for state in first_states[depth]])
            last_states += [state.squeeze(axis=0) for state in states]
    if stack.projection is not None:
        hidden = block.projection(hidden)
    return inputs, mx.sym.Group([block.decoder(hidden), *last_states])


def build_recurrent(graph: Graph, block: Any, stack: Stack) -> None:
    read, widths = weights_of(block).read, block.state_widths
    ids = graph.input("ids", ["time", "batch"], INT64)
    states = [graph.input(f"state_{n}", ["batch", width]) for n, width in enumerate(widths)]
    first_states = states_by_layer(states, len(stack.layers))
    embedding = graph.constant(read(block.embedding.weight))
    hidden = graph.op("Gather", embedding, ids)
    last_states = []
    for depth, layer in enumerate(stack.layers):
        weights = {name: read(parameter) for name, parameter in layer.items()}
        if PROJECTION in weights:
            name = f"layer{depth}"
            hidden, states = _projected_layer(graph, name, weights, hidden, first_states[depth])
        else:
            hidden, states = _layer(graph, stack.cell, weights, hidden, first_states[depth])
        last_states += states
    if stack.projection is not None:
        hidden = graph.op("MatMul", hidden, read(stack.projection).T)
    is_tied = block.decoder.weight is block.embedding.weight
    decoder_weight = embedding if is_tied else read(block.decoder.weight)
    logits = graph.decode(hidden, decoder_weight, read(block.decoder.bias))
    graph.output("logits", logits, ["time", "batch", block.config.vocab_size])
    for number, (state, width) in enumerate(zip(last_states, widths, strict=True)):
        graph.output(f"next_state_{number}", state, ["batch", width])


def _layer(
    graph: Graph, cell: str, weights: Arrays, inputs: str, states: list[str]
) -> tuple[str, list[str]]:
    def reordered(name: str) -> np.ndarray:
        gates = np.split(weights[name], len(_GATE_ORDER[cell]))
        return np.concatenate([gates[place] for place in _GATE_ORDER[cell]])[None]

    outputs, *last_states = graph.ops(
        cell.removesuffix("_relu").upper(),
        1 + len(states),
        inputs,
        reordered("i2h_weight"),
        reordered("h2h_weight"),
        np.concatenate([reordered("i2h_bias"), reordered("h2h_bias")], axis=1),
        "",  # every row has the whole length
        *[graph.op("Unsqueeze", state, [0]) for state in states],
        hidden_size=weights["h2h_weight"].shape[1],
        **_ATTRIBUTES.get(cell, {}),
    )
    outputs = graph.op("Squeeze", outputs, [1])
    return outputs, [graph.op("Squeeze", state, [0]) for state in last_states]


def _projected_layer(
    graph: Graph, name: str, weights: Arrays, inputs: str, states: list[str]
) -> tuple[str, list[str]]:
    """ONNX's LSTM has no projection, so the cell is the body of a Scan."""
    width, hidden = weights["h2r_weight"].shape
    step = Graph(name)
    output = step.input(f"{name}/output", ["batch", width])
    cell = step.input(f"{name}/cell", ["batch", hidden])
    i2h = step.input(f"{name}/i2h", ["batch", 4 * hidden])
    gates = step.op("Add", i2h, step.dense(output, weights["h2h_weight"], weights["h2h_bias"]))
    input_gate, forget_gate, candidate, output_gate = step.ops("Split", 4, gates, axis=1)
    kept = step.op("Mul", step.op("Sigmoid", forget_gate), cell)
    added = step.op("Mul", step.op("Sigmoid", input_gate), step.op("Tanh", candidate))
    cell = step.op("Add", kept, added)
    unprojected = step.op("Mul", step.op("Sigmoid", output_gate), step.op("Tanh", cell))
    output = step.op("MatMul", unprojected, weights["h2r_weight"].T)
    step.output(f"{name}/next_output", output, ["batch", width])
    step.output(f"{name}/next_cell", cell, ["batch", hidden])
    step.output(f"{name}/outputs", output, ["batch", width])
    all_i2h = graph.dense(inputs, weights["i2h_weight"], weights["i2h_bias"])
    *last_states, outputs = graph.ops(
        "Scan", 3, *states, all_i2h, body=step.finish(), num_scan_inputs=1
    )
    return outputs, last_states
