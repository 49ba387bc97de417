"""The model that a run starts from: a preset's, or the one that `--init` names."""

import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model, read_model
from lmbucket.models.registry import find_preset, make_config, own_settings, preset_config, presets
from lmbucket.models.sources import open_model
from lmbucket.models.weights import get_weights, named_parameters, set_weights, value_of
from lmbucket.tokenization.tokenizer import TEXT_RULES
from lmbucket.training.settings import RunSettings
from lmbucket.training.state.earlier import resumed_record, resumed_tokenizer


class _StandIn(Model):
    """A run's own model, in place of the one that it began from."""


def first_weights(settings: RunSettings, start: Model | None) -> int:
    """A checksum of those that `--init` gave."""
    if isinstance(start, _StandIn) and (record := resumed_record(settings, ["init"])):
        return record.identity.get("first weights", 0)
    checksum = 0
    for parameter in named_parameters(start.block).values() if start else ():
        checksum = zlib.crc32(value_of(parameter).data, checksum)
    return checksum


def _require_command(architecture: type[Architecture], name: str, command: str) -> None:
    if architecture.command is None:
        raise LmbucketError(f"{name} holds a block of your own; train it with BucketingModule.fit")
    if architecture.command != command:
        own = ", ".join(own for own, each, _ in presets() if each.command == command)
        raise LmbucketError(
            f"{name} is trained by `lmbucket {architecture.command}`; `{command}` has {own}"
        )


def fresh_config(settings: RunSettings, name: str) -> tuple[Any, Any]:
    """The architecture and its config, before the size of the vocabulary is known."""
    architecture = find_preset(name)[0]
    _require_command(architecture, name, settings.COMMAND)
    return architecture, preset_config(name, 1, **settings.sizes)


def _as_the_run_read_it(model: Model, settings: RunSettings) -> Model:
    """An earlier release may have read the same checkpoint with other end tokens or weights."""

    def reading(candidate: Model) -> tuple[Any, ...]:
        block = candidate.block
        free = dict.fromkeys((*block.drop_rates, *block.penalties))
        return block.kind, asdict(block.config) | free, candidate.tokenizer.vocabulary

    if resumed_record(settings, ["init"]):
        with suppress(LmbucketError):  # a damaged model is restored from the checkpoint
            if reading(stored := read_model(settings.folder, [])) != reading(model):
                return _StandIn(**vars(stored))
    return model


def trained_model(settings: RunSettings) -> Model:
    """On no context yet. Its dropout rates and penalties follow the settings, and any other
    that is given must agree."""
    name = str(settings.init)
    try:
        model = open_model(name, [])
    except LmbucketError:
        if not resumed_record(settings, ["init"]):
            raise
        log.info("%s is out of reach, and the run's own folder stands in for it", name)
        model = _StandIn(**vars(read_model(settings.folder, [])))
    else:
        model = _as_the_run_read_it(model, settings)
    if earlier := resumed_tokenizer(settings):  # the run goes on reading its text as it began to
        model = replace(model, tokenizer=model.tokenizer.changed(**asdict(earlier.rules)))
    architecture, tokenizer = type(model.block), model.tokenizer
    _require_command(architecture, name, settings.COMMAND)
    wanted = own_settings(architecture, settings.sizes, name)
    free = (*architecture.drop_rates, *architecture.penalties)
    config = asdict(model.block.config)
    own = {**config, **asdict(tokenizer.rules), "tokenizer": tokenizer.unit}
    asked = wanted | settings.given_of([*TEXT_RULES, "tokenizer"])
    if named := settings.given_of(["model"]).get("model"):
        other, preset = find_preset(named)
        marks = {
            n: v for n, v in preset.settings.items() if preset.dataset or n not in settings.SIZES
        }
        agrees = other is architecture and all(config[n] == marks[n] for n in marks.keys() - free)
        own["model"], asked["model"] = named if agrees else f"not {named}", named
    for setting, value in asked.items():
        if setting not in free and own[setting] != value:
            raise LmbucketError(
                f"--init fixes the model and its tokenizer, and {name} has its own {setting} "
                f"({own[setting]}); leave out --{setting.replace('_', '-')}"
            )
    if config | wanted == config:
        return model
    block = architecture(make_config(architecture, config | wanted, name))
    set_weights(block, get_weights(model.block), name, [])
    return replace(model, block=block)
