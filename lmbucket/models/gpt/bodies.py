"""GPT's layers over tokens that lie text after text: in C, and their twin on stock operators."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import upload
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.native import Pair, Precision, Workspace, check_ids
from lmbucket.kernels.product import PackedMatrix
from lmbucket.kernels.rows import add_rows, take_rows
from lmbucket.kernels.transformer import Design, Dropout, PackedTransformer, Past, StackArrays
from lmbucket.models.language.runner import Rows, States, StockRunner
from lmbucket.models.runner import ArrayOf, KernelRunner, layer_arrays

_DENSE = ("query", "key", "value", "mix", "expand", "contract")


def _positions(lengths: np.ndarray, past: Past | None) -> np.ndarray:
    starts = starts_of(lengths)
    first = starts[1:] - (past.key_counts if past else lengths)
    return (np.arange(starts[-1]) - np.repeat(first, lengths)).astype(np.int32)


def _stack_arrays(block: Any, array_of: ArrayOf) -> StackArrays:
    first, *later = [*(layer.attention_norm for layer in block.layers), block.last_norm]

    def layers() -> Iterator[dict[str, Pair]]:
        for layer, next_norm in zip(block.layers, later, strict=True):
            parts = {name: getattr(layer, name) for name in _DENSE}
            parts |= {"mix_norm": layer.feed_norm, "contract_norm": next_norm}
            yield {name: layer_arrays(part, array_of) for name, part in parts.items()}

    return StackArrays(layer_arrays(first, array_of), layers())


class PackedBody(KernelRunner):
    """One that `trains` keeps no packed copy of the layers' weights, and any other no plain one."""

    pads = False

    def __init__(self, block: Any, ctx: mx.Context, precision: Precision, trains: bool) -> None:
        super().__init__(block, ctx)
        config, scratch = block.config, PackedMatrix(precision) if trains else None
        sizes = config.layers, config.heads, config.activation, config.layer_norm_eps
        design = Design(*sizes, causal=True, norm_first=True)
        self._stack, self._space = PackedTransformer(design, precision, scratch), Workspace()
        self._softmax, self._trains = FusedSoftmax(precision), trains

    def _load(self) -> None:
        large = self._value if self._trains else self._uncached_value
        self._softmax.use(*layer_arrays(self.block.decoder, large))
        if not self._trains:  # first, while there is room for the largest matrix twice
            self._softmax.drop_unpacked()
        self._stack.use(_stack_arrays(self.block, large), forward_only=not self._trains)

    def _embed(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        self._refresh()
        block, out = self.block, self._space("embedded", len(ids), self.block.config.hidden)
        if block.config.tie:
            self._softmax.embeddings(ids, out)
        else:
            take_rows(self._value(block.embedding.weight), ids, out)
        out += take_rows(
            self._value(block.positions.weight), positions, self._space("term", *out.shape)
        )
        return out

    def features(
        self, ids: np.ndarray, lengths: np.ndarray, read: np.ndarray, past: Past | None = None
    ) -> np.ndarray:
        """Of the tokens numbered in `read`, which ascends."""
        embedded = self._embed(ids, _positions(lengths, past))
        return self._stack.forward(
            embedded, lengths, None if len(read) == len(ids) else read, None, past
        )

    def score(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._softmax.score(features, labels)[0]

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        return self._softmax.log_probabilities(features)

    def new_table(self, rows: int) -> np.ndarray:
        return np.empty((rows, 2 * self.block.config.hidden), np.float32)

    def learn(
        self, rows: Rows, states: States | None, scale: float, seed: int, drawn: Candidates | None
    ) -> tuple[float, States]:
        (inputs, labels, lengths), block, config = rows, self.block, self.block.config
        real = np.arange(inputs.shape[1]) < lengths[:, None]
        ids, lengths = inputs[real].astype(np.int32, copy=False), lengths[lengths > 0]
        positions = _positions(lengths, None)
        dropout = Dropout(config.dropout, config.attention_rate, seed, config.embedding_rate)
        features = self._stack.forward(self._embed(ids, positions), lengths, None, dropout)
        gradients = layer_arrays(block.decoder, self._gradient)
        losses, d_features = self._softmax.learn(features, labels[real], gradients, scale, drawn)
        d_embedded = self._stack.backward(d_features, _stack_arrays(block, self._gradient))
        add_rows(self._gradient(block.embedding.weight), ids, d_embedded)
        add_rows(self._gradient(block.positions.weight), positions, d_embedded)
        return float(losses.sum(dtype=np.float64)), []


def _padded(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Runs as rows. The padding repeats a row's last value, so that it is as valid."""
    steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return values[starts_of(lengths)[:-1, None] + steps]


class StockBody(StockRunner):
    pads = True

    def _on_device(self, numbers: np.ndarray) -> NDArray:
        return upload(numbers, self.ctx, "int32")

    def features(
        self, ids: np.ndarray, lengths: np.ndarray, read: np.ndarray, past: Past | None = None
    ) -> NDArray:
        check_ids(ids, self.block.config.vocab_size)
        real = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
        if past:
            seen = _padded(past.key_rows, past.key_counts)
            new, new_rows, seen = map(self._on_device, (real, past.new_rows, seen))

        def keep(depth: int, own: NDArray) -> NDArray:
            if not past:
                return own
            past.tables[depth][new_rows] = own.reshape((-3, 0)).take(new)
            return past.tables[depth].take(seen)

        given = (self._on_device(_padded(own, lengths)) for own in (ids, _positions(lengths, past)))
        features = self.block.transform(mx.nd, *given, keep)
        return features.reshape((-3, 0)).take(self._on_device(real[read]))

    def new_table(self, rows: int) -> NDArray:
        return mx.nd.empty((rows, 2 * self.block.config.hidden), self.ctx)


Body = PackedBody | StockBody
