"""A model in a form that runs without lmbucket, with its vocabulary beside it."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.files.atomic import write_atomically
from lmbucket.files.manifests import write_manifest
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import MANIFEST, WEIGHTS, Model
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.weights import value_of
from lmbucket.models.zoo.loading import EXPORT_VERSION, Description, beside
from lmbucket.models.zoo.params import write_params

_DEFAULT_NAMES = {"onnx": "model.onnx", "symbol": "model", "gluonnlp": "model.params"}
Written = tuple[list[Path], dict[str, Any]]  # files, and what their loader needs to know


def export(model: Model, out: str | os.PathLike[str], format: str | None = None) -> list[Path]:
    """Write the model at `out`, a file, a prefix (for a symbol) or a folder; return the paths."""
    path = Path(out)
    format = format or ("gluonnlp" if path.suffix == ".params" else "onnx")
    require_choice("format", format, _DEFAULT_NAMES)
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


def _write_gluonnlp(block: Architecture, path: Path) -> Written:
    if (form := block.gluonnlp) is None:
        raise LmbucketError(f"GluonNLP has no model of kind {block.kind}; choose another format")
    name, arguments = form.arguments(block)
    write_params(path, form.arrays(block))
    return [path], {"name": name, "arguments": arguments}


def _write_onnx(block: Architecture, path: Path) -> Written:
    if find_spec("onnx") is None:
        raise LmbucketError("ONNX export needs the extra: pip install 'lmbucket[onnx]'")
    graph = Graph(block.kind)
    block.build_onnx(graph)
    proto = graph.model()
    write_atomically(path, proto.SerializeToString())
    return [path], {"inputs": [entry.name for entry in proto.graph.input]}


def _write_symbol(block: Architecture, prefix: Path) -> Written:
    inputs, outputs = block.symbol()
    used = dict.fromkeys(outputs.list_arguments(), "arg")
    used |= dict.fromkeys(outputs.list_auxiliary_states(), "aux")
    parameters = block.collect_params().items()
    arrays = {f"{used[n]}:{n}": value_of(p) for n, p in parameters if n in used}
    files = [beside(prefix, "-symbol.json"), beside(prefix, "-0000.params")]
    write_params(files[1], arrays)
    write_atomically(files[0], outputs.tojson())
    return files, {"inputs": inputs}
