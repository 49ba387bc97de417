from dataclasses import dataclass

import tyro

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import cell, print_json


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Print a BERT model's likeliest tokens for each [MASK] in a text.

    The columns are the mask's number, the probability, the token and its text.
    """

    text: tyro.conf.Positional[str]
    """A text with one [MASK] or more."""
    top_k: int = 5
    """Tokens to show for each mask."""


def main(flags: Flags) -> None:
    predictions = flags.load().fill_mask(flags.text, flags.top_k)
    if flags.json:
        print_json({"predictions": predictions})
        return
    for number, candidates in enumerate(predictions, 1):
        for candidate in candidates:
            token, text = cell(candidate["token"]), cell(candidate["text"])
            print(f"{number}\t{candidate['probability']:.4f}\t{token}\t{text}")
