"""Any LanguageBlock's own `features`, on stock operators. Only real tokens' features come out."""

from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host, upload
from lmbucket.kernels.native import check_ids
from lmbucket.models.language.runner import Encoded, States, zero_states


class StockBody:
    uses_operators = True

    def __init__(self, block: Any, ctx: mx.Context) -> None:
        self._block = block
        self._ctx = ctx

    def encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        ids, first_states, is_real = self._uploaded(inputs, lengths, states)
        features, last_states = self._block.features(ids, first_states)
        features = self._real_rows(features, is_real)
        return Encoded(features, _places(is_real), [state.asnumpy() for state in last_states])

    def encode_step(self, ids: np.ndarray, states: States | None) -> Encoded:
        return self.encode(ids[:, None], np.ones(len(ids), np.int32), states)

    def forward(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None, seed: int
    ) -> Encoded:
        """Its dropout comes from MXNet's generator, which the loop has seeded."""
        ids, first_states, is_real = self._uploaded(inputs, lengths, states)
        with mx.autograd.record():
            mask = upload(is_real, self._ctx, "float32")
            features, last_states, penalty = self._block.training_features(ids, first_states, mask)
            features = self._real_rows(features, is_real)
        self._recorded = [(features, penalty)]
        if is_host(self._ctx):
            last_states = [state.asnumpy() for state in last_states]
        else:
            last_states = [state.detach() for state in last_states]
        return Encoded(features, _places(is_real), last_states)

    def backward(self, d_features: NDArray, scale: float) -> None:
        features, penalty = self._recorded.pop()
        if penalty is None:
            features.backward(d_features)
        else:
            d_penalty = mx.nd.ones_like(penalty) * scale
            mx.autograd.backward([features, penalty], [d_features, d_penalty])

    def _uploaded(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> tuple[NDArray, list[NDArray], np.ndarray]:
        """Returns time-major ids and states on the context, and a (time, rows) mask of tokens."""
        is_real = np.arange(lengths.max())[:, None] < lengths
        ids = inputs.T[: len(is_real)]
        check_ids(ids, self._block.decoder.weight.shape[0])
        if not states:
            states = zero_states(len(inputs), self._block.state_widths)
        first_states = [upload(state, self._ctx) for state in states]
        return upload(ids, self._ctx, "int32"), first_states, is_real

    def _real_rows(self, features: NDArray, is_real: np.ndarray) -> NDArray:
        return features.reshape((-3, 0)).take(upload(np.flatnonzero(is_real), self._ctx, "int32"))


def _places(is_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    times, rows = np.nonzero(is_real)
    return rows, times
