"""Who may write to a model folder, and the record of the run that does."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmbucket.atomic import remove_partials
from lmbucket.errors import LmbucketError
from lmbucket.manifests import read_manifest, write_manifest

RUN_VERSION = 1
RECORD = "run.json"


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    identity: dict[str, Any]
    result: dict[str, Any] | None = None  # once the run has ended
    tested_on: dict[str, Any] | None = None


def read_record(folder: Path) -> RunRecord | None:
    if not (folder / RECORD).exists():
        return None
    return read_manifest(folder / RECORD, "run", RUN_VERSION, RunRecord)


def write_record(folder: Path, record: RunRecord) -> None:
    write_manifest(folder / RECORD, "run", RUN_VERSION, record)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a new, empty or earlier run's folder. The lock is the kernel's, and dies with us."""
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
            raise LmbucketError(
                f"{folder} holds files that no lmbucket run wrote, such as {others[0]}; "
                "choose a new or empty folder for --out"
            )
        if others:
            remove_partials(folder)
        yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if nothing came of the run
        os.close(descriptor)
