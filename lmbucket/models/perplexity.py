"""Perplexity, from a summed loss."""

import math


def perplexity(nll: float, tokens: int) -> float | None:
    if not tokens:
        return None
    return math.inf if nll > 700 * tokens else math.exp(nll / tokens)
