"""The settings of scoring, for the command and for Python alike."""

import re
from dataclasses import dataclass
from typing import Literal

from lmbucket.errors import LmbucketError, refuse_settings
from lmbucket.models.pll import Pll
from lmbucket.text.reader import Reading, UnitOptions, text_reading
from lmbucket.tokenization.splitting import TextRules


@dataclass(frozen=True, kw_only=True)
class ContextOptions:
    """What a model sees of a text when it scores a token."""

    pll: Pll | None = None
    """What BERT masks to score a token: its word's later pieces too (the default), or it alone."""
    stride: int | None = None
    """How far a decoder's window moves over a longer text (default: half of it)."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    per_token: bool = False
    """Add each token's surprisal."""
    per_word: bool = False
    """Add each word's surprisal, the sum of its tokens'; in JSON, with its character offsets."""
    trailing_spaces: bool = False
    """With --per-word, a word pays for the space after it, and not for the one before."""
    bits: bool = False
    """Give surprisals in bits. The log-probability stays in nats."""
    prefix: str = ""
    """Context before each text, which is not scored."""
    joiner: str | None = None
    """What stands between a prefix and its text (default: a space, but not before , or after ()."""
    eos: bool = True
    """Score the end token after each text. Leave it out for fragments and forced choices."""
    context: Literal["sentence", "stream"] = "sentence"
    """A fresh state for each sentence, or one carried through the whole input."""

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str):
            raise LmbucketError(
                "prefix must be a string, or for a list of texts one string each, not "
                f"{type(self.prefix).__name__}"
            )
        if not isinstance(self.joiner, str | None):
            raise LmbucketError(f"joiner must be a string, not {type(self.joiner).__name__}")
        if not self.per_word:
            refuse_settings(self, ["trailing_spaces"], "without --per-word there are no words")
        if not (self.per_word or self.per_token):
            refuse_settings(self, ["bits"], "only --per-word and --per-token give surprisals")
        if self.context == "stream":
            refuse_settings(
                self, ["trailing_spaces"], "spaces move within a sentence, not a stream"
            )


@dataclass(frozen=True, kw_only=True)
class InputOptions(UnitOptions):
    prefix_field: str | None = None
    """The field or column that holds each record's own prefix."""
    separate_lines: bool = False
    """Score each line alone, though the model was trained with --join-lines."""
    shard: str | None = None
    """I/N takes every Nth record, beginning with the Ith; both count from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unit not in (None, "line"):
            refuse_settings(self, ["separate_lines"], f"a text is a {self.unit}, not a line")
        self.parsed_shard()

    def reading(self, rules: TextRules, whole_records: bool) -> Reading:
        """Returns how to read the input's files. A second field is the prefix."""
        unit = self.unit or ("line" if self.separate_lines else rules.text_unit)
        more_fields = [] if self.prefix_field is None else [self.prefix_field]
        return text_reading(
            self, *more_fields, keeps_blanks=True, unit=unit, whole_records=whole_records
        )

    def parsed_shard(self) -> tuple[int, int]:
        """Returns the shard's index, and the number of shards."""
        if self.shard is None:
            return 0, 1
        numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(self.shard))
        if not numbers or int(numbers[1]) >= int(numbers[2]):
            raise LmbucketError(
                f'shard must be "I/N" with I from 0 to N - 1, such as "0/8", not {self.shard!r}'
            )
        return int(numbers[1]), int(numbers[2])
