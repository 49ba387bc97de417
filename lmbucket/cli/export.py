from dataclasses import dataclass
from typing import Literal

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import print_lines
from lmbucket.errors import refuse_settings


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a model, with its vocabulary, in a form that runs without lmbucket."""

    out: str
    """The file to write, the prefix of a symbol's two files, or an existing folder."""
    format: Literal["onnx", "symbol", "gluonnlp"] | None = None
    """Default: gluonnlp for a name that ends in .params, else onnx."""
    force: bool = False
    """Replace files that are not an earlier export."""


def main(flags: Flags) -> None:
    refuse_settings(flags, ["precision"], "exports are float32")
    files = flags.load().export(flags.out, flags.format, force=flags.force)
    print_lines("files", files, flags.json)
