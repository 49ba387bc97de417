"""Batch n is a pure function of the data, the settings, the seed and n."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from lmbucket.errors import LmbucketError, require_integer

STATE_VERSION = 1
T = TypeVar("T")


def describe_changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """One phrase for each field that differs, nested fields by their dotted names."""
    changes = []
    for name in {**saved, **current}:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            changes += [f"{name}.{change}" for change in describe_changes(was, now)]
        elif was != now:
            changes.append(f"{name} was {was!r} and is now {now!r}")
    return changes


def make_state(fingerprint: Mapping[str, Any], position: Any) -> dict[str, Any]:
    state = {"version": STATE_VERSION, "fingerprint": fingerprint, "position": position}
    return msgspec.json.decode(msgspec.json.encode(state))  # a copy, as JSON would return it


def saved_position(state: Any, fingerprint: Mapping[str, Any]) -> Any:
    """The position in a `make_state` result, if it was saved over the same data and settings."""
    whole = isinstance(state, Mapping) and {"version", "fingerprint", "position"} <= set(state)
    if not whole or not isinstance(state["fingerprint"], Mapping):
        raise LmbucketError("this is not a saved state; pass what state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise LmbucketError(
            f"the state has version {state['version']!r}, and this release reads "
            f"{STATE_VERSION}; upgrade lmbucket"
        )
    changes = describe_changes(state["fingerprint"], make_state(fingerprint, 0)["fingerprint"])
    if changes:
        raise LmbucketError(
            f"cannot resume: {'; '.join(changes)}. Restore the data and settings, or start afresh"
        )
    return state["position"]


class Stream(ABC, Generic[T]):
    """Batches without end, epoch after epoch. `position`, the next one, is the whole state."""

    position: int = 0

    @abstractmethod
    def batch_at(self, position: int) -> T:
        """The batch at a position, whatever was asked for before. Safe to call from a thread."""

    @abstractmethod
    def __len__(self) -> int:
        """Batches in an epoch. Where epochs differ, override `epoch_start` and `epoch_of` too."""

    @property
    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """JSON-able named fields that change whenever the batches would."""

    def epoch_start(self, epoch: int) -> int:
        return epoch * len(self)

    def epoch_of(self, position: int) -> int:
        return position // len(self)

    def epoch(self, epoch: int = 0) -> Iterator[T]:
        """One epoch's batches, leaving `position` alone."""
        return map(self.batch_at, range(self.epoch_start(epoch), self.epoch_start(epoch + 1)))

    def state_dict(self) -> dict[str, Any]:
        return make_state(self.fingerprint, self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = require_integer("position", saved_position(state, self.fingerprint), 0)
