"""Ways to run a LanguageBlock over padded batches, on one context."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from more_itertools import last

from lmbucket.backend import NDArray, mx
from lmbucket.batching.language.prefix_tree import PrefixTree
from lmbucket.devices import is_host, upload
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.native import check_ids
from lmbucket.kernels.output_layer import learn_output, score_output
from lmbucket.models.runner import BlockRunner

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # inputs and labels (rows, time), and lengths
States = Sequence[np.ndarray]
WINDOW_TOKENS = 4096  # scored at a time, however long the rows are


class Encoded(NamedTuple):
    """Some of a batch's real tokens, as the decoder takes them."""

    features: Any  # (tokens, width): an NDArray, or a buffer that the next call overwrites
    places: tuple[np.ndarray, ...]  # each one's row and time
    states: States  # after them


class Runner(BlockRunner, ABC):
    """States are (rows, width) arrays; None means zeros.

    The states that come back hold for rows that fill the batch's width, which are the only ones
    that can go on. Those of `read`, `step` and `select` are opaque.
    """

    def zero_states(self, rows: int) -> list[np.ndarray]:
        return [np.zeros((rows, width), np.float32) for width in self.block.state_widths]

    @abstractmethod
    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        """Every real token once, in bounded parts. A row's tokens come in order."""

    @abstractmethod
    def score(self, features: Any, labels: np.ndarray) -> np.ndarray:
        """Each label's negative log-likelihood."""

    def losses(self, rows: Rows, states: States | None = None) -> tuple[np.ndarray, States]:
        """Each token's negative log-likelihood, 0 on padding, and the states after the end."""
        inputs, labels, lengths = rows
        losses, after = np.zeros(inputs.shape, np.float32), states
        for part in self.encode(inputs, lengths, states):
            losses[part.places], after = self.score(part.features, labels[part.places]), part.states
        return losses, after or self.zero_states(len(inputs))

    @abstractmethod
    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Of sorted texts, as a `PrefixTree` takes them."""

    @abstractmethod
    def read(self, prefixes: Sequence[np.ndarray]) -> Any:
        """The states after each list of ids."""

    @abstractmethod
    def step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, Any]:
        """Read one id a row: the (rows, vocabulary) log-probabilities, and new states."""

    @abstractmethod
    def select(self, states: Any, rows: np.ndarray) -> Any: ...

    @abstractmethod
    def learn(
        self, rows: Rows, states: States | None, scale: float, seed: int, drawn: Candidates | None
    ) -> tuple[Any, States]:
        """Add the gradient of `scale` times the summed loss. Needs at least one real token.

        On a device, the sum and the states are NDArrays that may still be in the making.
        """


class CarryingRunner(Runner):
    """For a model whose states hold all that it knows of the text so far."""

    @abstractmethod
    def _encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        """A window that has at least one real token."""

    @abstractmethod
    def log_probabilities(self, features: Any) -> np.ndarray:
        """A new (rows, vocabulary) array."""

    def _encode_one(self, ids: np.ndarray, states: States | None) -> Encoded:
        return self._encode(ids[:, None], np.ones(len(ids), np.int32), states)

    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        width = max(1, WINDOW_TOKENS // len(inputs))
        for start in range(0, int(lengths.max()), width):
            within = np.clip(lengths - start, 0, width)
            features, (rows, times), states = self._encode(
                inputs[:, start : start + width], within, states
            )
            yield Encoded(features, (rows, start + times), states)

    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """A level of the tree is one step."""
        tree = PrefixTree(inputs, labels)
        depths, parents = tree.lineage()
        levels = int(depths.max()) + 1
        losses, rows = np.empty(len(tree.edge_nodes), np.float32), np.empty_like(depths)
        states: States = ()
        for nodes, edges in zip(
            _grouped(depths, levels), _grouped(depths[tree.edge_nodes], levels), strict=True
        ):
            before = self.select(states, rows[parents[nodes]]) or None
            features, _, states = self._encode_one(tree.ids[nodes], before)
            rows[nodes] = np.arange(len(nodes))
            if len(edges):
                own = features[rows[tree.edge_nodes[edges]]]
                losses[edges] = self.score(own, tree.edge_labels[edges])
        return tree.by_text(losses)

    def read(self, prefixes: Sequence[np.ndarray]) -> States:
        # Prefixes of one length go together, so that no state ever sees padding.
        states, lengths = self.zero_states(len(prefixes)), np.array([len(ids) for ids in prefixes])
        for length in np.unique(lengths[lengths > 0]):
            rows = np.flatnonzero(lengths == length)
            ids = np.array([prefixes[row] for row in rows.tolist()], np.int32)
            own = last(self.encode(ids, lengths[rows], None)).states
            for whole, part in zip(states, own, strict=True):
                whole[rows] = part
        return states

    def step(self, ids: np.ndarray, states: States) -> tuple[np.ndarray, States]:
        features, _, states = self._encode_one(ids, states)
        return self.log_probabilities(features), states

    def select(self, states: States, rows: np.ndarray) -> States:
        return [each[rows] for each in states]


def _grouped(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Where each key from 0 up to `count` stands."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.searchsorted(keys[order], np.arange(1, count)))


class StockRunner(CarryingRunner):
    """Any body on stock operators, with the output layer on real tokens alone."""

    def __init__(self, block: Any, ctx: mx.Context, use_kernels: bool) -> None:
        super().__init__(block, ctx)
        self._use_kernels = use_kernels

    def _enter(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> tuple[NDArray, list[NDArray], np.ndarray]:
        """Time-major ids and states on the context, and the (time, rows) mask of real tokens."""
        real = np.arange(lengths.max())[:, None] < lengths
        ids = inputs.T[: len(real)]
        check_ids(ids, self.block.decoder.weight.shape[0])
        first = [upload(each, self.ctx) for each in states or self.zero_states(len(inputs))]
        return upload(ids, self.ctx, "int32"), first, real

    def _real_rows(self, features: NDArray, real: np.ndarray) -> NDArray:
        return features.reshape((-3, 0)).take(upload(np.flatnonzero(real), self.ctx, "int32"))

    def _encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        ids, first, real = self._enter(inputs, lengths, states)
        features, after = self.block.features(ids, first)
        kept = self._real_rows(features, real)
        return Encoded(kept, np.nonzero(real)[::-1], [state.asnumpy() for state in after])

    def score(self, features: NDArray, labels: np.ndarray) -> np.ndarray:
        return score_output(features, self.block.decoder, labels, use_kernels=self._use_kernels)[0]

    def log_probabilities(self, features: NDArray) -> np.ndarray:
        return self.block.decoder(features).log_softmax().asnumpy()

    def learn(
        self, rows: Rows, states: States | None, scale: float, seed: int, drawn: Candidates | None
    ) -> tuple[Any, States]:
        inputs, labels, lengths = rows
        ids, first, real = self._enter(inputs, lengths, states)
        with mx.autograd.record():
            mask = upload(real, self.ctx, "float32")
            features, after, penalty = self.block.training_features(ids, first, mask)
            kept = self._real_rows(features, real)
        decoder, targets = self.block.decoder, labels[np.nonzero(real)[::-1]]
        loss, d_rows = learn_output(kept, decoder, targets, scale, self._use_kernels, drawn)
        if penalty is None:
            kept.backward(d_rows)
        else:
            mx.autograd.backward([kept, penalty], [d_rows, mx.nd.ones_like(penalty) * scale])
        return loss, [own.asnumpy() if is_host(self.ctx) else own.detach() for own in after]
