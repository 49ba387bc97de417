"""A run's checkpoints: one checksummed file each, of which the last few are kept."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.atomic import remove_partials
from lmbucket.errors import LmbucketError
from lmbucket.manifests import NewerFormatError, decode_manifest, encode_manifest
from lmbucket.tensor_file import read_tensors, write_tensors
from lmbucket.training.progress import Progress

CHECKPOINT_VERSION = 1
Arrays = Mapping[str, np.ndarray]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Header:
    identity: dict[str, Any]
    data_state: dict[str, Any]
    progress: Progress


def flatten(groups: Mapping[str, Arrays]) -> dict[str, np.ndarray]:
    return {f"{group}/{name}": own[name] for group, own in groups.items() for name in own}


def regroup(arrays: Arrays) -> dict[str, dict[str, np.ndarray]]:
    groups: dict[str, dict[str, np.ndarray]] = {}
    for path, array in arrays.items():
        group, _, name = path.partition("/")
        groups.setdefault(group, {})[name] = array
    return groups


class Checkpoints:
    def __init__(self, model_folder: Path, keep: int = 3) -> None:
        self._folder, self._keep = model_folder / "checkpoints", keep

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder.glob(f"step-{'[0-9]' * 10}.safetensors"))

    def save(self, header: Header, arrays: Arrays) -> None:
        remove_partials(self._folder)
        path = self._folder / f"step-{header.progress.step:010}.safetensors"
        text = encode_manifest("checkpoint", CHECKPOINT_VERSION, header).decode()
        write_tensors(path, arrays, text)
        # Any with a later step were passed over as damaged.
        kept = [each for each in self.paths() if each <= path][-self._keep :]
        for each in self.paths():
            if each not in kept:
                each.unlink()

    def newest(self) -> tuple[Header, Arrays] | None:
        """The newest one that is whole, or None if none was ever written."""
        paths = self.paths()
        for path in reversed(paths):
            try:
                arrays, text = read_tensors(path)
                return decode_manifest(text, path, "checkpoint", CHECKPOINT_VERSION, Header), arrays
            except NewerFormatError:
                raise
            except LmbucketError:
                log.warning("warning: %s is damaged; trying the checkpoint before it", path)
        if paths:
            raise LmbucketError(
                f"every checkpoint in {self._folder} is damaged; restore one, or start a new run "
                "in another folder (--init takes over this one's model)"
            )
        return None
