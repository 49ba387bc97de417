"""The kind of state of a causal Transformer: a window that slides over texts of any length.

One rule serves scoring and generating: a token sees its text from the first multiple of the stride
that leaves it within the model's positions. So its score never depends on what follows it.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.language.prefix_tree import PrefixTree
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.kernels.attention import starts_of
from lmbucket.models.decoders.bodies import DecoderBody
from lmbucket.models.decoders.config import DecoderConfig
from lmbucket.models.language.runner import Encoded, StateKind, States
from lmbucket.models.output_head import OutputHead
from lmbucket.models.transformer.kv_cache import KVCache, KVView, Sequences, join_sequences
from lmbucket.rounding import ceil_div

_PASS_TOKENS = 1536  # enough to spread the reading of the weights over
_NO_IDS = np.zeros(0, np.int32)


class _Window(NamedTuple):
    row: int
    ids: np.ndarray
    times: np.ndarray  # of its last tokens, which no earlier window had


def _lengths(sequences: Sequence[Any]) -> np.ndarray:
    return np.array([len(sequence) for sequence in sequences])


class SlidingWindow(StateKind):
    """Between the batches of a stream, its one state is each row's window. That stores id + 1, so
    that 0 can mean padding. Between steps, the state is `Sequences` in a KV cache."""

    window: int
    stride: int

    def __init__(
        self, body: DecoderBody, head: OutputHead, config: DecoderConfig, ctx: mx.Context
    ) -> None:
        self._body = body
        self._head = head
        self._layers = config.layers
        self.window = config.max_length
        self.stride = (self.window + 1) // 2
        # A token's keys and values in float32. A GPU reports its own want of memory.
        self._token_bytes = 8 * config.layers * config.spec.key_width if is_host(ctx) else 0

    def with_stride(self, stride: int) -> "SlidingWindow":
        if require_integer("stride", stride) > self.window:
            raise LmbucketError(
                f"a stride of {stride} would skip tokens, as the model sees {self.window}; lower it"
            )
        other = copy.copy(self)
        other.stride = stride
        return other

    def _window_start(self, length: int) -> int:
        """Returns where the window begins for the last of `length` tokens."""
        return max(0, ceil_div(length - self.window, self.stride) * self.stride)

    def _passes(self, lengths: Sequence[int], key_counts: Sequence[int]) -> list[slice]:
        """Cuts sequences with so many new tokens, and so many keys, into runs for one pass each."""
        cuts, tokens, most_keys = [0], 0, 0
        for number, (length, keys) in enumerate(zip(lengths, key_counts, strict=True)):
            tokens += length
            most_keys = max(most_keys, keys)
            cost = (number + 1 - cuts[-1]) * most_keys // 4 if self._body.pads else tokens
            if cost > _PASS_TOKENS and number > cuts[-1]:
                cuts.append(number)
                tokens, most_keys = length, keys
        cuts.append(len(lengths))
        return [slice(start, stop) for start, stop in pairwise(cuts) if start < stop]

    def _windows(self, row: int, text: np.ndarray, known: int) -> Iterator[_Window]:
        """Yields the windows that cover a text after its first `known` tokens."""
        done = known
        while done < len(text):
            start = self._window_start(done + 1)
            stop = min(start + self.window, len(text))
            yield _Window(row, text[start:stop], np.arange(done - known, stop - known))
            done = stop

    def _encode_windows(self, windows: Sequence[_Window], states: States) -> Iterator[Encoded]:
        window_lengths = [len(window.ids) for window in windows]
        for group in self._passes(window_lengths, window_lengths):
            rows, ids, times = zip(*windows[group], strict=True)
            lengths, new_counts = _lengths(ids), _lengths(times)
            skipped = np.repeat(np.cumsum(lengths - new_counts), new_counts)
            output_tokens = np.arange(new_counts.sum()) + skipped
            features = self._body.features(
                np.concatenate(ids, dtype=np.int32), lengths, output_tokens
            )
            yield Encoded(features, (np.repeat(rows, new_counts), np.concatenate(times)), states)

    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        windows: list[_Window] = []
        last_windows = []
        for row, length in enumerate(lengths):
            known = _NO_IDS
            if states:
                carried = states[0][row]
                known = carried[carried > 0].astype(np.int32) - 1
            text = np.append(known, inputs[row, :length])
            windows += self._windows(row, text, len(known))
            last_windows.append(text[self._window_start(len(text)) :])
        last_lengths = _lengths(last_windows)
        state = np.zeros((len(inputs), last_lengths.max()), np.int32)
        state[np.arange(state.shape[1]) < last_lengths[:, None]] = np.concatenate(last_windows) + 1
        return self._encode_windows(windows, [state])

    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """First windows go as prefix trees, each in one pass. Later ones share nothing."""
        first_windows, early_labels, late_labels = [], [], []
        for ids, text_labels in zip(inputs, labels, strict=True):
            late = min(len(text_labels), max(0, len(ids) - self.window))
            first_windows.append(ids[: self.window])
            early_labels.append(text_labels[: len(text_labels) - late])
            late_labels.append(text_labels[len(text_labels) - late :])
        new_nodes = PrefixTree(first_windows, early_labels).new_nodes.tolist()
        losses: list[np.ndarray] = []
        for group in self._passes(new_nodes, _lengths(first_windows).tolist()):
            losses += self._tree_losses(PrefixTree(first_windows[group], early_labels[group]))
        for row, text_labels in enumerate(late_labels):
            if len(text_labels):
                late_losses = self._last_losses(inputs[row], text_labels)
                losses[row] = np.concatenate([losses[row], *late_losses])
        return losses

    def _last_losses(self, ids: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the losses of the labels of a text's last ids, in parts."""
        windows = list(self._windows(0, ids, len(ids) - len(labels)))
        for features, (_, times), _ in self._encode_windows(windows, ()):
            yield self._head.score(features, labels[times])[0]

    def _tree_losses(self, tree: PrefixTree) -> list[np.ndarray]:
        if not len(tree.edge_nodes):
            return tree.by_text(np.zeros(0, np.float32))
        paths = [path for path, new in zip(tree.paths, tree.new_nodes, strict=True) if new]
        nodes = np.arange(len(tree.ids))
        # A layer's keys are read within its own turn, so all layers can share a table.
        tables = [self._body.new_table(len(nodes))] * self._layers
        cache = KVView(tables, nodes, _lengths(paths), np.concatenate(paths))
        output_tokens, row_of_edge = np.unique(tree.edge_nodes, return_inverse=True)
        features = self._body.features(
            tree.ids, tree.new_nodes[tree.new_nodes > 0], output_tokens, cache
        )
        losses, _ = self._head.score(features[row_of_edge], tree.edge_labels)
        return tree.by_text(losses)

    def _extend(
        self, sequences: Sequences, additions: Sequence[np.ndarray], *, predicts: bool
    ) -> tuple[list[np.ndarray], Sequences]:
        """Adds at least one id to each sequence. One whose window moves is read again as a whole.

        Returns the next token's logits in parts, if it `predicts`, and the sequences.
        """
        windows, cached_rows, new_ids = [], [], []
        for ids, rows, addition in zip(sequences.ids, sequences.rows, additions, strict=True):
            start = self._window_start(len(ids) + len(addition))
            windows.append(np.concatenate([ids, addition])[start:])
            cached_rows.append(_NO_IDS if start else rows)
            new_ids.append(windows[-1] if start else addition)
        lengths, key_counts = _lengths(new_ids), _lengths(windows)
        starts = starts_of(lengths)
        flat_ids = np.concatenate(new_ids)
        new_rows = sequences.cache.allocate(starts[-1], len(windows))
        key_rows = [
            np.concatenate([rows, new_rows[start:stop]])
            for rows, (start, stop) in zip(cached_rows, pairwise(starts.tolist()), strict=True)
        ]
        logits = []
        for group in self._passes(lengths.tolist(), key_counts.tolist()):
            tokens = slice(starts[group.start], starts[group.stop])
            seen_rows = np.concatenate(key_rows[group])
            cache = KVView(sequences.cache.tables, new_rows[tokens], key_counts[group], seen_rows)
            last_tokens = np.cumsum(lengths[group]) - 1
            features = self._body.features(flat_ids[tokens], lengths[group], last_tokens, cache)
            if predicts:
                logits.append(self._head.logits(features))
        return logits, Sequences(sequences.cache, windows, key_rows)

    def read(self, prefixes: Sequence[np.ndarray]) -> Sequences:
        """Equal prefixes are read once, and share their keys."""
        cache = KVCache(self._layers, self._body.new_table, self._token_bytes)
        distinct = {ids.tobytes(): ids for ids in prefixes if len(ids)}
        nothing = [_NO_IDS] * len(distinct)
        sequences = Sequences(cache, nothing, nothing)
        if distinct:
            _, sequences = self._extend(sequences, list(distinct.values()), predicts=False)
        with_empty = Sequences(cache, [*sequences.ids, _NO_IDS], [*sequences.rows, _NO_IDS])
        numbers = {key: number for number, key in enumerate([*distinct, b""])}
        return with_empty.select([numbers[ids.tobytes()] for ids in prefixes])

    def step(self, ids: np.ndarray, states: Sequences) -> tuple[np.ndarray, Sequences]:
        parts, sequences = self._extend(states, list(ids[:, None]), predicts=True)
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return logits, sequences

    def select(self, states: Sequences, rows: np.ndarray) -> Sequences:
        return states.select(rows.tolist())

    def join(self, states: Sequence[Sequences]) -> Sequences:
        return join_sequences(states)

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        return self._most_cached_tokens(prompt, added, rows, is_beam) * self._token_bytes

    def _most_cached_tokens(self, prompt: int, added: int, rows: int, is_beam: bool) -> int:
        """Returns the most tokens in the cache at once, as `rows` texts add to one prompt.

        A prompt's keys are shared until the window moves. Then every row reads its own window,
        while the old keys are still held. A beam's rows share most of what they write, so there
        this counts only what they are sure to need.
        """
        # A text is read from its opening token up to the last token but one. Samples part at the
        # prompt's last token, and a beam's rows after it.
        shared = prompt + 1 if is_beam else prompt
        longest = prompt + added
        first_start, last_start = self._window_start(shared), self._window_start(longest)
        moves = (last_start - first_start) // self.stride
        held = shared - first_start
        after_move = self.window - self.stride + 1
        if is_beam:
            return self.window + rows * after_move if moves else longest - last_start
        if moves == 0:
            return held + rows * added
        if moves == 1:
            at_move = held + rows * (self.window - held + after_move)
            return max(at_move, rows * (longest - last_start))
        return rows * (self.window + after_move)
