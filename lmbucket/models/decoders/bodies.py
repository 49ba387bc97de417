"""A causal Transformer over tokens that lie sequence after sequence: in C, and its stock twin."""

from typing import Any, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import upload
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.native import check_ids
from lmbucket.models.language.runner import Body, Encoded, States
from lmbucket.models.language.stock_body import StockBody
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.layouts import token_positions
from lmbucket.models.transformer.packed_body import POSITIONS, WORDS, PackedTransformerBody

_QUERY_BLOCK = 256  # so that attention's weights grow with a text's length, not its square


class DecoderBody(Body, Protocol):
    pads: bool  # whether it computes every sequence to the length of the longest

    def features(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        output_tokens: np.ndarray,
        cache: KVView | None = None,
    ) -> Any:
        """Returns the features of the tokens at the sorted indices `output_tokens`."""

    def new_table(self, rows: int) -> Any:
        """Returns an empty table for one layer's keys and values."""


class PackedDecoderBody(PackedTransformerBody):
    pads = False

    def features(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        output_tokens: np.ndarray,
        cache: KVView | None = None,
    ) -> np.ndarray:
        lookups = {WORDS: ids, POSITIONS: token_positions(lengths, cache)}
        return self._forward(
            lookups, lengths, None if len(output_tokens) == len(ids) else output_tokens, cache=cache
        )

    def new_table(self, rows: int) -> np.ndarray:
        return np.empty((rows, 2 * self._spec.key_width), np.float32)

    def forward(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None, seed: int
    ) -> Encoded:
        places = np.nonzero(np.arange(inputs.shape[1]) < lengths[:, None])
        lengths = lengths[lengths > 0]
        ids = inputs[places].astype(np.int32, copy=False)
        lookups = {WORDS: ids, POSITIONS: token_positions(lengths, None)}
        return Encoded(self._forward(lookups, lengths, seed=seed), places, [])

    def backward(self, d_features: np.ndarray, scale: float) -> None:
        self._backward(d_features)


class StockDecoderBody(StockBody):
    pads = True

    def features(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        output_tokens: np.ndarray,
        cache: KVView | None = None,
    ) -> NDArray:
        check_ids(ids, self._block.config.vocab_size)
        real_slots = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
        if cache:
            new_slots = self._upload(real_slots)
            new_rows = self._upload(cache.new_rows)
            key_rows = self._upload(_padded(cache.key_rows, cache.key_counts))

        def extend_cache(layer: int, new: NDArray) -> NDArray:
            if not cache:
                return new
            cache.tables[layer][new_rows] = new.reshape((-3, 0)).take(new_slots)
            return cache.tables[layer].take(key_rows)

        padded_ids = self._upload(_padded(ids, lengths))
        positions = self._upload(_padded(token_positions(lengths, cache), lengths))
        features = self._block.transform(padded_ids, positions, extend_cache, _QUERY_BLOCK)
        return features.reshape((-3, 0)).take(self._upload(real_slots[output_tokens]))

    def new_table(self, rows: int) -> NDArray:
        return mx.nd.empty((rows, 2 * self._block.spec.key_width), self._ctx)

    def _upload(self, numbers: np.ndarray) -> NDArray:
        return upload(numbers, self._ctx, "int32")


def _padded(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the sequences as rows. Padding repeats a row's last value, so it is as valid."""
    times = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return values[starts_of(lengths)[:-1, None] + times]
