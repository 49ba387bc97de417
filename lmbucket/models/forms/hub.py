"""How an architecture stands in transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray, small_slabs
from lmbucket.tokenization.tokenizer import Tokenizer

T = TypeVar("T")
CONFIG = "config.json"
Fetch = Callable[..., list[Path]]  # gives the paths of those named files that the checkpoint has


@dataclass(frozen=True)
class StatedIds:
    """The ids that a config.json gives for the start and the end of a text."""

    start: int | None
    ends: tuple[int, ...]


@dataclass(frozen=True)
class Saved:
    """A checkpoint without its tokenizer, and how that tokenizer must lay out the model's input."""

    files: dict[str, Any]  # the content of each JSON file, by its name
    tensors: dict[str, np.ndarray]
    separators: int | None = None  # between an encoder's two texts; None adds no tokens at all
    has_segments: bool = False
    tags_words: bool = False
    start_id: int | None = None  # that a left-to-right model reads a text after


class HubForm(ABC):
    def stated_ids(self, path: Path) -> StatedIds | None:
        """Returns the start and end tokens that a left-to-right model's config.json gives. Its
        Config then needs a `start_id` and `end_ids`."""
        return None

    def adjust_to_files(self, config: Any, fetch: Fetch) -> Any:
        """Returns the config with the settings that stand in other files than config.json."""
        return config

    def adjust_to_tensors(
        self, config: Any, tensors: Mapping[str, StoredArray], folder: Path
    ) -> Any:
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

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        """Returns the checkpoint from which `config` and `load` would make this block."""
        raise LmbucketError(f"a model of kind {block.kind} cannot be saved for transformers")


def read_json(path: Path, shape: type[T], aliases: Mapping[str, str] | None = None) -> T:
    """Reads a file into a dataclass. `aliases` give a key's other names, which override it."""
    try:
        fields: Any = msgspec.json.decode(path.read_bytes())
        if aliases and isinstance(fields, dict):
            fields |= {key: fields[alias] for alias, key in aliases.items() if alias in fields}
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
