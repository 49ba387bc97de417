"""An encoder's exported graphs, which have an output for each of its trained heads."""

from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.models.bert.config import BertConfig
from lmbucket.models.bert.runner import POOLER, dense_part, output_part
from lmbucket.models.classifier import Classifier
from lmbucket.models.onnx_graph import FLOAT, INT64, Graph
from lmbucket.models.pooling import Embedder
from lmbucket.models.transformer.onnx import OnnxOperations
from lmbucket.models.transformer.spec import Part

_INPUTS = ("ids", "segments", "lengths")
_POOLINGS = ("mean", "cls", "max")
_TINY = 1e-12  # the least length that a vector is divided by


def _exported_heads(config: BertConfig) -> list[str]:
    """Returns the heads that become outputs. With none, the output is the text's embedding."""
    heads = [head for head in config.trained if head != "next_sentence"]
    if not heads and config.embedder is None:
        raise LmbucketError(
            "this model has no trained head for a graph to give, so its outputs would be "
            "noise; train one with `lmbucket pretrain --init MODEL`, or export as gluonnlp or hf"
        )
    return heads


def _embedder(config: BertConfig) -> Embedder:
    embedder = config.embedder
    assert embedder is not None
    is_plain = len(embedder.pooling) == 1 and embedder.pooling[0] in _POOLINGS
    if embedder.unsupported or not is_plain:
        step = embedder.unsupported or f"the pooling {' and '.join(embedder.pooling)}"
        raise LmbucketError(f"this model's embedding has {step}, which no graph of ours has")
    return embedder


def encoder_symbol(block: Any) -> tuple[list[str], mx.sym.Symbol]:
    config = block.config
    ids, segments, lengths = map(mx.sym.var, _INPUTS)
    sequence = block.forward(ids, segments, lengths)
    firsts = sequence.slice_axis(axis=1, begin=0, end=1).reshape((-1, config.units))
    outputs = []
    for head in _exported_heads(config):
        if head == "masked_words":
            outputs.append(block.bert.decoder(sequence))
            continue
        classifier = config.all_classifiers[head]
        logits = block.classify(sequence if classifier.tags_words else firsts, head)
        if classifier.outputs == 1:
            outputs.append(logits.reshape((-1,)).sigmoid(name=head))
        else:
            outputs.append(logits.sigmoid() if classifier.multi_label else logits.softmax())
    if not outputs:
        outputs.append(_symbol_embedding(sequence, firsts, lengths, _embedder(config)))
    inputs = [name for name in _INPUTS if name != "segments" or config.has_segments]
    return inputs, mx.sym.Group(outputs)


def _symbol_embedding(sequence: Any, firsts: Any, lengths: Any, embedder: Embedder) -> Any:
    lengths = lengths.astype("float32")
    masking = {"sequence_length": lengths, "use_sequence_length": True, "axis": 1}
    vectors = firsts
    if embedder.pooling == ("max",):
        vectors = mx.sym.SequenceMask(sequence, value=-1e18, **masking).max(axis=1)
    elif embedder.pooling == ("mean",):
        sums = mx.sym.SequenceMask(sequence, **masking).sum(axis=1)
        vectors = mx.sym.broadcast_div(sums, lengths.expand_dims(1))
    return mx.sym.L2Normalization(vectors, eps=_TINY) if embedder.normalize else vectors


def build_encoder_onnx(graph: Graph, block: Any) -> None:
    config, ops = block.config, OnnxOperations(graph, block)
    heads = _exported_heads(config)
    ids = graph.input("ids", ["batch", "time"], INT64)
    segments = None
    if config.has_segments:
        segments = graph.input("segments", ["batch", "time"], INT64)
    lengths = graph.input("lengths", ["batch"], INT64)
    sequence = ops.transform(ids, segments, lengths)
    for head in heads:
        if head == "masked_words":
            activation = config.head_activation or "gelu"
            inner = ops.linear(sequence, Part("head_transform"), activation)
            logits = ops.logits(ops.norm(inner, Part("head_norm")))
            graph.output("logits", logits, ["batch", "time", config.vocab_size])
        else:
            _add_classifier(graph, ops, config, config.all_classifiers[head], sequence)
    if not heads:
        vectors = _onnx_embedding(graph, sequence, lengths, _embedder(config))
        graph.output("embedding", vectors, ["batch", config.units])


def _add_classifier(
    graph: Graph, ops: OnnxOperations, config: BertConfig, classifier: Classifier, sequence: str
) -> None:
    name, op = classifier.name, graph.op
    if name in ("logits", *_INPUTS):
        raise LmbucketError(f"the task {name!r} is named like another part of the graph; rename it")
    features = sequence if classifier.tags_words else op("Gather", sequence, 0, axis=1)
    if classifier.activation:
        features = op(classifier.activation.capitalize(), ops.linear(features, dense_part(name)))
    elif config.uses_pooler(classifier):
        features = op("Tanh", ops.linear(features, POOLER))
    logits = ops.linear(features, output_part(name))
    if classifier.outputs == 1:
        graph.output(name, op("Sigmoid", op("Reshape", logits, [-1])), ["batch"])
        return
    axes = ["batch", "time"] if classifier.tags_words else ["batch"]
    probabilities = op("Sigmoid" if classifier.multi_label else "Softmax", logits)
    graph.output(name, probabilities, [*axes, classifier.outputs])


def _onnx_embedding(graph: Graph, sequence: str, lengths: str, embedder: Embedder) -> str:
    op = graph.op
    if embedder.pooling == ("cls",):
        vectors = op("Gather", sequence, 0, axis=1)
    else:
        positions = op("Range", 0, op("Gather", op("Shape", sequence), 1), 1)
        is_real = op("Less", op("Reshape", positions, [-1, 1]), op("Reshape", lengths, [-1, 1, 1]))
        if embedder.pooling == ("max",):
            masked = op("Where", is_real, sequence, np.float32(-1e18))
            vectors = op("ReduceMax", masked, axes=[1], keepdims=0)
        else:
            sums = op("ReduceSum", op("Where", is_real, sequence, np.float32(0)), [1], keepdims=0)
            vectors = op("Div", sums, op("Cast", op("Reshape", lengths, [-1, 1]), to=FLOAT))
    if not embedder.normalize:
        return vectors
    return op("Div", vectors, op("Max", op("ReduceL2", vectors, axes=[1]), np.float32(_TINY)))
