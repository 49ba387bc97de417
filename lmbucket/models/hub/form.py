"""How an architecture stands in transformers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.files.tensors import StoredArray
from lmbucket.models.hub.delimiters import StatedIds
from lmbucket.models.weights import named_parameters

T = TypeVar("T")
CONFIG = "config.json"
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "approx_gelu"),
    "relu": "relu",
}


class HubForm(ABC):
    def stated_ids(self, path: Path) -> StatedIds | None:
        """Those round a text in a config.json, for a left-to-right model. Its config needs a
        `start_id`."""
        return None

    def fitted(self, config: Any, tensors: Mapping[str, StoredArray]) -> Any:
        """The config with what only the weights show."""
        return config

    @abstractmethod
    def config(self, path: Path) -> Any:
        """Ours, from a config.json. It refuses what it cannot heed, before any weights come."""

    @abstractmethod
    def load(
        self,
        block: Any,
        tensors: dict[str, StoredArray],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        """Give a new block its weights."""


def read_json(path: Path, shape: type[T], aliases: Mapping[str, str] | None = None) -> T:
    """`aliases` lead from other names for a key to the key. As in transformers, they beat it."""
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        fields |= {key: fields[alias] for alias, key in (aliases or {}).items() if alias in fields}
        return msgspec.convert(fields, shape, str_keys=True)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LmbucketError(f"cannot use {path} ({error}); restore it") from error


def both_differ(tensors: Mapping[str, StoredArray], first: str, second: str) -> bool:
    """transformers unties two tensors whose stored values differ, whatever the config says."""
    return {first, second} <= tensors.keys() and not np.array_equal(tensors[first], tensors[second])


def require_settings(path: Path, only: Mapping[str, Any]) -> None:
    """Refuse a file that gives any of these settings another value. Null counts as left out."""
    for name, value in read_json(path, dict[str, Any]).items():
        if name in only and value is not None and (value or None) != (only[name] or None):
            raise LmbucketError(
                f"{path}: {name} is {value!r:.60}, and lmbucket has only {only[name]!r}; choose "
                "another checkpoint"
            )


def activation_of(name: str, setting: str, path: Path) -> str:
    require_choice(f"{setting} in {path}:", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def require_no_more_layers(names: Iterable[str], prefix: str, layers: int, folder: Path) -> None:
    if any(name.startswith(f"{prefix}{layers}.") for name in names):
        raise LmbucketError(
            f"{folder}: the weights have more layers than the {layers} of config.json; "
            "check that the two belong together"
        )


def require_shapes(
    block: Any, weights: Mapping[str, Any], sources: Mapping[str, str], folder: Path
) -> None:
    """`sources` holds the checkpoint's name for each parameter."""
    for name, parameter in named_parameters(block).items():
        if name not in weights or weights[name].shape != parameter.shape:
            found = f"has shape {weights[name].shape}" if name in weights else "is missing"
            raise LmbucketError(
                f"{folder}: the tensor {sources[name]} {found}, and config.json calls for "
                f"shape {parameter.shape}; check that they belong together, or fetch them again"
            )
