from dataclasses import dataclass
from pathlib import Path

import tyro

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import print_result
from lmbucket.errors import LmbucketError
from lmbucket.files.npy import write_rows
from lmbucket.inference.questions import read_questions
from lmbucket.inference.text_options import EmbedOptions, RecordOptions
from lmbucket.ticker import ticking


@dataclass(frozen=True, kw_only=True)
class Flags(EmbedOptions, RecordOptions, ModelFlags):
    """Write an encoder's vector for each text, in input order, as one (texts, width) array."""

    input: tyro.conf.Positional[str] = "-"
    """A text a line, a table, JSON or Parquet; a folder; or - for standard input."""
    out: Path
    """The file to write, whose name ends in .npy. An earlier one is replaced."""

    def __post_init__(self) -> None:
        EmbedOptions.__post_init__(self)
        RecordOptions.__post_init__(self)
        if self.out.suffix != ".npy" or self.out.is_dir():
            raise LmbucketError(f"--out is {self.out}; name a file that ends in .npy")


def main(flags: Flags) -> None:
    scorer = flags.load().encoder_scorer()
    from lmbucket.inference.predicting import chosen_embedder, embeddings  # which loads MXNet

    questions = read_questions(flags.input, flags, None)
    # Paced, so that progress is told as it goes.
    vectors = embeddings(scorer, chosen_embedder(scorer, flags), questions, lambda: True)
    texts, width = write_rows(flags.out, ticking(vectors, "embedded", len))
    print_result({"file": str(flags.out), "texts": texts, "width": width}, flags.json)
