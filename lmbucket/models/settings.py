"""How a model's Config declares a setting: its default, its check and its flag, in one line.

Nothing here needs MXNet, so that `--help` can list the flags without loading it.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any

from lmbucket.errors import LmbucketError, require_integer

Settings = Mapping[str, Any]
Check = Callable[[str, Any], object]  # raises if the setting of this name cannot have this value


@dataclass(frozen=True)
class Preset:
    """What a name for `--model` stands for. One with a `dataset` is in GluonNLP's zoo."""

    settings: Settings = field(default_factory=dict)
    dataset: str | None = None  # of the pretrained weights that the bare name means
    derived_defaults: Callable[[Settings], Settings] = dict  # from the settings that were chosen
    hub: str | None = None  # where those weights are, if not in GluonNLP's store


def setting(default: Any = MISSING, *, check: Check | None = None, flag: str | None = None) -> Any:
    """Returns a field for a Config. With `flag`, its help text, the setting becomes a flag of the
    command that trains the model, and serves every Config that has a field of that name."""
    return field(default=default, metadata={"check": check, "flag": flag})


def size(default: Any = MISSING, *, minimum: int = 1, flag: str | None = None) -> Any:
    """Returns a field for a whole number."""
    return setting(default, check=partial(require_integer, minimum=minimum), flag=flag)


def rate(default: float | None, *, flag: str | None = None) -> Any:
    """Returns a field for a dropout rate."""
    return setting(default, check=_require_rate, flag=flag)


def _require_rate(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise LmbucketError(f"{name} must be at least 0 and below 1, not {value!r}")


def check_settings(config: Any) -> None:
    """Runs the checks that a dataclass's fields declare. None passes them all."""
    for declared in fields(config):
        check = declared.metadata.get("check")
        value = getattr(config, declared.name)
        if check is not None and value is not None:
            check(declared.name, value)


def reset_if_default(config: Any, **defaults: Any) -> None:
    """Sets a frozen Config's fields to None where they hold what None stands for.

    Each model then has one spelling, and a rate that equals `dropout` follows a later --dropout.
    """
    for name, value in defaults.items():
        if getattr(config, name) == value:
            object.__setattr__(config, name, None)
