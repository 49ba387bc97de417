"""A model in a form that runs without lmbucket, with its vocabulary beside it."""

import os
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.atomic import atomic_path, write_atomically
from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.manifests import write_manifest
from lmbucket.models.folder import MANIFEST, WEIGHTS, Model
from lmbucket.models.zoo.models import EXPORT_VERSION, Description, beside
from lmbucket.models.zoo.params import gluonnlp_arguments, to_gluonnlp

_DEFAULT_NAMES = {"onnx": "model.onnx", "symbol": "model", "gluonnlp": "model.params"}
Written = tuple[list[Path], dict[str, Any]]  # files, and what their loader needs to know


def export(model: Model, out: str | os.PathLike[str], format: str | None = None) -> list[Path]:
    """Write the model at `out`, a file, a prefix (for a symbol) or a folder; return the paths."""
    path = Path(out)
    format = format or ("gluonnlp" if path.suffix == ".params" else "onnx")
    if format not in _DEFAULT_NAMES:
        raise unknown_choice("format", format, _DEFAULT_NAMES)
    if path.is_dir() or os.fspath(out).endswith("/"):
        path /= _DEFAULT_NAMES[format]
    if path.name in (MANIFEST, WEIGHTS, *model.tokenizer.files) and path.exists():
        raise LmbucketError(f"{path} is part of a model folder; export under another name")
    write = {"onnx": _write_onnx, "symbol": _write_symbol, "gluonnlp": _write_gluonnlp}[format]
    files, details = write(model.block, path)

    vocabulary, tokenizer, place = (
        beside(path, e) for e in (".vocab", ".tokenizer", ".export.json")
    )
    write_atomically(vocabulary, model.tokenizer.vocabulary.to_gluonnlp().to_json())
    model.tokenizer.save(tokenizer)
    config = msgspec.to_builtins(model.block.config)
    description = Description(model.block.kind, config, model.context, details)
    write_manifest(place, "export", EXPORT_VERSION, description)
    return [*files, vocabulary, tokenizer, place]


def _save_arrays(path: Path, arrays: dict[str, mx.nd.NDArray]) -> None:
    with atomic_path(path) as partial:
        partial.touch()  # fails as an OSError, which says more than MXNet's error would
        try:
            mx.nd.save(str(partial), arrays)
        except mx.MXNetError as error:
            raise OSError(str(error).splitlines()[-1]) from error


def _write_gluonnlp(block: mx.gluon.Block, path: Path) -> Written:
    name, arguments = gluonnlp_arguments(block)
    _save_arrays(path, {name: mx.nd.array(array) for name, array in to_gluonnlp(block).items()})
    return [path], {"name": name, "arguments": arguments}


def _write_onnx(block: mx.gluon.Block, path: Path) -> Written:
    try:
        from lmbucket.inference.onnx_models import onnx_model
    except ImportError as error:
        raise LmbucketError("ONNX export needs onnx: pip install onnx") from error
    proto = onnx_model(block)
    write_atomically(path, proto.SerializeToString())
    return [path], {"inputs": [entry.name for entry in proto.graph.input]}


def _write_symbol(block: mx.gluon.Block, prefix: Path) -> Written:
    inputs, outputs = _bert_symbol(block) if block.kind == "bert" else _recurrent_symbol(block)
    used = set(outputs.list_inputs())
    arrays = {
        f"arg:{name}": parameter.list_data()[0]
        for name, parameter in block.collect_params().items()
        if name in used
    }
    files = [beside(prefix, "-symbol.json"), beside(prefix, "-0000.params")]
    _save_arrays(files[1], arrays)
    write_atomically(files[0], outputs.tojson())
    return files, {"inputs": inputs}


def _recurrent_symbol(block: mx.gluon.Block) -> tuple[list[str], mx.sym.Symbol]:
    inputs = ["ids", *(f"state_{number}" for number in range(len(block.state_widths)))]
    ids, *states = map(mx.sym.var, inputs)
    flow, after, each = block.embedding(ids), [], len(states) // len(block.layers)
    for depth, layer in enumerate(block.layers):
        own = states[depth * each : (depth + 1) * each]
        if block.kind == "big_rnn":  # a cell: the loop has to be in the graph to fit any length
            flow, own = mx.sym.contrib.foreach(layer, flow, own, name=f"layer{depth}")
        else:
            flow, own = layer(flow, [state.expand_dims(0) for state in own])
            own = [state.squeeze(axis=0) for state in own]
        after += own
    if getattr(block, "projection", None) is not None:
        flow = block.projection(flow)
    return inputs, mx.sym.Group([block.decoder(flow), *after])


def _bert_symbol(block: mx.gluon.Block) -> tuple[list[str], mx.sym.Symbol]:
    inputs = ["ids", "lengths"] if block.config.roberta else ["ids", "segments", "lengths"]
    sequence = block.forward(*map(mx.sym.var, ("ids", "segments", "lengths")))
    return inputs, block.bert.decoder(sequence)
