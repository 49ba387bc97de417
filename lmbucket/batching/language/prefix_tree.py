"""Texts that share their beginnings, so that a model reads each beginning once."""

from collections.abc import Sequence

import numpy as np


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    shorter = min(len(one), len(other))
    (differences,) = (one[:shorter] != other[:shorter]).nonzero()
    return int(differences[0]) if len(differences) else shorter


class PrefixTree:
    """A node is a prefix of some text's inputs, and an edge is a node with a label to predict.

    A text with fewer labels than inputs is predicted at its last inputs alone. The texts are taken
    in the order given, each sharing what it can with the one before it, so sort them first.
    """

    def __init__(self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> None:
        self.paths: list[np.ndarray] = []  # each text's nodes
        suffixes: list[np.ndarray] = []  # each text's ids after what it shares with the one before
        previous_ids = previous_path = np.zeros(0, np.int32)
        nodes = 0
        for ids in inputs:
            shared = _common_length(previous_ids, ids)
            suffix = ids[shared:]
            path = np.arange(nodes - shared, nodes + len(suffix), dtype=np.int32)
            path[:shared] = previous_path[:shared]
            suffixes.append(suffix)
            self.paths.append(path)
            nodes += len(suffix)
            previous_ids = ids
            previous_path = path
        self.ids = np.concatenate(suffixes)  # each node's last
        self.new_nodes = np.array([len(ids) for ids in suffixes])  # how many each text brought

        label_counts = [len(text_labels) for text_labels in labels]
        ends = [
            path[len(path) - count :] for path, count in zip(self.paths, label_counts, strict=True)
        ]
        pairs = np.concatenate(ends).astype(np.int64) << 32 | np.concatenate(labels)
        edges, self._edge_of_label = np.unique(pairs, return_inverse=True)
        self.edge_nodes = edges >> 32
        self.edge_labels = (edges & 0xFFFFFFFF).astype(np.int32)
        self._label_ends = np.cumsum(label_counts)

    def lineage(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each node's depth, from 0, and its parent, which means nothing at depth 0."""
        depths, parents = np.zeros((2, len(self.ids)), np.int32)
        for path in self.paths:
            depths[path] = np.arange(len(path))
            parents[path[1:]] = path[:-1]
        return depths, parents

    def by_text(self, edge_values: np.ndarray) -> list[np.ndarray]:
        """Turns a value for each edge into an array for each text, with a value for each label."""
        return np.split(edge_values[self._edge_of_label], self._label_ends[:-1])
