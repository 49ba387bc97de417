from dataclasses import dataclass

from tyro.conf import Positional

from lmbucket.cli.output import print_result
from lmbucket.corpus.prepare import prepare
from lmbucket.corpus.unknown import unknown_report
from lmbucket.tokenization.tokenizer import TextOptions


@dataclass(frozen=True, kw_only=True)
class Flags(TextOptions):
    """Tokenize text into a memory-mapped store."""

    inputs: Positional[list[str]]
    """Text, JSON, TSV, CSV or Parquet files, compressed or not; folders of them; or -."""
    out: str
    """The store's folder. An earlier store there is replaced."""
    json: bool = False
    """Print one JSON object."""


def main(flags: Flags) -> None:
    store = prepare(flags.inputs, flags.out, flags)
    print_result(store.summary() | unknown_report(store, flags.out), flags.json)
