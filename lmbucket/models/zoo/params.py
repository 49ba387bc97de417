"""Parameters under GluonNLP's names, to and from our blocks."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.models.weights import get_weights, named_parameters, set_weights
from lmbucket.models.zoo.catalog import ROBERTA

Arrays = Mapping[str, np.ndarray]
_CELL_OF_GATES = {4: "lstm", 3: "gru", 1: "rnn"}
_LAYER_PREFIXES = {
    "recurrent": "encoder._unfused.{}.",
    "awd": "encoder.{}._unfused.0.",
}

log = logging.getLogger(__name__)


def read_params(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise LmbucketError(f"{path} does not exist; check the path")
    try:
        loaded = mx.nd.load(str(path))
        return {name: array.asnumpy() for name, array in loaded.items()}
    except (mx.MXNetError, AttributeError, UnicodeDecodeError) as error:
        raise LmbucketError(
            f"{path} is damaged, or is not what Gluon's save_parameters writes; restore it"
        ) from error


def _their_names(block: mx.gluon.Block) -> dict[str, str]:
    """For each of GluonNLP's names, the name here. A tied parameter has two of theirs."""
    ours = {parameter: name for name, parameter in named_parameters(block).items()}
    if block.kind == "bert":
        return {name: ours[p] for name, p in block.bert._collect_params_with_prefix().items()}
    big = block.kind == "big_rnn"
    decoder = "decoder." if big else "decoder.0."
    names = {
        "embedding.0.weight": "embedding.weight",
        decoder + "weight": ours[block.decoder.weight],
        decoder + "bias": ours[block.decoder.bias],
    }
    for depth, layer in enumerate(block.layers):
        if big:  # there, each dropout cell takes a number of its own
            prefix = f"encoder.{depth * (2 if block.config.dropout else 1)}."
        else:
            prefix = _LAYER_PREFIXES[block.kind].format(depth)
        for name, parameter in named_parameters(layer).items():
            names[prefix + name.removeprefix("l0_")] = ours[parameter]
    return names


def to_gluonnlp(block: mx.gluon.Block) -> dict[str, np.ndarray]:
    weights = get_weights(block)
    arrays = {theirs: weights[ours] for theirs, ours in _their_names(block).items()}
    if "projection.weight" in weights:  # StandardRNN has none, so the decoder takes it in
        arrays["decoder.0.weight"] = arrays["decoder.0.weight"] @ weights["projection.weight"]
    return arrays


def load_gluonnlp(
    block: mx.gluon.Block, arrays: Arrays, place: object, contexts: Sequence[mx.Context]
) -> None:
    """Fill a block from GluonNLP's arrays. BERT's untrained heads get fresh weights."""
    names = _their_names(block)
    extra = [name for name in arrays if name not in names]
    if extra:
        raise LmbucketError(f"{place} holds {extra[0]}, which this model lacks; check the file")
    weights = {ours: arrays[theirs] for theirs, ours in names.items() if theirs in arrays}
    if block.kind == "bert":
        optional = ["relevance.", "ranking.", "bert.pooler."]
        for head, prefix in (("masked_words", "decoder"), ("next_sentence", "classifier")):
            optional += [] if head in block.config.trained_heads else [f"bert.{prefix}."]
        fresh = [n for n in named_parameters(block) if n.startswith(tuple(optional))]
        weights = block.fresh_weights(0, fresh) | weights
    set_weights(block, weights, place, contexts)


def infer_settings(arrays: Arrays, place: object) -> tuple[str, dict[str, Any]]:
    """The kind of model, and the settings that the arrays' names and shapes give away."""
    try:
        if "word_embed.0.weight" in arrays:
            return "bert", _bert_settings(arrays)
        return _recurrent_settings(arrays, place)
    except (KeyError, IndexError, ZeroDivisionError, TypeError) as error:
        raise LmbucketError(
            f"{place} does not hold a whole StandardRNN, AWDRNN, BigRNN, BERT or RoBERTa as "
            "save_parameters writes it; check the file"
        ) from error


def _recurrent_settings(arrays: Arrays, place: object) -> tuple[str, dict[str, Any]]:
    embedding = arrays["embedding.0.weight"]
    recurrent = sorted(name for name in arrays if name.endswith("h2h_weight"))
    rows, width = arrays[recurrent[0]].shape[0], arrays[recurrent[0]].shape[1]
    settings: dict[str, Any] = {
        "vocab_size": embedding.shape[0],
        "embed": embedding.shape[1],
        "hidden": width,
        "layers": len(recurrent),
    }
    if "encoder.0.h2r_weight" in arrays:
        settings |= {"hidden": rows // 4, "projection": width}
        return "big_rnn", settings | ({"dropout": 0.0} if "encoder.1.h2r_weight" in arrays else {})
    settings["tie"] = np.array_equal(embedding, arrays.get("decoder.0.weight", embedding))
    if recurrent[0].startswith("encoder.0."):
        return "awd", settings
    cell = _CELL_OF_GATES[rows // width]
    if cell == "rnn":
        log.warning("%s does not say whether its cells use tanh or relu; taking tanh", place)
    return "recurrent", settings | {"cell": cell}


def _bert_settings(arrays: Arrays) -> dict[str, Any]:
    feed_forward = [name for name in arrays if name.endswith("ffn_1.weight")]
    settings: dict[str, Any] = {
        "vocab_size": arrays["word_embed.0.weight"].shape[0],
        "units": arrays["word_embed.0.weight"].shape[1],
        "hidden": len(arrays[feed_forward[0]]),
        "layers": len(feed_forward),
        "max_length": len(arrays["encoder.position_weight"]),
    }
    segments = arrays.get("token_type_embed.0.weight")
    settings |= ROBERTA if segments is None else {"segments": len(segments)}
    heads = {"masked_words": "decoder.0.weight", "next_sentence": "classifier.weight"}
    return settings | {"trained_heads": tuple(h for h, name in heads.items() if name in arrays)}


def gluonnlp_arguments(block: mx.gluon.Block) -> tuple[str, dict[str, Any]]:
    """The name in `gluonnlp.model`, and its arguments, that make a home for `to_gluonnlp`."""
    config = block.config
    sizes = {"hidden_size": config.hidden, "num_layers": config.layers}
    if block.kind == "bert":
        name = "roberta_12_768_12" if config.roberta else "bert_12_768_12"
        same = ("units", "max_length", "dropout", "activation", "layer_norm_eps")
        sizes |= {"embed_size": config.units, "num_heads": config.heads}
        sizes |= {} if config.roberta else {"token_type_vocab_size": config.segments}
        switches = {"pretrained": False, "hparam_allow_override": True}
        return name, sizes | switches | {setting: getattr(config, setting) for setting in same}
    sizes |= {"vocab_size": config.vocab_size, "embed_size": config.embed}
    if block.kind == "big_rnn":
        rates = {"embed_dropout": config.dropout, "encode_dropout": config.dropout}
        return "BigRNN", sizes | rates | {"projection_size": config.projection}
    if block.kind == "awd":
        same = ("dropout", "weight_drop", "drop_h", "drop_i", "drop_e")
        rates = {setting: getattr(config, setting) for setting in same}
        return "AWDRNN", sizes | rates | {"mode": "lstm", "tie_weights": config.tie}
    if config.layers > 10:
        raise LmbucketError("GluonNLP cannot load more than 10 layers; export as onnx or symbol")
    mode = "rnn_tanh" if config.cell == "rnn" else config.cell
    tied = config.tie and block.projection is None
    return "StandardRNN", sizes | {"mode": mode, "tie_weights": tied, "dropout": config.dropout}
