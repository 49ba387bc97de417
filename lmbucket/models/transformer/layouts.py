"""Where each of a pass's tokens stands, and which keys it attends to."""

from typing import NamedTuple

import numpy as np

from lmbucket.kernels.attention import AttentionLayout, starts_of
from lmbucket.models.transformer.kv_cache import KVView


class Sight(NamedTuple):
    """For each token, `AttentionLayout`'s number of visible keys and its row of any mask."""

    visible: np.ndarray
    mask: np.ndarray | None = None

    def of(self, tokens: np.ndarray) -> "Sight":
        return Sight(self.visible[tokens], None if self.mask is None else self.mask[tokens])


def token_positions(lengths: np.ndarray, cache: KVView | None) -> np.ndarray:
    """Returns each new token's position in its sequence."""
    starts = starts_of(lengths)
    whole_lengths = cache.key_counts if cache else lengths
    offsets = np.repeat(starts[1:] - whole_lengths, lengths)
    return (np.arange(starts[-1]) - offsets).astype(np.int32)


def causal_sight(lengths: np.ndarray, cache: KVView | None) -> Sight:
    """Each token sees itself and those before it."""
    return Sight(token_positions(lengths, cache) + 1)


def attention_layouts(
    lengths: np.ndarray, output_tokens: np.ndarray | None, cache: KVView | None, sight: Sight | None
) -> tuple[AttentionLayout, AttentionLayout]:
    """Returns the layout for all tokens' queries, and for those of the output tokens.

    Without a `sight`, each token sees its whole sequence.
    """
    key_counts = cache.key_counts if cache else lengths
    key_rows = cache.key_rows if cache else None

    def layout(query_counts: np.ndarray, sight: Sight | None) -> AttentionLayout:
        visible, mask = sight or (None, None)
        return AttentionLayout(query_counts, key_counts, visible, key_rows, mask)

    for_all = layout(lengths, sight)
    if output_tokens is None:
        return for_all, for_all
    if (np.diff(output_tokens) < 0).any():
        raise ValueError("the output tokens must be in order")
    output_counts = np.diff(np.searchsorted(output_tokens, starts_of(lengths)))
    return for_all, layout(output_counts, sight.of(output_tokens) if sight else None)
