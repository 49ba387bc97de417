"""Settings from a TOML file or from JSON."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lmbucket.corpus.reader import read_text
from lmbucket.errors import LmbucketError, unknown_choice

T = TypeVar("T")
MAX_SETTINGS_CHARACTERS = 1 << 20


def _refuse_unknown_keys(given: Any, parsed: Any) -> None:
    """A misspelt key would otherwise leave its default in force, in silence."""
    if is_dataclass(parsed):
        names = [field.name for field in fields(parsed)]
        for name, value in given.items():
            if name not in names:
                raise unknown_choice("setting", name, names)
            _refuse_unknown_keys(value, getattr(parsed, name))
    elif isinstance(parsed, Mapping):
        for name, value in given.items():
            _refuse_unknown_keys(value, parsed[name])


def convert_settings(values: Mapping[str, Any], shape: type[T]) -> T:
    parsed = msgspec.convert(values, shape, dec_hook=lambda kind, value: kind(value))
    _refuse_unknown_keys(values, parsed)
    return parsed


def read_settings(path: Path, shape: type[T]) -> T:
    """Keys are the flags' names, with dashes or underscores."""
    text = read_text(path)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise LmbucketError(f"{path} is over 1 MB, too long for settings; check --config")
    try:
        # Word processors and web pages put no-break spaces where TOML wants plain ones.
        values = msgspec.toml.decode(text.replace("\xa0", " "))
        return convert_settings({key.replace("-", "_"): values[key] for key in values}, shape)
    except (msgspec.DecodeError, LmbucketError, RecursionError) as error:
        raise LmbucketError(f"{path}: {error}") from error
