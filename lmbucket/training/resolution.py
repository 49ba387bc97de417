"""Defaults, then a recipe, then flags or keywords, made into one set of settings."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.text.lines import read_text
from lmbucket.training.settings import RunSettings

S = TypeVar("S", bound=RunSettings)
MAX_SETTINGS_CHARACTERS = 1 << 20


def _refuse_unknown_keys(given: Any, parsed: Any) -> None:
    """A misspelt key would otherwise leave its default in force, in silence."""
    if is_dataclass(parsed):
        names = [field.name for field in fields(parsed) if field.name != "given"]
        for name, value in given.items():
            require_choice("setting", name, names)
            _refuse_unknown_keys(value, getattr(parsed, name))
    elif isinstance(parsed, Mapping):
        for name, value in given.items():
            _refuse_unknown_keys(value, parsed[name])


def _plain(value: Any) -> Any:
    if hasattr(value, "device_id"):  # an MXNet context
        return f"{value.device_type}:{value.device_id}"
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def convert_settings(values: Mapping[str, Any], shape: type[S]) -> S:
    """Returns checked settings of that shape. A value of None stands for the default."""
    given = {name: value for name, value in values.items() if value is not None}
    given["given"] = list(given)
    parsed = msgspec.convert(given, shape, dec_hook=lambda kind, value: kind(value))
    _refuse_unknown_keys(values, parsed)
    return parsed


def _without(table: Any, names: Collection[str]) -> Any:
    """Returns the table without these keys, also within the tables of corpora and tasks."""
    if not isinstance(table, dict):
        return table
    return {
        name: _without(value, names)
        for name, value in table.items()
        if name not in names or isinstance(value, dict)
    }


def _read_recipe(path: Path, shape: type[S], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Keys are the flags' names, with dashes or underscores. A flag beats the file."""
    text = read_text(path)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise LmbucketError(f"{path} is over 1 MB, too long for settings; check --config")
    try:
        # Word processors and web pages put no-break spaces where TOML wants plain ones.
        values = msgspec.toml.decode(text.replace("\xa0", " "))
        values = shape.respelt({key.replace("-", "_"): value for key, value in values.items()})
        displaced = shape.displaced_by(
            {name: value for name, value in flags.items() if value is not None}
        )
        values = _without(values, displaced)
        convert_settings(values, shape)  # here, so that a mistake is named with its file
    except (msgspec.DecodeError, LmbucketError, RecursionError) as error:
        raise LmbucketError(f"{path}: {error}") from error
    return values


def resolve_settings(shape: type[S], flags: Mapping[str, Any]) -> S:
    given = shape.respelt(msgspec.to_builtins(flags, enc_hook=_plain))
    if isinstance(given.get("ctx"), list | tuple):
        given["ctx"] = ",".join(given["ctx"])
    recipe = _read_recipe(Path(given["config"]), shape, given) if given.get("config") else {}
    try:
        return convert_settings(recipe | given, shape)
    except msgspec.ValidationError as error:
        raise LmbucketError(f"bad setting: {error}") from error
