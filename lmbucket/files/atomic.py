"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from lmbucket.errors import LmbucketError

PARTIAL_SUFFIX = ".partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


def _remove_abandoned(path: Path) -> None:
    """Frees the disk space of earlier writers to this path that were killed."""
    for partial in path.parent.glob(f".{escape(path.name)}.*{PARTIAL_SUFFIX}"):
        number = partial.name.removeprefix(f".{path.name}.").removesuffix(PARTIAL_SUFFIX)
        try:
            process = int(number.partition("-")[0])
            if process == os.getpid():  # in a container, each run has the same number
                raise ProcessLookupError
            os.kill(process, 0)  # sends nothing: it only asks whether the process exists
        except ProcessLookupError:
            _remove(partial)
        except (ValueError, OverflowError, PermissionError):
            continue


def partial_path(path: Path, role: str = "") -> Path:
    """Returns a hidden sibling, which the next writer clears if this process is killed."""
    owner = f"{os.getpid()}-{role}" if role else str(os.getpid())
    return path.with_name(f".{path.name}.{owner}{PARTIAL_SUFFIX}")


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yields a hidden sibling of `path` to make a file or folder at, then syncs and renames it.

    A file replaces an existing file; a folder replaces only an empty folder.
    """
    path = Path(path).absolute()
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _sync(written)
        partial.replace(path)
        _sync(path.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk space" if full else "check the path and its permissions"
        raise LmbucketError(
            f"cannot write {path}: {error.strerror or error}. Earlier files are intact; "
            f"{remedy} and run the command again"
        ) from error
    finally:
        _remove(partial)


def write_atomically(path: str | Path, content: bytes | str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_partials(folder: Path) -> None:
    """Clears what killed writers left in a folder that the caller has to itself."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _remove(partial)
