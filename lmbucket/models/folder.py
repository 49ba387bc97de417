"""The model folder: all that scoring needs, with a format version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.corpus.tokenizer import Tokenizer
from lmbucket.errors import LmbucketError
from lmbucket.manifests import read_manifest, write_manifest
from lmbucket.models.weights import get_weights, set_weights
from lmbucket.tensor_file import read_tensors, write_tensors

MODEL_VERSION = 1
MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"

# Each class has `kind`, a `Config` dataclass, `__init__(config)` and `config`.
ARCHITECTURES = {
    "recurrent": "lmbucket.models.recurrent:RecurrentLM",
    "awd": "lmbucket.models.awd:AwdLM",
    "big_rnn": "lmbucket.models.big_rnn:BigRnnLM",
    "bert": "lmbucket.models.bert.network:BertNetwork",
}

ContextRule = Literal["sentence", "stream"]


@dataclass(frozen=True)
class Model:
    """A block with the tokenizer, and the context rule, that it is meant for."""

    block: mx.gluon.Block
    tokenizer: Tokenizer
    context: ContextRule = "sentence"

    def with_dropout(self, rate: float | None, contexts: Sequence[mx.Context]) -> "Model":
        """The same weights under another dropout rate; None keeps the model's own."""
        if rate in (None, self.block.config.dropout):
            return self
        block = type(self.block)(replace(self.block.config, dropout=rate))
        set_weights(block, get_weights(self.block), "the trained model", contexts)
        return replace(self, block=block)


@dataclass(frozen=True)
class _Manifest:
    kind: str
    config: dict[str, Any]
    context: ContextRule
    vocabulary: str


def save_model(folder: Path, model: Model, weights: Mapping[str, np.ndarray] | None = None) -> None:
    """Write a model, or new weights over the same model. The manifest comes last."""
    block = model.block
    model.tokenizer.save(folder)
    write_tensors(folder / WEIGHTS, get_weights(block) if weights is None else weights)
    config = msgspec.to_builtins(block.config)
    manifest = _Manifest(block.kind, config, model.context, model.tokenizer.vocabulary.digest)
    write_manifest(folder / MANIFEST, "model", MODEL_VERSION, manifest)


def read_model(folder: Path, contexts: Sequence[mx.Context]) -> Model:
    place = folder / MANIFEST
    manifest = read_manifest(place, "model", MODEL_VERSION, _Manifest)
    if manifest.kind not in ARCHITECTURES:
        raise LmbucketError(f"{place}: unknown kind of model {manifest.kind!r}; upgrade lmbucket")
    architecture = resolve_name(ARCHITECTURES[manifest.kind])
    try:
        config = msgspec.convert(manifest.config, architecture.Config)
    except msgspec.ValidationError as error:
        raise LmbucketError(f"{place} is damaged ({error}); restore it") from error
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocabulary.digest != manifest.vocabulary:
        raise LmbucketError(f"the vocabulary in {folder} is not the model's own; restore it")
    block = architecture(config)
    set_weights(block, read_tensors(folder / WEIGHTS)[0], folder / WEIGHTS, contexts)
    return Model(block, tokenizer, manifest.context)
