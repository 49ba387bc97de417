from dataclasses import dataclass

import tyro

from lmbucket.cli.model_flags import EndFlags, ScoringFlags, values_of
from lmbucket.cli.output import cell, print_json, print_result
from lmbucket.inference.score_options import ContextOptions


@dataclass(frozen=True, kw_only=True)
class Flags(EndFlags, ScoringFlags):
    """Measure how often the model finds the good sentence of a minimal pair the likelier."""

    input: tyro.conf.Positional[str]
    """BLiMP's JSON Lines, other JSON, a table, Parquet, or a folder of them."""
    good: str = "sentence_good"
    """The field or column of the acceptable sentence."""
    bad: str = "sentence_bad"
    """That of the other."""
    group: str | None = None
    """A field to report by, such as BLiMP's UID or linguistics_term."""
    header: bool = True
    """With --no-header, a table's columns are the good sentence, the bad one, then any --group."""
    format: str | None = None
    """jsonl, json, parquet, tsv, csv, plain-tsv, quoted-tsv or semicolon-csv, if it is unclear."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark, if not UTF-8."""
    skip_bad_records: bool = False
    """Go on past records that cannot be read. They are counted, and the first few are named."""


def main(flags: Flags) -> None:
    report = flags.load().pairs(
        flags.input,
        good=flags.good,
        bad=flags.bad,
        group=flags.group,
        header=flags.header,
        format=flags.format,
        encoding=flags.encoding,
        skip_bad_records=flags.skip_bad_records,
        batch_size=flags.batch_size,
        **values_of(flags, EndFlags, ContextOptions),
    )
    if flags.json:
        print_json(report)
        return
    groups = report.pop("groups")
    print_result(report, as_json=False)
    for name, rates in groups.items():
        print(f"{rates['accuracy']:.4f}\t{rates['pairs']}\t{cell(name)}")
