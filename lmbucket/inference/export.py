"""A model in a form that runs without lmbucket, with its vocabulary beside it."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.extras import require_extra
from lmbucket.files.atomic import atomic_path, partial_path, write_atomically
from lmbucket.files.manifests import encode_manifest, read_manifest
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import MANIFEST, Model
from lmbucket.models.forms.gluonnlp import write_params
from lmbucket.models.hub.saving import READ_IF_PRESENT, write_checkpoint
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.weights import weights_of
from lmbucket.models.zoo.exports import (
    DESCRIPTION,
    EXPORT_VERSION,
    HEADS,
    TOKENIZER,
    VOCABULARY,
    Description,
    beside,
    checksum_of,
)
from lmbucket.tokenization.standalone import standalone_document
from lmbucket.tokenization.tokenizer import SUBWORD_FILE

Details = dict[str, Any]  # what the loader of a format needs to know


def _earlier_export(place: Path) -> Description | None:
    with suppress(LmbucketError):
        return read_manifest(place, "export", EXPORT_VERSION, Description)
    return None


def _require_replaceable(place: Path, names: Iterable[str]) -> None:
    """Refuses unless each of these files is new, or is what the export that `place` describes
    wrote beside it."""
    earlier = _earlier_export(place)

    def was_exported(name: str, file: Path) -> bool:
        if earlier is None or not file.is_file():
            return False
        if file == place or not earlier.checksums:  # version 1 began without them
            return True
        return earlier.checksums.get(name) == checksum_of(file)

    for name in names:
        file = place.parent / name
        if file.exists() and not was_exported(name, file):
            raise LmbucketError(
                f"{file} exists, and no export wrote it; choose another --out, or give --force"
            )


def _publish(model: Model, place: Path, write: Callable[[Path], Details], force: bool) -> list[str]:
    """Has `write` fill a folder, moves its files beside `place`, and describes them there.
    Returns their names. A failure in writing leaves an earlier export whole."""
    with atomic_path(place) as described, ExitStack() as stack:
        aside = partial_path(place, "files")
        aside.mkdir()
        stack.callback(shutil.rmtree, aside, ignore_errors=True)
        details = write(aside)
        files = {
            str(file.relative_to(aside)): file
            for file in sorted(aside.rglob("*"))
            if file.is_file()
        }
        if not force:
            _require_replaceable(place, files)
        config = msgspec.to_builtins(model.block.config)
        checksums = {name: checksum_of(file) for name, file in files.items()}
        description = Description(model.block.kind, config, model.context, details, checksums)
        described.write_bytes(encode_manifest("export", EXPORT_VERSION, description))
        for name, file in files.items():
            (place.parent / name).parent.mkdir(exist_ok=True)
            file.replace(place.parent / name)
    return list(files)


def export(
    model: Model,
    out: str | os.PathLike[str],
    format: str | None = None,
    force: bool = False,
    task: str | None = None,
) -> list[Path]:
    """Writes the model at `out`: a file, a prefix (for a symbol) or a folder. Returns the paths."""
    path = Path(out)
    format = format or ("gluonnlp" if path.suffix == ".params" else "onnx")
    require_choice("format", format, [*_FORMATS, "hf"])
    if task is not None:
        model = replace(model, block=model.block.with_only(task))
    if format == "hf":
        return _export_hub_folder(model, path, force)
    write, default_name, endings = _FORMATS[format]
    if path.is_dir() or os.fspath(out).endswith("/"):
        path /= default_name
    main_files = [beside(path, ending) for ending in endings]
    vocabulary, folder, place = (beside(path, end) for end in (VOCABULARY, TOKENIZER, DESCRIPTION))
    if not force:
        _require_replaceable(place, [file.name for file in (*main_files, vocabulary, place)])

    def write_all(aside: Path) -> Details:
        details = write(model.block, aside / path.name)
        _write_tokenizer(model, aside / path.name)
        return details

    if path.name + HEADS in _publish(model, place, write_all, force):
        main_files.append(beside(path, HEADS))
    return [*main_files, vocabulary, folder, place]


def _export_hub_folder(model: Model, folder: Path, force: bool) -> list[Path]:
    if (folder / MANIFEST).exists():
        raise LmbucketError(f"{folder} is a model folder of lmbucket's; choose another --out")
    saved = model.block.hub_form().save(model.block, model.tokenizer)
    place = folder / f"lmbucket{DESCRIPTION}"
    # transformers would read these along with the new files, and load another model.
    stale = [name for name in READ_IF_PRESENT if name not in saved.files]
    if not force:
        _require_replaceable(place, [*stale, place.name])

    def write_all(aside: Path) -> Details:
        write_checkpoint(aside, saved, model.tokenizer, model.block.config.max_length)
        return {}

    names = _publish(model, place, write_all, force)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    return [*(folder / name for name in names), place]


def _write_tokenizer(model: Model, path: Path) -> None:
    tokenizer, folder = model.tokenizer, beside(path, TOKENIZER)
    write_atomically(beside(path, VOCABULARY), tokenizer.vocabulary.to_gluonnlp().to_json())
    tokenizer.save(folder, subword_file="subwords.json")
    separators = None
    if model.block.command == "pretrain":
        separators = model.block.config.separators or 1
    write_atomically(folder / SUBWORD_FILE, standalone_document(tokenizer, separators=separators))


def _write_gluonnlp(block: Architecture, path: Path) -> Details:
    form = block.gluonnlp
    if form is None:
        raise LmbucketError(f"GluonNLP has no model of kind {block.kind}; choose another format")
    name, arguments = form.arguments(block)
    write_params(path, form.arrays(block))
    heads = form.head_parameters(block)
    if heads:
        read = weights_of(block).read
        write_params(beside(path, HEADS), {head: read(heads[head]) for head in heads})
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
    arrays = {
        f"{used[name]}:{name}": weights_of(block).read(parameter)
        for name, parameter in block.collect_params().items()
        if name in used
    }
    write_params(beside(path, "-0000.params"), arrays)
    write_atomically(beside(path, "-symbol.json"), outputs.tojson())
    return {"inputs": inputs}


# Each one's writer, its name in a folder, and what its files add to that name.
_FORMATS = {
    "onnx": (_write_onnx, "model.onnx", [""]),
    "symbol": (_write_symbol, "model", ["-symbol.json", "-0000.params"]),
    "gluonnlp": (_write_gluonnlp, "model.params", [""]),
}
