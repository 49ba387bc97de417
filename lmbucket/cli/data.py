from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from lmbucket.cli.arguments import parse, print_json
from lmbucket.corpus.downloads import get_corpus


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
    json: bool = False
    """Print one JSON object."""


def main(argv: list[str]) -> None:
    flags = parse("data", Flags, argv)
    files = [str(path) for path in get_corpus(flags.name, flags.out, flags.mirror)]
    if flags.json:
        print_json({"files": files})
    else:
        print(*files, sep="\n")
