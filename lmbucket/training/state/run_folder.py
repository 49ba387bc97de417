"""A run's folder: who may write to it, the run's record, and its last few checkpoints."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log
from lmbucket.files import manifests
from lmbucket.files.atomic import remove_partials
from lmbucket.files.tensors import read_tensors, write_tensors
from lmbucket.models.weights import Arrays
from lmbucket.reports.progress import Progress

RUN_VERSION = 1
RECORD = "run.json"
PARAMETERS = "block.params"  # of a user's block, as Gluon saves them


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    identity: dict[str, Any]
    result: dict[str, Any] | None = None  # once the run has ended
    tested_on: dict[str, Any] | None = None


def read_record(folder: Path) -> RunRecord | None:
    """Returns the run's record, or None if it is missing, or damaged beside checkpoints."""
    if not (folder / RECORD).exists():
        return None
    try:
        return manifests.read_manifest(folder / RECORD, "run", RUN_VERSION, RunRecord)
    except LmbucketError as error:
        if isinstance(error, manifests.NewerFormatError) or not Checkpoints(folder).paths():
            raise
        return None


def write_record(folder: Path, record: RunRecord) -> None:
    manifests.write_manifest(folder / RECORD, "run", RUN_VERSION, record)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Locks a new, empty or earlier run's folder. The system frees the lock if we die."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise LmbucketError(
            f"cannot use {folder} as a model folder: {error.strerror}; choose another --out"
        ) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_new = False
            raise LmbucketError(
                f"another run is using {folder}; wait for it to end, or choose another --out"
            ) from None
        others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        if others and read_record(folder) is None:
            if not Checkpoints(folder).paths():
                raise LmbucketError(
                    f"{folder} holds files that no lmbucket run wrote, such as {others[0]}; "
                    "choose a new or empty folder for --out"
                )
            log.warning(
                "warning: %s is damaged or missing; going by the checkpoints", folder / RECORD
            )
        if others:
            remove_partials(folder)
        yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if nothing came of the run
        os.close(descriptor)


CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Header:
    identity: dict[str, Any]
    data_state: dict[str, Any]
    progress: Progress


def flatten(groups: Mapping[str, Arrays]) -> dict[str, np.ndarray]:
    return {
        f"{group}/{name}": array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }


def regroup(arrays: Arrays) -> dict[str, dict[str, np.ndarray]]:
    groups: dict[str, dict[str, np.ndarray]] = {}
    for path, array in arrays.items():
        group, _, name = path.partition("/")
        groups.setdefault(group, {})[name] = array
    return groups


class Checkpoints:
    def __init__(self, model_folder: Path, keep: int = 3) -> None:
        self._folder = model_folder / "checkpoints"
        self._keep = keep

    def paths(self) -> list[Path]:
        """Returns the checkpoints' files, oldest first."""
        return sorted(self._folder.glob(f"step-{'[0-9]' * 10}.safetensors"))

    def save(self, header: Header, arrays: Arrays) -> None:
        remove_partials(self._folder)
        path = self._folder / f"step-{header.progress.step:010}.safetensors"
        text = manifests.encode_manifest("checkpoint", CHECKPOINT_VERSION, header).decode()
        write_tensors(path, arrays, text)
        # Any with a later step were passed over as damaged.
        kept = [checkpoint for checkpoint in self.paths() if checkpoint <= path][-self._keep :]
        for checkpoint in self.paths():
            if checkpoint not in kept:
                checkpoint.unlink()

    def newest(self) -> tuple[Header, Arrays] | None:
        """Returns the newest whole checkpoint, or None if none was ever written."""
        paths = self.paths()
        for path in reversed(paths):
            try:
                arrays, text = read_tensors(path)
                header = manifests.decode_manifest(
                    text, path, "checkpoint", CHECKPOINT_VERSION, Header
                )
                return header, arrays
            except manifests.NewerFormatError:
                raise
            except LmbucketError:
                log.warning("warning: %s is damaged; trying the checkpoint before it", path)
        if paths:
            raise LmbucketError(
                f"every checkpoint in {self._folder} is damaged; restore one, or start a new run "
                "in another folder (--init takes over this one's model)"
            )
        return None
