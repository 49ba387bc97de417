"""BERT as an ONNX graph with free length and batch, from its weights by GluonNLP's names."""

from typing import Any

import numpy as np

from lmbucket.models.onnx_graph import FLOAT, INT64, Graph
from lmbucket.models.transformer_graph import activate, attend, normalize
from lmbucket.models.weights import Arrays


def build_bert(graph: Graph, config: Any, weights: Arrays) -> None:
    def norm(flow: str, at: str) -> str:
        return normalize(graph, flow, weights, at, config.layer_norm_eps)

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
    flow = norm(flow, "encoder.layer_norm.")
    for depth in range(config.layers):
        at = f"encoder.transformer_cells.{depth}."
        parts = (f"{at}attention_cell.proj_{name}." for name in ("query", "key", "value"))
        inputs = [graph.dense(flow, weights, part) for part in parts]
        mixed = attend(graph, inputs, bias, config.heads, config.units)
        attended = graph.dense(mixed, weights, f"{at}proj.")
        flow = norm(graph.op("Add", flow, attended), f"{at}layer_norm.")
        inner = activate(graph, graph.dense(flow, weights, f"{at}ffn.ffn_1."), config.activation)
        fed = graph.dense(inner, weights, f"{at}ffn.ffn_2.")
        flow = norm(graph.op("Add", flow, fed), f"{at}ffn.layer_norm.")
    for head in config.exported_heads:
        if head == "masked_words":
            inner = graph.dense(flow, weights, "decoder.0.")
            inner = activate(graph, inner, config.head_activation or "gelu")
            words = norm(inner, "decoder.2.")
            to_words = weights["decoder.3.weight"] if config.untied else embedding
            logits = graph.decode(words, to_words, weights["decoder.3.bias"])
            graph.output("logits", logits, ["batch", "time", config.vocab_size])
        else:
            summary = graph.op("Gather", flow, 0, axis=1)
            if not config.roberta:
                summary = graph.op("Tanh", graph.dense(summary, weights, "pooler."))
            logit = graph.op("Reshape", graph.dense(summary, weights, f"{head}."), [-1])
            graph.output(head, graph.op("Sigmoid", logit), ["batch"])
