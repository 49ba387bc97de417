"""The settings of predicting and embedding, for the commands and for Python alike."""

from dataclasses import dataclass
from typing import get_args

from lmbucket.errors import LmbucketError, require_choice, require_integers
from lmbucket.models.pooling import Pooling
from lmbucket.text.reader import FORMATS


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """How to read the texts. Each record gets an answer, so a bad one cannot be skipped."""

    field: str = "text"
    """The JSON field or table column that holds the text."""
    header: bool = True
    """With --no-header, a table's first column is the text. A label may follow."""
    format: str | None = None
    """text, jsonl, json, tsv, csv, parquet or conll, if the name does not say."""
    encoding: str | None = None
    """The encoding of files without a byte-order mark, if not UTF-8."""

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("format", self.format, [*FORMATS, "conll"])
        if not self.header and self.field != RecordOptions.field:
            raise LmbucketError("without a header, no column has a name; leave out --field")


@dataclass(frozen=True, kw_only=True)
class EmbedOptions:
    pooling: Pooling | None = None
    """How the tokens make one vector (default: the checkpoint's own way, or the mean)."""
    normalize: bool | None = None
    """Whether each vector is scaled to length 1 (default: as the checkpoint says, or not)."""
    max_length: int | None = None
    """The most tokens that are read of a text (default: the checkpoint's, or all positions)."""

    def __post_init__(self) -> None:
        if self.pooling is not None:
            require_choice("pooling", self.pooling, get_args(Pooling))
        if self.normalize not in (None, True, False):
            raise LmbucketError(f"normalize must be True or False, not {self.normalize!r}")
        require_integers(self, "max_length", minimum=3)
