import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.cli.output import cell, figures_cell, print_json, print_record
from lmbucket.errors import LmbucketError, refuse_settings
from lmbucket.inference.score_options import ContextOptions, InputOptions, ScoreOptions
from lmbucket.models.perplexity import perplexity
from lmbucket.text.lines import Record
from lmbucket.text.reader import Reading
from lmbucket.text.sources import STDIN, is_store, place
from lmbucket.text.writing import Copier, Copy, copied_lines, json_object, with_field
from lmbucket.ticker import ticking
from lmbucket.tokenization.special_tokens import EOS
from lmbucket.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmbucket.inference.scoring import Score


@dataclass(frozen=True, kw_only=True)
class Flags(InputOptions, ScoreOptions, ScoringFlags):
    """Print each text's log-probability, tokens, perplexity and text, in input order."""

    input: tyro.conf.Positional[tuple[str, ...]] = ("-",)
    """Files of text or records, folders, prepared stores, or - for standard input."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""
    max_perplexity: float | None = None
    """Act as a filter: print only the texts with at most this perplexity."""
    min_perplexity: float | None = None
    """Act as a filter: print only those with at least this one, which drops repetitive spam."""
    annotate: str | None = None
    """Print each record whole, as JSON, with its scores added under this field."""

    def __post_init__(self) -> None:
        InputOptions.__post_init__(self)
        ScoreOptions.__post_init__(self)
        for name in ("max_perplexity", "min_perplexity"):
            limit = getattr(self, name)
            if limit is not None and not limit >= 1:
                raise LmbucketError(f"no perplexity is below 1; give a larger {name} than {limit}")
        if self.max_perplexity and (self.min_perplexity or 1) > self.max_perplexity:
            raise LmbucketError("--min-perplexity is above --max-perplexity; swap them")
        if self.filters and not self.json and self.annotate is None:
            reason = "a filter prints only the text, without --json or --annotate"
            refuse_settings(self, ["per_token", "per_word"], reason)
        if "" in (*self.input, self.annotate):
            raise LmbucketError("an input path or the field to annotate is empty; name it")
        if self.input.count("-") > 1:
            raise LmbucketError("standard input can be read only once; give one -")

    @property
    def filters(self) -> bool:
        return self.max_perplexity is not None or self.min_perplexity is not None


def _passes(score: "Score", flags: Flags, tokenizer: Tokenizer) -> bool:
    """Returns whether a text's perplexity is within the limits, if there are any.

    An unknown word is one cheap token, so junk would pass unless it paid for its spelling.
    """
    if not flags.filters:
        return True
    measured = perplexity(score.spelling_cost(tokenizer).nats - score.logprob, score.tokens)
    if measured is None:
        return False
    return (flags.min_perplexity or 0) <= measured <= (flags.max_perplexity or math.inf)


def _figures(score: "Score", tokenizer: Tokenizer) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "logprob": score.logprob,
        "tokens": score.tokens,
        "unknown": score.unknown,
        "perplexity": score.perplexity,
        "spelling": score.spelling_cost(tokenizer).nats,
    }
    if score.per_token is not None:
        figures["per_token"] = [
            {"token": token, "surprisal": surprisal} for token, surprisal in score.per_token
        ]
    if score.per_word is not None:
        figures["per_word"] = [word._asdict() for word in score.per_word]
    return figures


def _as_row(score: "Score") -> str:
    shown = "-" if score.perplexity is None else f"{score.perplexity:.2f}"
    columns = [f"{score.logprob:.4f}", str(score.tokens), shown, cell(score.text)]
    if score.per_token is not None:
        columns.append(figures_cell(score.per_token))
    if score.per_word is not None:
        words = [(word.word or EOS, word.surprisal) for word in score.per_word]
        columns.append(figures_cell(words))
    return "\t".join(columns)


def _kept_copies(
    scores: Iterable["Score"], paths: list[Path], tokenizer: Tokenizer, reading: Reading
) -> Iterator[Copy]:
    # Any text of such a store may hold line breaks, and the first is printed before that is known.
    as_json = any(is_store(path) and Tokenizer.load(path).rules.reads_whole for path in paths)
    copier = Copier(reading, as_json, with_columns=False)
    for score in scores:
        copy = copier(score.text, score.read, score.document)
        if tokenizer.rules.reads_whole and reading.unit == "line" and "\n" in copy.written:
            raise LmbucketError(
                f"{place(score.file or STDIN, score.number)}: as plain text, this cell's lines "
                "would be read back as several texts; add --annotate FIELD, which prints JSON"
            )
        yield copy


def _annotated(
    scores: Iterable["Score"], name: str, tokenizer: Tokenizer, reading: Reading
) -> Iterator[str]:
    for score in scores:
        is_record = isinstance(score.read, Record) and score.read.values
        if is_record or score.text.strip():  # not a blank line, nor a record that was skipped
            record = json_object(score.text, score.read, reading)
            where = f"{place(score.file or STDIN)}, record {score.number}"
            yield with_field(record, name, _figures(score, tokenizer), where)


def main(flags: Flags) -> None:
    model = flags.load()
    paths = [Path(name) for name in flags.input or ["-"]]
    options = values_of(flags, InputOptions, ScoreOptions, ContextOptions)
    prints_records = flags.annotate is not None or (flags.filters and not flags.json)
    scores = model.score_stream(
        paths, batch_size=flags.batch_size, whole_records=prints_records, **options
    )
    tokenizer = model.tokenizer
    reading = flags.reading(tokenizer.rules, prints_records)
    kept = (score for score in ticking(scores, "scored") if _passes(score, flags, tokenizer))
    # Each line is flushed, since the program that writes the input may be waiting for its answer.
    if flags.annotate is not None:
        for record in _annotated(kept, flags.annotate, tokenizer, reading):
            print_record(record, flush=True)
    elif prints_records:
        for line in copied_lines(_kept_copies(kept, paths, tokenizer, reading)):
            print_record(line, flush=True)
    elif flags.json:
        names_files = len(paths) > 1 or paths[0].is_dir()
        for score in kept:
            answer = {"text": score.text, **_figures(score, tokenizer), "record": score.number}
            if names_files and score.file:
                answer["file"] = str(score.file)
            print_json(answer, flush=True)
    else:
        for score in kept:
            print(_as_row(score), flush=True)
