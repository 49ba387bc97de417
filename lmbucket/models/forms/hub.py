"""How an architecture stands in transformers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray, small_slabs

T = TypeVar("T")
CONFIG = "config.json"


@dataclass(frozen=True)
class StatedIds:
    """The ids that a config.json gives for the start and the end of a text."""

    start: int | None
    ends: tuple[int, ...]


class HubForm(ABC):
    def stated_ids(self, path: Path) -> StatedIds | None:
        """Returns the start and end tokens that a left-to-right model's config.json gives. Its
        Config then needs a `start_id`."""
        return None

    def adjust_to_tensors(self, config: Any, tensors: Mapping[str, StoredArray]) -> Any:
        """Returns the config with the settings that only the weights show."""
        return config

    @abstractmethod
    def config(self, path: Path) -> Any:
        """Returns our Config for a config.json, or refuses a setting that it cannot heed."""

    @abstractmethod
    def load(
        self,
        block: Any,
        tensors: dict[str, StoredArray],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        """Gives a new block its weights."""


def read_json(path: Path, shape: type[T], aliases: Mapping[str, str] | None = None) -> T:
    """Reads a file into a dataclass. `aliases` give a key's other names, which override it."""
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        fields |= {key: fields[alias] for alias, key in (aliases or {}).items() if alias in fields}
        return msgspec.convert(fields, shape, str_keys=True)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LmbucketError(f"cannot use {path} ({error}); restore it") from error


def present_and_different(tensors: Mapping[str, StoredArray], first: str, second: str) -> bool:
    """transformers unties two tensors whose stored values differ, whatever the config says."""
    if not {first, second} <= tensors.keys():
        return False
    if tensors[first].shape != tensors[second].shape:
        return True
    return not all(map(np.array_equal, small_slabs(tensors[first]), small_slabs(tensors[second])))


def require_settings(path: Path, supported: Mapping[str, Any]) -> None:
    """Refuses a file that gives these settings other values. Null counts as left out."""
    for name, value in read_json(path, dict[str, Any]).items():
        if name not in supported or value is None:
            continue
        both_are_off = not value and not supported[name]  # false, null and {} say the same
        if value != supported[name] and not both_are_off:
            raise LmbucketError(
                f"{path}: {name} is {value!r:.60}, and lmbucket has only {supported[name]!r}; "
                "choose another checkpoint"
            )
