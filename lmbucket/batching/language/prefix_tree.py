"""Texts that share their beginnings, so that a model reads each beginning once."""

from collections.abc import Sequence

import numpy as np


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    most = min(len(one), len(other))
    (differences,) = (one[:most] != other[:most]).nonzero()
    return int(differences[0]) if len(differences) else most


class PrefixTree:
    """A node is a prefix of some text's inputs, and an edge is a node with a label to predict.

    A text with fewer labels than inputs is predicted at its last inputs alone. The texts are taken
    in the order given, each sharing what it can with the one before it, so sort them first.
    """

    def __init__(self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> None:
        self.paths: list[np.ndarray] = []  # each text's nodes
        own: list[np.ndarray] = []
        before = path = np.zeros(0, np.int32)
        nodes = 0
        for ids in inputs:
            shared = _common_length(before, ids)
            own.append(ids[shared:])
            earlier, path = path, np.arange(nodes - shared, nodes + len(own[-1]), dtype=np.int32)
            path[:shared] = earlier[:shared]
            self.paths.append(path)
            before, nodes = ids, nodes + len(own[-1])
        self.ids = np.concatenate(own)  # each node's last
        self.new_nodes = np.array([len(ids) for ids in own])  # how many each text brought

        ends = [path[len(path) - len(own) :] for path, own in zip(self.paths, labels, strict=True)]
        pairs = np.concatenate(ends).astype(np.int64) << 32 | np.concatenate(labels)
        edges, self._edge_of_label = np.unique(pairs, return_inverse=True)
        self.edge_nodes, self.edge_labels = edges >> 32, (edges & 0xFFFFFFFF).astype(np.int32)
        self._label_ends = np.cumsum([len(own) for own in labels])

    def lineage(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's depth, from 0, and its parent, which means nothing at depth 0."""
        depths, parents = np.zeros((2, len(self.ids)), np.int32)
        for path in self.paths:
            depths[path], parents[path[1:]] = np.arange(len(path)), path[:-1]
        return depths, parents

    def by_text(self, edge_values: np.ndarray) -> list[np.ndarray]:
        """A value for each label of each text."""
        return np.split(edge_values[self._edge_of_label], self._label_ends[:-1])
