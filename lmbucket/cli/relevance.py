from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import tyro
from more_itertools import chunked

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import cell, print_json
from lmbucket.errors import LmbucketError, refuse_settings
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.tables import read_rows

_PAIRS_AT_A_TIME = 4096


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Print the probability that each passage is relevant to its query, in input order."""

    input: tyro.conf.Positional[str | None] = None
    """A table, JSON or Parquet with a query and a passage, or - for standard input."""
    query: str | None = None
    """With --passage, score this one pair in place of a file."""
    passage: str | None = None
    """The passage for --query."""
    head: Literal["relevance", "ranking"] = "relevance"
    """The ranking head reads <sep> in a passage as the end of a field."""
    header: bool = True
    """With --no-header, a table's columns are the query, the passage, and perhaps a label."""
    format: str | None = None
    """jsonl, json, parquet, tsv, csv, plain-tsv, quoted-tsv or semicolon-csv, if it is unclear."""
    encoding: str | None = None
    """The encoding of a file without a byte-order mark, if not UTF-8."""
    skip_bad_records: bool = False
    """Go on past rows that cannot be read. They are counted, and the first few are named."""


def _pairs(flags: Flags) -> Iterator[tuple[str, str]]:
    if flags.input is None and flags.query is not None and flags.passage is not None:
        file_flags = "format", "encoding", "skip_bad_records"
        refuse_settings(flags, file_flags, "--query and --passage read no file")
        if not flags.header:
            raise LmbucketError("--query and --passage read no file; leave out --no-header")
        return iter([(flags.query, flags.passage)])
    if flags.input is None or flags.query is not None or flags.passage is not None:
        raise LmbucketError("give either a file of pairs, or both --query and --passage")
    rows = read_rows(
        flags.input,
        ("query", "passage"),
        last_number="label",
        header=flags.header,
        format=flags.format,
        encoding=flags.encoding,
        bad=BadRecords(flags.skip_bad_records),
    )
    return ((row.values["query"], row.values["passage"]) for row in rows)


def main(flags: Flags) -> None:
    pairs = _pairs(flags)
    model = flags.load()
    for chunk in chunked(pairs, _PAIRS_AT_A_TIME):
        for (query, passage), score in zip(chunk, model.relevance(chunk, flags.head), strict=True):
            if flags.json:
                print_json({"query": query, "passage": passage, "score": score})
            else:
                print(f"{score:.4f}\t{cell(query)}\t{cell(passage)}")
