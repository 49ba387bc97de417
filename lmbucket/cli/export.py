from dataclasses import dataclass
from typing import Literal

from lmbucket.cli.arguments import parse, print_json
from lmbucket.cli.model_flags import ModelFlags


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a model, with its vocabulary, in a form that runs without lmbucket."""

    out: str
    """The file to write, the prefix of a symbol's two files, or an existing folder."""
    format: Literal["onnx", "symbol", "gluonnlp"] | None = None
    """Default: gluonnlp for a name that ends in .params, else onnx."""


def main(argv: list[str]) -> None:
    flags = parse("export", Flags, argv)
    files = [str(path) for path in flags.load().export(flags.out, flags.format)]
    if flags.json:
        print_json({"files": files})
    else:
        print(*files, sep="\n")
