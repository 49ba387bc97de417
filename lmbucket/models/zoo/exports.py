"""What stands beside an exported file, and the checks on it when it is opened again."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError
from lmbucket.files.manifests import read_manifest

EXPORT_VERSION = 1
# What each adds to the exported file's name.
DESCRIPTION = ".export.json"
VOCABULARY = ".vocab"
TOKENIZER = ".tokenizer"
HEADS = ".heads"


@dataclass(frozen=True)
class Description:
    """What an export says of itself in FILE.export.json, since arrays cannot say it."""

    kind: str
    config: dict[str, Any]
    context: ContextRule
    details: dict[str, Any]  # what the format's own loader needs
    checksums: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each of its files

    @property
    def checksums_by_ending(self) -> dict[str, int]:
        """The checksums, by what each file adds to the first one's name.

        So the files may all be renamed together.
        """
        name = min(self.checksums, key=len, default="")
        return {file.removeprefix(name): checksum for file, checksum in self.checksums.items()}


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def checked_description(params: Path) -> Description | None:
    """Returns an exported .params file's description, or None if it has none.

    Raises an error if any file of the export has changed.
    """
    place = beside(params, DESCRIPTION)
    if not (place.is_file() and params.is_file()):
        return None
    description = read_manifest(place, "export", EXPORT_VERSION, Description)
    for ending, checksum in description.checksums_by_ending.items():
        file = params.parent / f"{params.name}{ending}"
        if ending == VOCABULARY and not file.exists():  # the tokenizer holds the same
            continue
        if not file.is_file():
            raise LmbucketError(f"{file} is missing, and {place} lists it; copy the whole export")
        if checksum_of(file) != checksum:
            raise LmbucketError(
                f"{file} has changed since it was exported (its checksum in {place.name} does not "
                f"match); restore it, or remove {place} if the change is yours"
            )
    return description
