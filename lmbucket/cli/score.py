import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import tyro

from lmbucket.cli.arguments import print_json
from lmbucket.cli.model_flags import ScoringFlags, values_of
from lmbucket.errors import LmbucketError
from lmbucket.text.reader import ReadOptions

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
    max_perplexity: float | None = None
    """Act as a filter: print only the lines with at most this perplexity."""


def _print(score: "Score", flags: Flags) -> None:
    if flags.json:
        fields = {name: value for name, value in vars(score).items() if name != "record"}
        if (pairs := fields.pop("per_token")) is not None:
            fields["per_token"] = [{"token": token, "surprisal": value} for token, value in pairs]
        print_json(fields)
        return
    text = score.text.replace("\n", " ").replace("\r", " ")  # a JSON text may hold line breaks
    if flags.max_perplexity is not None:
        print(score.record or text)
        return
    perplexity = "-" if score.perplexity is None else f"{score.perplexity:.2f}"
    columns = [f"{score.logprob:.4f}", str(score.tokens), perplexity, " ".join(text.split())]
    if score.per_token is not None:
        columns.append(" ".join(f"{token}:{value:.3f}" for token, value in score.per_token))
    print("\t".join(columns))


def main(flags: Flags) -> None:
    limit = flags.max_perplexity
    if limit is not None and not limit >= 1:
        raise LmbucketError(f"no perplexity is below 1; give a larger max_perplexity than {limit}")
    scores = flags.load().score_stream(
        flags.input, **values_of(ReadOptions, flags, "batch_size", "per_token", "pll", "stride")
    )
    for score in scores:
        if limit is None or (score.perplexity is not None and score.perplexity <= limit):
            _print(score, flags)
            if flags.input == "-":
                sys.stdout.flush()  # the writer may be waiting for this answer
