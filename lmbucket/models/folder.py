"""The model folder: all that scoring needs, with a format version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError
from lmbucket.files.manifests import read_manifest, write_manifest
from lmbucket.files.tensors import open_tensors, write_tensors
from lmbucket.models.architecture import Architecture
from lmbucket.models.registry import architecture_of, make_config
from lmbucket.models.weights import get_weights, set_weights
from lmbucket.text.lines import read_text
from lmbucket.tokenization.tokenizer import Tokenizer

MODEL_VERSION = 3  # the newest. A folder gets the oldest that can hold its model
MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"
NO_MODEL = "no-model.txt"  # in the folder of a run that left none, with the reason


@dataclass(frozen=True)
class Model:
    """A block with the tokenizer, and the context rule, that it is meant for."""

    block: Architecture
    tokenizer: Tokenizer
    context: ContextRule = "sentence"

    def __post_init__(self) -> None:
        ids = (getattr(self.block.config, name, None) for name in ("start_id", "end_ids"))
        object.__setattr__(self, "tokenizer", self.tokenizer.delimited(*ids))


@dataclass(frozen=True)
class _Manifest:
    kind: str
    config: dict[str, Any]
    context: ContextRule
    vocabulary: str


def save_model(folder: Path, model: Model, weights: Mapping[str, np.ndarray] | None = None) -> None:
    """Writes a model, or new weights over the same model. The manifest comes last."""
    block = model.block
    model.tokenizer.save(folder)
    write_tensors(folder / WEIGHTS, get_weights(block) if weights is None else weights)
    config = msgspec.to_builtins(block.config)
    manifest = _Manifest(block.kind, config, model.context, model.tokenizer.vocabulary.digest)
    write_manifest(folder / MANIFEST, "model", block.format_version, manifest)


def read_model(folder: Path, contexts: Sequence[mx.Context]) -> Model:
    place = folder / MANIFEST
    if not place.exists() and (folder / NO_MODEL).is_file():
        reason = read_text(folder / NO_MODEL).strip()
        raise LmbucketError(f"{folder} holds no model to open, because {reason}")
    manifest = read_manifest(place, "model", MODEL_VERSION, _Manifest)
    architecture = architecture_of(manifest.kind, place)
    config = make_config(architecture, manifest.config, f"{place} is damaged; restore it")
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocabulary.digest != manifest.vocabulary:
        raise LmbucketError(f"the vocabulary in {folder} is not the model's own; restore it")
    block = architecture(config)
    set_weights(block, open_tensors(folder / WEIGHTS), folder / WEIGHTS, contexts)
    return Model(block, tokenizer, manifest.context)
