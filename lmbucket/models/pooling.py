"""How a text's tokens become one vector. It needs no MXNet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# Under sentence-transformers' names.
Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """What a checkpoint of sentence-transformers does around its encoder."""

    pooling: tuple[Pooling, ...] = ("mean",)  # several lie side by side
    normalize: bool = False  # to length 1
    max_length: int | None = None  # if it reads fewer tokens than the model has positions
    lowercase: bool = False
    prompt: str = ""  # before each text
    others: dict[str, Any] | None = None  # settings that only sentence-transformers itself uses
    unsupported: str | None = None  # a further step of the checkpoint's, which we lack


def pool(features: np.ndarray, lengths: np.ndarray, poolings: Sequence[Pooling]) -> np.ndarray:
    """Returns a vector for each sequence, from the (tokens, width) features of all in turn."""
    sequences = np.split(features, np.cumsum(lengths)[:-1])
    return np.hstack([[_pooled(tokens, pooling) for tokens in sequences] for pooling in poolings])


def _pooled(tokens: np.ndarray, pooling: Pooling) -> np.ndarray:
    if pooling == "cls":
        return tokens[0]
    if pooling == "lasttoken":
        return tokens[-1]
    if pooling == "max":
        return tokens.max(axis=0)
    if pooling == "weightedmean":
        return np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1))
    return tokens.sum(axis=0) / (len(tokens) if pooling == "mean" else len(tokens) ** 0.5)
