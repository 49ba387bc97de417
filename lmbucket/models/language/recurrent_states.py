"""The kind of state of a model whose fixed-size states hold all that it knows of the text."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from more_itertools import last

from lmbucket.batching.language.prefix_tree import PrefixTree
from lmbucket.models.language.runner import Body, Encoded, StateKind, States, zero_states
from lmbucket.models.output_head import OutputHead

WINDOW_TOKENS = 4096  # encoded at a time, however long the rows are


class RecurrentBody(Body, Protocol):
    def encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        """Encodes (rows, time) inputs that have at least one real token, without dropout."""

    def encode_step(self, ids: np.ndarray, states: States | None) -> Encoded:
        """Encodes one id for each row."""


class RecurrentStates(StateKind):
    def __init__(self, body: RecurrentBody, head: OutputHead, widths: Sequence[int]) -> None:
        self._body = body
        self._head = head
        self._widths = widths

    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        steps = max(1, WINDOW_TOKENS // len(inputs))
        for start in range(0, int(lengths.max()), steps):
            window = inputs[:, start : start + steps]
            window_lengths = np.clip(lengths - start, 0, steps)
            features, (rows, times), states = self._body.encode(window, window_lengths, states)
            yield Encoded(features, (rows, start + times), states)

    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Takes one step for each level of the texts' prefix tree."""
        tree = PrefixTree(inputs, labels)
        depths, parents = tree.lineage()
        levels = int(depths.max()) + 1
        nodes_by_level = _grouped(depths, levels)
        edges_by_level = _grouped(depths[tree.edge_nodes], levels)
        losses = np.empty(len(tree.edge_nodes), np.float32)
        row_of_node = np.empty_like(depths)  # within its level's step
        states: States = ()
        for nodes, edges in zip(nodes_by_level, edges_by_level, strict=True):
            parent_states = self.select(states, row_of_node[parents[nodes]]) if states else None
            features, _, states = self._body.encode_step(tree.ids[nodes], parent_states)
            row_of_node[nodes] = np.arange(len(nodes))
            if len(edges):
                edge_features = features[row_of_node[tree.edge_nodes[edges]]]
                losses[edges], _ = self._head.score(edge_features, tree.edge_labels[edges])
        return tree.by_text(losses)

    def read(self, prefixes: Sequence[np.ndarray]) -> States:
        states = zero_states(len(prefixes), self._widths)
        lengths = np.array([len(ids) for ids in prefixes])
        # Prefixes of one length go together, so that no state ever sees padding.
        for length in np.unique(lengths[lengths > 0]):
            rows = np.flatnonzero(lengths == length)
            ids = np.array([prefixes[row] for row in rows.tolist()], np.int32)
            group_states = last(self.encode(ids, lengths[rows], None)).states
            for state, group_state in zip(states, group_states, strict=True):
                state[rows] = group_state
        return states

    def step(self, ids: np.ndarray, states: States) -> tuple[np.ndarray, States]:
        features, _, states = self._body.encode_step(ids, states)
        return self._head.logits(features), states

    def select(self, states: States, rows: np.ndarray) -> States:
        return [state[rows] for state in states]

    def join(self, states: Sequence[States]) -> States:
        return [np.concatenate(parts) for parts in zip(*states, strict=True)]


def _grouped(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns, for each key from 0 up to `count`, the indices at which it stands."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.searchsorted(keys[order], np.arange(1, count)))
