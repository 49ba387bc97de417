"""GPT as an ONNX graph with free length and batch, time-major as the recurrent ones are."""

import numpy as np

from lmbucket.models.gpt.config import GptConfig
from lmbucket.models.onnx_graph import FLOAT, INT64, Graph
from lmbucket.models.transformer_graph import activate, attend, normalize
from lmbucket.models.weights import Arrays


def build_gpt(graph: Graph, config: GptConfig, weights: Arrays) -> None:
    def norm(flow: str, at: str) -> str:
        return normalize(graph, flow, weights, at, config.layer_norm_eps)

    ids = graph.op("Transpose", graph.input("ids", ["time", "batch"], INT64))
    embedding = graph.constant(weights["embedding.weight"])
    places = graph.op("Range", 0, graph.op("Gather", graph.op("Shape", ids), 1), 1)
    later = graph.op("Greater", places, graph.op("Reshape", places, [-1, 1]))
    bias = graph.op("Mul", graph.op("Cast", later, to=FLOAT), np.float32(-1e18))
    flow = graph.op("Gather", embedding, ids)
    flow = graph.op("Add", flow, graph.op("Gather", weights["positions.weight"], places))
    for at in (f"layers.{depth}." for depth in range(config.layers)):
        read = norm(flow, f"{at}attention_norm.")
        inputs = [graph.dense(read, weights, f"{at}{name}.") for name in ("query", "key", "value")]
        mixed = attend(graph, inputs, bias, config.heads, config.hidden)
        flow = graph.op("Add", flow, graph.dense(mixed, weights, f"{at}mix."))
        inner = graph.dense(norm(flow, f"{at}feed_norm."), weights, f"{at}expand.")
        inner = activate(graph, inner, config.activation)
        flow = graph.op("Add", flow, graph.dense(inner, weights, f"{at}contract."))
    features = graph.op("Transpose", norm(flow, "last_norm."), perm=[1, 0, 2])
    to_words = embedding if config.tie else weights["decoder.weight"]
    logits = graph.decode(features, to_words, weights["decoder.bias"])
    graph.output("logits", logits, ["time", "batch", config.vocab_size])
