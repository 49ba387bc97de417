"""Every way to name a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.folder import MANIFEST, Model, read_model
from lmbucket.models.hub.loading import is_hf_folder, load_hf
from lmbucket.models.registry import presets
from lmbucket.models.zoo.loading import pretrained_model, zoo
from lmbucket.models.zoo.local import local_model

_SETTINGS = re.compile(r"\w+=[\w.+-]+(,\w+=[\w.+-]+)*")


def open_model(name: str | os.PathLike[str], contexts: Sequence[mx.Context]) -> Model:
    """Opens one of these, with its weights on `contexts`.

    FOLDER                           a model folder, or a folder in transformers' form
    hf:OWNER/NAME[@REVISION]         a model from the Hugging Face hub
    ZOO_NAME[:DATASET]               pretrained weights from GluonNLP's store
    [ZOO_NAME:]FILE.params[:VOCAB]   GluonNLP's parameters; VOCAB defaults to FILE.vocab
    SETTINGS:FILE.params[:VOCAB]     the same, with what they do not show: rnn_relu, or heads=4
    [CELL:]FILE.params:WORDS.json    a checkpoint of one of MXNet's examples
    """
    name = os.fspath(name)
    if name and Path(name).is_dir():
        if is_hf_folder(name) and not Path(name, MANIFEST).exists():
            return load_hf(name, contexts)
        return read_model(Path(name), contexts)
    if name.startswith("hf:"):
        return load_hf(name, contexts)
    first, _, rest = name.partition(":")
    zoo_names = zoo()
    preset = first if any(first == known for known, _, _ in presets()) else None
    settings = _settings(first) if ".params" in rest else {}
    files = rest if preset or settings else name
    params, divider, vocabulary = files.partition(".params:")
    if divider or files.endswith(".params"):
        named = Path(vocabulary) if vocabulary else None
        return local_model(Path(params + divider[:-1]), named, contexts, preset, settings)
    if first in zoo_names:
        return pretrained_model(first, rest or None, contexts)
    if Path(name).exists():
        raise LmbucketError(f"{name} is a file, not a model; give the folder that training wrote")
    hint = unknown_choice("zoo model", name, zoo_names)
    raise LmbucketError(f"there is no model folder {name!r}, and it is an {hint}")


def _settings(text: str) -> dict[str, Any]:
    """Returns the settings in a text such as "heads=4,activation=relu"; none for other texts."""
    if not _SETTINGS.fullmatch(text):
        return {}
    settings: dict[str, Any] = {}
    for pair in text.split(","):
        name, value = pair.split("=")
        try:
            settings[name] = msgspec.json.decode(value)
        except msgspec.DecodeError:  # a bare word
            settings[name] = value
    return settings
