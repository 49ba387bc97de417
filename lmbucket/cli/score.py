import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.cli.output import cell, print_json, print_record
from lmbucket.errors import LmbucketError, log, refuse_settings
from lmbucket.inference.entries import is_pipe
from lmbucket.inference.spelling import speller_of
from lmbucket.text.reader import ReadOptions
from lmbucket.tokenization.special_tokens import EOS

if TYPE_CHECKING:
    from lmbucket.inference.scoring import Score


@dataclass(frozen=True, kw_only=True)
class Flags(ReadOptions, ScoringFlags):
    """Print each line's log-probability, tokens, perplexity and text, in input order."""

    input: tyro.conf.Positional[str] = "-"
    """A text or JSON Lines file, a folder, a prepared store, or - for standard input."""
    batch_size: int = 128
    """Sentences at a time; the result does not depend on it."""
    per_token: bool = False
    """Add each token's surprisal."""
    per_word: bool = False
    """Add each word's surprisal, the sum of its tokens'; in JSON, with its character offsets."""
    prefix: str = ""
    """Context before each text, which is not scored."""
    prefix_field: str | None = None
    """The field or column that holds each record's own prefix."""
    separate_lines: bool = False
    """Score each line alone, though the model was trained with --join-lines."""
    max_perplexity: float | None = None
    """Act as a filter: print only the lines with at most this perplexity."""


def _as_json(score: "Score", names_files: bool) -> dict[str, Any]:
    found = {n: getattr(score, n) for n in ("text", "logprob", "tokens", "unknown", "perplexity")}
    found |= {
        "record": score.number,
        **({"file": str(score.file)} if names_files and score.file else {}),
    }
    if score.per_token is not None:
        found["per_token"] = [{"token": token, "surprisal": own} for token, own in score.per_token]
    if score.per_word is not None:
        found["per_word"] = [word._asdict() for word in score.per_word]
    return found


def _as_row(score: "Score") -> str:
    perplexity = "-" if score.perplexity is None else f"{score.perplexity:.2f}"
    columns = [f"{score.logprob:.4f}", str(score.tokens), perplexity, cell(score.text)]
    words = (
        None if score.per_word is None else [(w.word or EOS, w.surprisal) for w in score.per_word]
    )
    for pairs in (own for own in (score.per_token, words) if own is not None):
        columns.append(cell(" ".join(f"{name}:{value:.3f}" for name, value in pairs)))
    return "\t".join(columns)


def main(flags: Flags) -> None:
    limit = flags.max_perplexity
    if limit is not None and not limit >= 1:
        raise LmbucketError(f"no perplexity is below 1; give a larger max_perplexity than {limit}")
    if limit is not None and not flags.json:
        refuse_settings(
            flags, ["per_token", "per_word"], "a filter prints only the text, or --json"
        )
    how = (
        "batch_size",
        "per_token",
        "per_word",
        "prefix",
        "prefix_field",
        "separate_lines",
        "pll",
        "stride",
    )
    model, is_live, is_folder = flags.load(), is_pipe(flags.input), Path(flags.input).is_dir()
    kept = by_unknown = 0
    for score in model.score_stream(flags.input, **values_of(ReadOptions, flags, *how)):
        if limit is not None:
            if score.perplexity is None or score.perplexity > limit:
                continue
            spelling = speller_of(model.tokenizer).cost(score.text)[0] if score.unknown else 0
            kept += 1
            by_unknown += (
                bool(spelling) and spelling - score.logprob > math.log(limit) * score.tokens
            )
        if flags.json:
            print_json(_as_json(score, is_folder))
        elif limit is None:
            print(_as_row(score))
        else:  # a JSON text may hold line breaks
            print_record(score.record or score.text.replace("\n", " ").replace("\r", " "))
        if is_live:
            sys.stdout.flush()  # the writer may be waiting for this answer
    if by_unknown:
        log.warning(
            "warning: %d of the %d lines kept passed only because an unknown word costs so little; "
            "`lmbucket select` charges for its spelling",
            *(by_unknown, kept),
        )
