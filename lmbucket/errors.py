"""The error for every mistake that a user can mend, and the checks that raise it."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class LmbucketError(ValueError):
    """Bad input, settings or surroundings. The message gives the cause, place and remedy."""


def unknown_choice(what: str, given: object, choices: Iterable[str]) -> LmbucketError:
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return LmbucketError(f"unknown {what} {given!r}{hint}; choose from: {', '.join(names)}")


def require_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise LmbucketError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def require_fraction(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise LmbucketError(f"{name} must be at least 0 and below 1, not {value!r}")


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, after it had saved its place."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
