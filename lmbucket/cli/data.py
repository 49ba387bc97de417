from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from lmbucket.cli.output import print_lines
from lmbucket.corpus.public import get_corpus


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Download a public corpus, and check its SHA-256."""

    action: Positional[Literal["get"]]
    name: Positional[str]
    """ptb, tinyshakespeare, or pydoc (Python's own reference, which needs no download)."""
    out: str = "corpora"
    """The folder for its files."""
    mirror: str | None = None
    """Download from MIRROR/FILE in place of the public address."""
    force: bool = False
    """Replace files there that differ from the corpus's."""
    json: bool = False
    """Print one JSON object."""


def main(flags: Flags) -> None:
    files = get_corpus(flags.name, flags.out, flags.mirror, force=flags.force)
    print_lines("files", files, flags.json)
