"""Opens a checkpoint of transformers. Its settings are checked before its weights are fetched."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model
from lmbucket.models.forms.hub import CONFIG, HubForm, read_json, require_settings
from lmbucket.models.hub.files import Checkpoint
from lmbucket.models.hub.tokenizer import read_tokenizer
from lmbucket.models.registry import architectures, config_settings, make_config
from lmbucket.models.settings import Settings
from lmbucket.tokenization.tokenizer import Tokenizer

_FIXED_SETTINGS: dict[str, object] = {
    "auto_map": None,  # code of the checkpoint's own
    "quantization_config": None,
    "pruned_heads": {},
    "add_cross_attention": False,
}


@dataclass(frozen=True)
class _Kind:
    model_type: str = "bert"


def is_hf_folder(path: str | Path) -> bool:
    return (Path(path) / CONFIG).is_file()


class _Described(NamedTuple):
    checkpoint: Checkpoint
    architecture: type[Architecture]
    form: HubForm
    config: Any
    tokenizer: Tokenizer


def _described(name_or_folder: str | Path) -> _Described:
    """Reads all of a checkpoint but its weights."""
    checkpoint = Checkpoint(str(name_or_folder).removeprefix("hf:"))
    folder, path = checkpoint.folder, checkpoint.folder / CONFIG
    forms = {
        model_type: (architecture, form)
        for architecture in architectures()
        for model_type, form in architecture.hub.items()
    }
    model_type = read_json(path, _Kind).model_type
    require_choice(f"model_type in {path}:", model_type, forms)
    require_settings(path, _FIXED_SETTINGS)
    architecture, form = forms[model_type]
    config = form.adjust_to_files(form.config(path), checkpoint.fetch)
    tokenizer, delimiters = read_tokenizer(checkpoint, model_type, config.vocab_size, form)
    if len(tokenizer.vocabulary) > config.vocab_size:
        raise LmbucketError(
            f"{folder}: the tokenizer has {len(tokenizer.vocabulary):,} tokens and the model "
            f"{config.vocab_size:,}; check that they belong together"
        )
    config = replace(config, **delimiters)
    return _Described(checkpoint, architecture, form, config, tokenizer)


def hub_tokenizer(name: str) -> Tokenizer:
    return _described(name).tokenizer


def _overridden(
    architecture: type[Architecture], config: Any, overrides: Settings | None, name: str | Path
) -> Any:
    given = config_settings(architecture, overrides or {}, str(name))
    return make_config(architecture, {**asdict(config), **given}, name) if given else config


def hub_block(name: str, overrides: Settings) -> tuple[Architecture, Tokenizer]:
    """Returns a checkpoint's model without weights, and its tokenizer."""
    _, architecture, _, config, tokenizer = _described(name)
    return architecture(_overridden(architecture, config, overrides, name)), tokenizer


def load_hf(
    name_or_folder: str | Path, contexts: Sequence[mx.Context], overrides: Settings | None = None
) -> Model:
    """Opens a folder in transformers' form, or the hub's `[hf:]OWNER/NAME[@REVISION]`."""
    checkpoint, architecture, form, config, tokenizer = _described(name_or_folder)
    _overridden(architecture, config, overrides, name_or_folder)  # a mistake need not wait
    tensors = checkpoint.tensors()
    config = form.adjust_to_tensors(config, tensors, checkpoint.folder)
    block = architecture(_overridden(architecture, config, overrides, name_or_folder))
    form.load(block, tensors, checkpoint.folder, contexts)
    return Model(block, tokenizer)
