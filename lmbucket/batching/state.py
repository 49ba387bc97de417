"""The saved place of anything that iterates: {version, fingerprint, position}."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from lmbucket.errors import LmbucketError, require_integer
from lmbucket.randomness import draws_checksum

STATE_VERSION = 1
# `draws_checksum()` on NumPy 1.23 to 2.5. A state names its own only if that is another.
USUAL_DRAWS = 2643549507
State = Mapping[str, Any]


def as_json(value: Any) -> Any:
    """Returns a copy of the value, as it would come back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def describe_changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each field that differs. Nested fields have dotted names."""
    changes = []
    for name in {**saved, **current}:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            changes += [f"{name}.{change}" for change in describe_changes(was, now)]
        elif was != now:
            changes.append(f"{name} was {was!r} and is now {now!r}")
    return changes


class Resumable:
    """Saves a place, and goes back to it only over the same data and settings."""

    @property
    def fingerprint(self) -> dict[str, Any]:
        """JSON-able named fields that change whenever the batches would."""
        raise NotImplementedError

    def _place(self) -> dict[str, Any]:
        """Returns the state's "position", and any fields beside it."""
        raise NotImplementedError

    def _go_to(self, state: State) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Returns the place as a JSON-able dict, which is the same on every rank."""
        state = {"version": STATE_VERSION, "fingerprint": self.fingerprint, **self._place()}
        if draws_checksum() != USUAL_DRAWS:
            state |= {"draws": draws_checksum(), "numpy": np.__version__}
        return as_json(state)

    def load_state_dict(self, state: State) -> None:
        whole = isinstance(state, Mapping) and {"version", "fingerprint", "position"} <= set(state)
        if not whole or not isinstance(state["fingerprint"], Mapping):
            raise LmbucketError("this is not a saved state; pass what state_dict() returned")
        if state["version"] != STATE_VERSION:
            raise LmbucketError(
                f"the state has version {state['version']!r}, and this release reads "
                f"{STATE_VERSION}; upgrade lmbucket"
            )
        if state.get("draws", USUAL_DRAWS) != draws_checksum():
            raise LmbucketError(
                f"cannot resume: NumPy {np.__version__} draws other random numbers than the one "
                "that the state was saved under, so the batches would differ. Install NumPy "
                f"{state.get('numpy', '2.5 or older')}, or start afresh"
            )
        if changes := describe_changes(state["fingerprint"], as_json(self.fingerprint)):
            raise LmbucketError(
                f"cannot resume: {'; '.join(changes)}. Restore the data and settings, or start "
                "afresh"
            )
        try:
            self._go_to(state)
        except LmbucketError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise LmbucketError(
                "the saved position is damaged; pass what state_dict() returned"
            ) from error


def counters(state: State, *names: str) -> list[int]:
    """Returns the named whole numbers of a position that is a dict."""
    return [require_integer(f"the saved {name}", state["position"][name], 0) for name in names]
