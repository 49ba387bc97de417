"""What a user is told: the error for mistakes, the checks that raise it, and the log."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any, TypeVar

log = logging.getLogger("lmbucket")  # for notices and warnings
Options = TypeVar("Options")


class LmbucketError(ValueError):
    """Bad input, settings or surroundings. The message gives the cause, place and remedy."""


def unknown_choice(what: str, given: object, choices: Iterable[str]) -> LmbucketError:
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return LmbucketError(f"unknown {what} {given!r}{hint}; choose from: {', '.join(names)}")


def require_choice(what: str, given: object, choices: Iterable[Any]) -> None:
    names = list(choices)
    if given not in names:
        raise unknown_choice(what, given, names)


def require_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise LmbucketError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def require_integers(options: object, *names: str, minimum: int = 1) -> None:
    """Applies `require_integer` to each of these attributes that is not None."""
    for name in names:
        if (value := getattr(options, name)) is not None:
            require_integer(name, value, minimum)


def require_fractions(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if not 0 <= value < 1:
            raise LmbucketError(f"{name} must be at least 0 and below 1, not {value!r}")


def refuse_settings(options: Any, names: Collection[str], reason: str) -> None:
    """Refuses a dataclass's fields that would be ignored, unless they stand at their defaults."""
    for field in fields(options):
        if field.name in names and getattr(options, field.name) != field.default:
            raise LmbucketError(f"{reason}; leave out --{field.name.replace('_', '-')}")


def require_keywords(given: Iterable[str], *kinds: Any) -> None:
    """Refuses any `given` name that is a field of none of these dataclasses."""
    names = [field.name for kind in kinds for field in fields(kind)]
    for name in given:
        require_choice("option", name, names)


def options_from(kind: type[Options], values: Mapping[str, Any]) -> Options:
    """Builds the dataclass `kind` from the values that are its fields, and ignores the others."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def mxnet_cause(error: Exception) -> str:
    """Returns the cause with which MXNet's message ends, without the stack trace before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    causes = [line for line in lines if not re.match(r"\[bt\]|Stack trace|File |\d+: ", line)]
    return (causes or lines)[-1].removeprefix("MXNetError: ")


def mxnet_failure(error: Exception) -> str:
    cause = mxnet_cause(error)[:300]
    if re.search("out of memory|Failed to allocate|ALLOC_FAILED|bad_alloc", str(error)):
        return f"MXNet ran out of memory ({cause}); lower --batch-size, or the model's size"
    return f"MXNet failed: {cause}"


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, after it had saved its place."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
