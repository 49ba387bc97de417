"""A model in a form that runs without lmbucket, with its vocabulary beside it."""

import os
import shutil
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.extras import require_extra
from lmbucket.files.atomic import atomic_path, partial_path, write_atomically
from lmbucket.files.manifests import encode_manifest, read_manifest
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.weights import value_of
from lmbucket.models.zoo.loading import EXPORT_VERSION, Description, beside
from lmbucket.models.zoo.params import write_params
from lmbucket.tokenization.standalone import standalone_document
from lmbucket.tokenization.tokenizer import SUBWORD_FILE

_DESCRIPTION = ".export.json"
Details = dict[str, Any]  # what the loader of a format needs to know


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _require_replaceable(path: Path, names: list[str]) -> None:
    """Each of these files is new, or is what an earlier export to `path` wrote."""
    place, earlier = beside(path, _DESCRIPTION), None
    with suppress(LmbucketError):
        earlier = read_manifest(place, "export", EXPORT_VERSION, Description)
    for name in names:
        if not (file := path.parent / name).exists():
            continue
        # Format version 1 began without checksums.
        is_ours = (
            earlier
            and file.is_file()
            and (
                file == place
                or not earlier.checksums
                or earlier.checksums.get(name) == _checksum(file)
            )
        )
        if not is_ours:
            raise LmbucketError(
                f"{file} exists, and no export wrote it; choose another --out, or give --force"
            )


def export(
    model: Model, out: str | os.PathLike[str], format: str | None = None, force: bool = False
) -> list[Path]:
    """Write the model at `out`, a file, a prefix (for a symbol) or a folder; return the paths."""
    path = Path(out)
    format = format or ("gluonnlp" if path.suffix == ".params" else "onnx")
    require_choice("format", format, _FORMATS)
    write, default_name, endings = _FORMATS[format]
    if path.is_dir() or os.fspath(out).endswith("/"):
        path /= default_name
    own = [beside(path, ending) for ending in (*endings, ".vocab", ".tokenizer", _DESCRIPTION)]
    if not force:
        _require_replaceable(path, [each.name for each in own if each.suffix != ".tokenizer"])

    # All is made aside, so that a failure leaves an earlier export whole.
    with atomic_path(own[-1]) as described, ExitStack() as stack:
        (aside := partial_path(own[-1], "files")).mkdir()
        stack.callback(shutil.rmtree, aside, ignore_errors=True)
        made, tokenizer = aside / path.name, model.tokenizer
        details = write(model.block, made)
        write_atomically(beside(made, ".vocab"), tokenizer.vocabulary.to_gluonnlp().to_json())
        tokenizer.save(beside(made, ".tokenizer"), subword_file="subwords.json")
        write_atomically(beside(made, ".tokenizer") / SUBWORD_FILE, standalone_document(tokenizer))
        files = {
            str(file.relative_to(aside)): file
            for file in sorted(aside.rglob("*"))
            if file.is_file()
        }
        if not force:
            _require_replaceable(path, list(files))
        config, checksums = (
            msgspec.to_builtins(model.block.config),
            {n: _checksum(f) for n, f in files.items()},
        )
        description = Description(model.block.kind, config, model.context, details, checksums)
        described.write_bytes(encode_manifest("export", EXPORT_VERSION, description))
        own[-2].mkdir(exist_ok=True)
        for name, file in files.items():
            file.replace(path.parent / name)
    return own


def _write_gluonnlp(block: Architecture, path: Path) -> Details:
    if (form := block.gluonnlp) is None:
        raise LmbucketError(f"GluonNLP has no model of kind {block.kind}; choose another format")
    name, arguments = form.arguments(block)
    write_params(path, form.arrays(block))
    return {"name": name, "arguments": arguments}


def _write_onnx(block: Architecture, path: Path) -> Details:
    require_extra("onnx", "ONNX export", "onnxruntime")
    graph = Graph(block.kind)
    block.build_onnx(graph)
    proto = graph.model()
    write_atomically(path, proto.SerializeToString())
    return {"inputs": [entry.name for entry in proto.graph.input]}


def _write_symbol(block: Architecture, path: Path) -> Details:
    inputs, outputs = block.symbol()
    used = dict.fromkeys(outputs.list_arguments(), "arg")
    used |= dict.fromkeys(outputs.list_auxiliary_states(), "aux")
    parameters = block.collect_params().items()
    arrays = {f"{used[n]}:{n}": value_of(p) for n, p in parameters if n in used}
    files = [beside(path, "-symbol.json"), beside(path, "-0000.params")]
    write_params(files[1], arrays)
    write_atomically(files[0], outputs.tojson())
    return {"inputs": inputs}


# Each one's writer, its name in a folder, and what its files add to that name.
_FORMATS = {
    "onnx": (_write_onnx, "model.onnx", [""]),
    "symbol": (_write_symbol, "model", ["-symbol.json", "-0000.params"]),
    "gluonnlp": (_write_gluonnlp, "model.params", [""]),
}
