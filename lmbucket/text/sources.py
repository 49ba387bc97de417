"""The files that a path stands for, and how messages name them."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lmbucket.errors import LmbucketError, log

STDIN = Path("-")
STORE_MANIFEST = "store.json"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
# What comes with a published dataset. Most of these words could name a text, but for the capitals.
_ABOUT_THE_DATA = re.compile(
    r"((?i:readme|licen[cs]e)|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS|(MD5|SHA\d+)SUMS)"
    r"(-[A-Z\d.-]+)?([._][a-z]{2})?(?i:\.(md|markdown|rst|txt|html|pdf|cff|bib))?"
    r"|(README|LICEN[CS]E)([_-][\w-]+|[._-][\w.-]+\.(?i:md|markdown|rst|txt))"
    r"|dataset_infos?\.json|dataset-metadata\.json|_SUCCESS|_(common_)?metadata"
)


def place(path: Path, number: int | None = None) -> str:
    """Returns the name that messages give to a file, or to a line of it."""
    name = "standard input" if path == STDIN else str(path)
    return name if number is None else f"{name}, line {number}"


def is_store(path: str | Path) -> bool:
    """Returns whether this is a store's folder, whole or not."""
    return any((Path(path) / name).is_file() for name in (STORE_MANIFEST, "tokens.bin"))


def _is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / "checkpoints").is_dir()


def data_files(path: str | Path, without: Collection[Path] = ()) -> list[Path]:
    """Returns the file itself, or the files under a folder, sorted.

    Left out are hidden ones, a README and its like, stores, runs, and what `without` names.
    """
    if not os.fspath(path):
        raise LmbucketError("an input path is empty; name a file or a folder")
    path = Path(path)
    if path == STDIN:
        return [path]
    if not path.exists():
        raise LmbucketError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    if is_store(path):
        raise LmbucketError(f"{path} is a prepared store; give the text that it was made from")
    files = list(_walk(path, set(), [excluded for excluded in without if excluded.exists()]))
    if not files:
        raise LmbucketError(f"the folder {path} holds no data files; check the path")
    return files


def _walk(folder: Path, seen: set[Path], without: Collection[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links may form a loop
        return
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        name = entry.name.lower()
        if name.startswith((".", "~$")) or name.endswith("~") or name in _SYSTEM_FILES:
            continue
        if entry.exists() and any(map(entry.samefile, without)):
            log.warning("%s is not training text, so it is left out of %s", entry, folder)
        elif entry.is_file() and _ABOUT_THE_DATA.fullmatch(entry.name):
            log.info("%s is about the data, and is skipped; rename it if it is data", entry)
        elif not entry.is_dir():
            yield entry
        elif is_store(entry) or _is_run(entry):
            log.info("%s is a store or a run, not text, and is skipped", entry)
        else:
            yield from _walk(entry, seen, without)
