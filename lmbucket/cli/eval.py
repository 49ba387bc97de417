from dataclasses import dataclass
from typing import Literal

import tyro

from lmbucket.cli.arguments import parse, print_result
from lmbucket.cli.model_flags import ModelFlags, values_of
from lmbucket.corpus.reader import ReadOptions


@dataclass(frozen=True, kw_only=True)
class Flags(ReadOptions, ModelFlags):
    """Measure a model's perplexity on a text."""

    input: tyro.conf.Positional[str]
    """A text or JSON Lines file, a folder, a prepared store, or - for standard input."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""
    context: Literal["sentence", "stream"] | None = None
    """A fresh state for each sentence, or one carried through the text. Default: as trained."""


def main(argv: list[str]) -> None:
    flags = parse("eval", Flags, argv)
    report = flags.load().evaluate(
        flags.input,
        batch_size=flags.batch_size,
        context=flags.context,
        **values_of(ReadOptions, flags),
    )
    print_result(report, flags.json)
