from dataclasses import dataclass
from typing import Literal

import tyro

from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.cli.output import print_result
from lmbucket.inference.cache_options import CacheOptions
from lmbucket.inference.score_options import ContextOptions
from lmbucket.text.reader import UnitOptions


@dataclass(frozen=True, kw_only=True)
class Flags(CacheOptions, UnitOptions, ScoringFlags):
    """Measure a model's perplexity on a text."""

    input: tyro.conf.Positional[str]
    """A text or JSON Lines file, a folder, a prepared store, or - for standard input."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""
    context: Literal["sentence", "stream"] | None = None
    """A fresh state for each sentence, or one carried through the text. Default: as trained."""

    def __post_init__(self) -> None:
        UnitOptions.__post_init__(self)
        CacheOptions.__post_init__(self)


def main(flags: Flags) -> None:
    options = values_of(flags, UnitOptions, CacheOptions, ContextOptions)
    report = flags.load().evaluate(
        flags.input, batch_size=flags.batch_size, context=flags.context, **options
    )
    print_result(report, flags.json)
