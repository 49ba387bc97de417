"""The model that a run starts from: a preset's, or the one that `--init` names."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model, read_model
from lmbucket.models.registry import (
    config_settings,
    find_preset,
    make_config,
    preset_config,
    presets,
)
from lmbucket.models.sources import open_model
from lmbucket.models.weights import get_weights, named_parameters, set_weights, weights_of
from lmbucket.tokenization.tokenizer import TEXT_RULES
from lmbucket.training.settings import RunSettings
from lmbucket.training.state.earlier import resumed_record, resumed_tokenizer


class _StandIn(Model):
    """A run's own model, in place of the one that it began from."""


def first_weights(settings: RunSettings, start: Model | None) -> int:
    """Returns a checksum of the weights that `--init` gave, or 0."""
    if start is None:
        return 0
    record = resumed_record(settings, ["init"]) if isinstance(start, _StandIn) else None
    if record:
        return record.identity.get("first weights", 0)
    weights = weights_of(start.block)
    checksum = 0
    for parameter in named_parameters(start.block).values():
        checksum = zlib.crc32(weights.read(parameter).data, checksum)
    return checksum


def _require_command(architecture: type[Architecture], name: str, command: str) -> None:
    if architecture.command is None:
        raise LmbucketError(f"{name} holds a block of your own; train it with BucketingModule.fit")
    if architecture.command != command:
        choices = ", ".join(preset for preset, other, _ in presets() if other.command == command)
        raise LmbucketError(
            f"{name} is trained by `lmbucket {architecture.command}`; `{command}` has {choices}"
        )


def fresh_config(settings: RunSettings, name: str) -> tuple[Any, Any]:
    """Returns the architecture and its config, before the size of the vocabulary is known."""
    architecture = find_preset(name)[0]
    _require_command(architecture, name, settings.COMMAND)
    if "vocab_size" in settings.sizes:
        raise LmbucketError("the network's vocab_size follows from the tokenizer; leave it out")
    config = preset_config(name, 1, **settings.sizes)
    if stored := resumed_config(settings, architecture):
        kept = set(architecture.kept_on_resume) - set(settings.sizes)
        config = replace(config, **{setting: getattr(stored, setting) for setting in kept})
    return architecture, config


def resumed_config(settings: RunSettings, architecture: type[Architecture]) -> Any:
    """Returns the config of the run that is being resumed, or None."""
    record = resumed_record(settings, ())
    if record is None or record.identity.get("architecture") != architecture.kind:
        return None
    return make_config(architecture, record.identity["network"], settings.folder)


def _as_the_run_read_it(model: Model, settings: RunSettings) -> Model:
    """An earlier release may have read the same checkpoint with other end tokens or weights."""

    def reading(candidate: Model) -> tuple[Any, ...]:
        block = candidate.block
        free = dict.fromkeys((*block.drop_rates, *block.penalties))
        return block.kind, asdict(block.config) | free, candidate.tokenizer.vocabulary

    if resumed_record(settings, ["init"]):
        with suppress(LmbucketError):  # a damaged model is restored from the checkpoint
            stored = read_model(settings.folder, [])
            if reading(stored) != reading(model):
                return _StandIn(**vars(stored))
    return model


def _opened(settings: RunSettings) -> Model:
    name = str(settings.init)
    try:
        model = open_model(name, [])
    except LmbucketError:
        if not resumed_record(settings, ["init"]):
            raise
        log.info("%s is out of reach, and the run's own folder stands in for it", name)
        return _StandIn(**vars(read_model(settings.folder, [])))
    return _as_the_run_read_it(model, settings)


def _is_preset(block: Architecture, name: str, settings: RunSettings) -> bool:
    """Whether `--model name` describes the block. Only a zoo name fixes the sizes."""
    architecture, preset = find_preset(name)
    if architecture is not type(block):
        return False
    free = {*block.drop_rates, *block.penalties}
    if not preset.dataset:
        free.update(settings.network_flags())
    config = asdict(block.config)
    return all(
        config[setting] == preset.settings[setting] for setting in preset.settings.keys() - free
    )


def _require_agreement(model: Model, wanted: Mapping[str, Any], settings: RunSettings) -> None:
    """Refuses a given setting that differs from the trained model's, unless it may change."""
    block, tokenizer = model.block, model.tokenizer
    actual = asdict(block.config) | asdict(tokenizer.rules) | {"tokenizer": tokenizer.unit}
    asked = {**wanted, **settings.given_of([*TEXT_RULES, "tokenizer"])}
    name = settings.given_of(["model"]).get("model")
    if name:
        asked["model"] = name
        actual["model"] = name if _is_preset(block, name, settings) else f"not {name}"
    for setting, value in asked.items():
        if setting not in (*block.drop_rates, *block.penalties) and actual[setting] != value:
            raise LmbucketError(
                f"--init fixes the model and its tokenizer, and {settings.init} has its own "
                f"{setting} ({actual[setting]}); leave out --{setting.replace('_', '-')}"
            )


def trained_model(settings: RunSettings) -> Model:
    """Returns the model that `--init` names, on no context yet, with the dropout rates and
    penalties of the settings."""
    name = str(settings.init)
    model = _opened(settings)
    earlier_tokenizer = resumed_tokenizer(settings)
    if earlier_tokenizer:  # the run goes on reading its text as it began to
        model = replace(model, tokenizer=model.tokenizer.changed(**asdict(earlier_tokenizer.rules)))
    architecture = type(model.block)
    _require_command(architecture, name, settings.COMMAND)
    wanted = config_settings(architecture, settings.sizes, name)
    _require_agreement(model, wanted, settings)
    config = asdict(model.block.config)
    if config | wanted == config:
        return model
    block = architecture(make_config(architecture, config | wanted, name))
    set_weights(block, get_weights(model.block), name, [])
    return replace(model, block=block)
