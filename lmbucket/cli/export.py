from dataclasses import dataclass
from typing import Literal

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import print_lines
from lmbucket.errors import refuse_settings


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a model, with its vocabulary, in a form that runs without lmbucket."""

    out: str
    """The file to write, the prefix of a symbol's two files, or a folder."""
    format: Literal["onnx", "symbol", "gluonnlp", "hf"] | None = None
    """hf is a folder for transformers (default: gluonnlp for a .params file, else onnx)."""
    task: str | None = None
    """Export only this head of an encoder, such as a task's name or masked_words."""
    force: bool = False
    """Replace files that are not an earlier export."""


def main(flags: Flags) -> None:
    refuse_settings(flags, ["precision"], "exports are float32")
    files = flags.load().export(flags.out, flags.format, force=flags.force, task=flags.task)
    print_lines("files", files, flags.json)
