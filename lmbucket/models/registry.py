"""The architectures (ours, installed ones and registered ones), and their configs by name."""

from collections.abc import Iterator
from dataclasses import fields, replace
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

import msgspec
import numpy as np

from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.architecture import Architecture
from lmbucket.models.settings import Preset, Settings

ARCHITECTURES = [
    "lmbucket.models.recurrent.standard:RecurrentLM",
    "lmbucket.models.recurrent.awd:AwdLM",
    "lmbucket.models.recurrent.big_rnn:BigRnnLM",
    "lmbucket.models.bert.network:BertNetwork",
    "lmbucket.models.bert.distilbert:DistilBert",
    "lmbucket.models.bert.xlm_roberta:XlmRoberta",
    "lmbucket.models.decoders.gpt:GptLM",
    "lmbucket.models.decoders.rotary:RotaryLM",
    "lmbucket.models.own.network:OwnLM",
]
MAX_LAYERS = 1000
ENTRY_POINTS = "lmbucket.architectures"
_GLUONNLP_SPELLINGS = {
    "embed_size": "embed",
    "hidden_size": "hidden",
    "projection_size": "projection",
    "num_layers": "layers",
    "num_heads": "heads",
    "tie_weights": "tie",
}
_registered: dict[str, type[Architecture]] = {}
A = TypeVar("A", bound=type[Architecture])


def architectures() -> Iterator[type[Architecture]]:
    """Yields ours first, so that finding one of them imports no other package."""
    yield from map(resolve_name, ARCHITECTURES)
    yield from _registered.values()
    yield from (point.load() for point in entry_points(group=ENTRY_POINTS))


def register_architecture(new: A) -> A:
    """A class decorator. Its `kind` and the names of its `presets` then work in this process."""
    if not (issubclass(new, Architecture) and hasattr(new, "kind") and hasattr(new, "Config")):
        raise LmbucketError(f"{new.__name__} must be an Architecture with a kind and a Config")
    for other in architectures():
        taken = {other.kind, *other.presets} & {new.kind, *new.presets}
        if taken and other.__qualname__ != new.__qualname__:  # a notebook may define it again
            raise LmbucketError(f"{min(taken)!r} is a name of {other.__name__}; choose another")
    _registered[new.kind] = new
    return new


def architecture_of(kind: str, place: object) -> type[Architecture]:
    for architecture in architectures():
        if architecture.kind == kind:
            return architecture
    raise LmbucketError(
        f"{place}: unknown kind of model {kind!r}; register its architecture, or upgrade lmbucket"
    )


def presets() -> Iterator[tuple[str, type[Architecture], Preset]]:
    """Yields each name for `--model`. An architecture without presets goes by its kind."""
    for architecture in architectures():
        if architecture.command:
            for name, preset in (architecture.presets or {architecture.kind: Preset()}).items():
                yield name, architecture, preset


def make_config(architecture: type[Architecture], settings: Settings, place: object) -> Any:
    try:
        plain = msgspec.to_builtins(
            settings, str_keys=True, enc_hook=lambda number: np.asarray(number).item()
        )
        config = msgspec.convert(plain, architecture.Config, str_keys=True)
        layers = getattr(config, "layers", 0)
        if isinstance(layers, int) and layers > MAX_LAYERS:
            raise LmbucketError(f"{place}: over the limit of {MAX_LAYERS:,} layers; lower --layers")
        return replace(config)  # which fills in defaults
    except msgspec.ValidationError as error:
        raise LmbucketError(f"{place}: {error}") from error


def config_settings(architecture: type[Architecture], given: Settings, name: str) -> dict[str, Any]:
    """Returns the `given` settings under the names of the Config. None counts as not given."""
    known = [declared.name for declared in fields(architecture.Config)]
    settings: dict[str, Any] = {}
    for spelt, value in given.items():
        setting = spelt if spelt in known else _GLUONNLP_SPELLINGS.get(spelt, spelt)
        setting = architecture.synonyms.get(setting, setting)
        if value is None or architecture.fixed.get(setting) == value:
            continue
        if setting in architecture.fixed:
            always = architecture.fixed[setting]
            raise LmbucketError(f"{name} always has {setting}={always}; leave out {spelt}")
        if setting not in known:
            problem = unknown_choice(f"setting of {name}:", spelt, known[1:])
            raise LmbucketError(f"{problem}{_advise_other_model(setting, architecture.command)}")
        if settings.setdefault(setting, value) != value:
            raise LmbucketError(f"in {name}, {spelt} and {setting} are one setting; give only one")
    if settings.get("dropout") == 0:
        return dict.fromkeys(architecture.drop_rates, 0.0) | settings
    return settings


def _advise_other_model(setting: str, command: str | None) -> str:
    for name, architecture, _ in presets():
        if architecture.command == command and hasattr(architecture.Config, setting):
            return f"; or add --model {name}"
    return ""


def find_preset(name: str) -> tuple[type[Architecture], Preset]:
    for known_name, architecture, preset in presets():
        if known_name == name:
            return architecture, preset
    raise unknown_choice("model", name, [known_name for known_name, _, _ in presets()])


def preset_config(name: str, vocab_size: int, **given: Any) -> Any:
    architecture, preset = find_preset(name)
    chosen = {**preset.settings, **config_settings(architecture, given, name)}
    return make_config(
        architecture, {**preset.derived_defaults(chosen), **chosen, "vocab_size": vocab_size}, name
    )


def preset_block(name: str, vocab_size: int, **given: Any) -> Architecture:
    """Returns the model without weights; call `initialize_weights` on it."""
    return find_preset(name)[0](preset_config(name, vocab_size, **given))
