from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from lmbucket.batching.language.inspection import inspect_corpus
from lmbucket.batching.language.sentences import BucketOptions
from lmbucket.cli.output import print_result
from lmbucket.tokenization.tokenizer import TextOptions


@dataclass(frozen=True, kw_only=True)
class Flags(BucketOptions, TextOptions):
    """Show a corpus's lengths, buckets, padding and unknown words."""

    input: Positional[str]
    """The training text or store."""
    valid: str | None = None
    """Validation data, to check for unknown words and for sentences of the training data."""
    test: str | None = None
    """Test data, checked in the same way."""
    plot: str | None = None
    """Draw lengths against buckets into this .png, .svg or .pdf file."""
    force: bool = False
    """Replace a file there that is not an earlier plot."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        TextOptions.__post_init__(self)
        BucketOptions.__post_init__(self)


def _print_report(result: dict[str, Any]) -> None:
    """Prints the plain fields, and then the three lists about buckets as one table."""
    table = [result.pop(key) for key in ("buckets", "bucket_sentences", "bucket_batch_sizes")]
    del result["length_histogram"]
    print_result(result, as_json=False)
    print(f"\n{'bucket':>8}{'sequences':>12}{'batch size':>12}")
    for bucket, sequences, batch_size in zip(*table, strict=True):
        print(f"{bucket:>8,}{sequences:>12,}{batch_size:>12,}")


def main(flags: Flags) -> None:
    if flags.plot:
        from lmbucket.reports import figures  # matplotlib is slow to load

        figures.picture_format(flags.plot)
        if not flags.force:
            figures.require_replaceable(flags.plot)
    held_out = {name: path for name, path in (("valid", flags.valid), ("test", flags.test)) if path}
    result = inspect_corpus(flags.input, flags, flags, held_out)
    if flags.plot:
        figures.save_length_plot(result, flags.plot)
    if flags.json:
        print_result(result, as_json=True)
    else:
        _print_report(result)
