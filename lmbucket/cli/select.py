from dataclasses import dataclass

import tyro

from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.cli.output import print_json, print_record
from lmbucket.errors import log
from lmbucket.inference.score_options import ContextOptions
from lmbucket.text.reader import UnitOptions


@dataclass(frozen=True, kw_only=True)
class Flags(UnitOptions, ScoringFlags):
    """Print the records that are most like the model's own text, as they came and in order."""

    input: tyro.conf.Positional[str]
    """The pool: text, JSON, a table, Parquet, a folder of them, or - for standard input."""
    keep: str
    """How many records, such as 1000, or what share of them, such as 10%."""
    against: str | None = None
    """A model of general text, to rank by Moore and Lewis's difference of cross-entropies."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""


def main(flags: Flags) -> None:
    options = values_of(flags, UnitOptions, ContextOptions)
    selection = flags.load().select(
        flags.input, flags.keep, against=flags.against, batch_size=flags.batch_size, **options
    )
    if flags.json:
        print_json({**selection.summary, "selected": list(selection)})
    else:
        for record in selection:
            print_record(record)
    report = (
        "kept {kept:,} of {records:,} records, up to {cutoff:.4f} nats a character; their mean is "
        "{mean_kept:.4f}, and the pool's {mean:.4f}"
    )
    log.info(report.format(**selection.summary))
