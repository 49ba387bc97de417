"""The ways to mask for a pseudo-log-likelihood. Flags import them without loading MXNet."""

from typing import Literal

Pll = Literal["original", "word-l2r"]
