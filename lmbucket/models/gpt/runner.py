"""Runs GPT over texts of any length, in a window that slides.

One rule serves scoring and generating: a token sees its text from the first multiple of the stride
that leaves it within the model's positions. So its score never depends on what follows it.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lmbucket.batching.language.prefix_tree import PrefixTree
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.native import Precision
from lmbucket.kernels.transformer import Past
from lmbucket.models.gpt.bodies import Body
from lmbucket.models.gpt.kept_keys import KeyStore, Texts
from lmbucket.models.language.runner import Encoded, Rows, Runner, States
from lmbucket.models.language.scorer import LanguageScorer
from lmbucket.models.scorer import Scorer
from lmbucket.tokenization.tokenizer import Tokenizer

_GROUP_TOKENS = 1536  # enough to spread the reading of the weights over
_NO_IDS = np.zeros(0, np.int32)


class _Window(NamedTuple):
    row: int
    ids: np.ndarray
    times: np.ndarray  # of its last tokens, which no earlier window had


def _lengths(runs: Sequence[Any]) -> np.ndarray:
    return np.array([len(run) for run in runs])


class GptRunner(Runner):
    """Between the batches of a stream, its one state is each row's window: ids plus 1, then 0s."""

    def __init__(self, body: Body, stride: int | None = None) -> None:
        super().__init__(body.block, body.ctx)
        self.body, self.uses_operators = body, body.uses_operators
        self.window = body.block.config.max_length
        self.stride = stride or (self.window + 1) // 2
        # A token's keys and values in float32. A GPU reports its own want of memory.
        config = body.block.config
        self.token_bytes = 8 * config.layers * config.hidden if is_host(body.ctx) else 0

    def weights_changed(self, *, by_operators: bool = False) -> None:
        self.body.weights_changed(by_operators=by_operators)

    def score(self, features: Any, labels: np.ndarray) -> np.ndarray:
        return self.body.score(features, labels)

    def learn(
        self, rows: Rows, states: States | None, scale: float, seed: int, drawn: Candidates | None
    ) -> tuple[float, States]:
        return self.body.learn(rows, None, scale, seed, drawn)

    def _window_start(self, length: int) -> int:
        """For the last of so many tokens."""
        return max(0, -((self.window - length) // self.stride) * self.stride)

    def _groups(self, lengths: Sequence[int], widths: Sequence[int] | None = None) -> list[slice]:
        """Runs of texts for one pass each. `widths` are their keys, which padding makes count."""
        cuts, tokens, widest = [0], 0, 0
        for at, (length, width) in enumerate(zip(lengths, widths or lengths, strict=True)):
            tokens, widest = tokens + length, max(widest, width)
            size = (at + 1 - cuts[-1]) * widest // 4 if self.body.pads else tokens
            if size > _GROUP_TOKENS and at > cuts[-1]:
                cuts.append(at)
                tokens, widest = length, width
        return [slice(*ends) for ends in pairwise([*cuts, len(lengths)]) if ends[0] < ends[1]]

    def _windows(self, row: int, text: np.ndarray, known: int) -> Iterator[_Window]:
        done = known
        while done < len(text):
            start = self._window_start(done + 1)
            stop = min(start + self.window, len(text))
            yield _Window(row, text[start:stop], np.arange(done - known, stop - known))
            done = stop

    def _encode_windows(self, windows: Sequence[_Window]) -> Iterator[tuple[Any, tuple]]:
        for group in self._groups([len(window.ids) for window in windows]):
            rows, ids, times = zip(*windows[group], strict=True)
            lengths, counts = _lengths(ids), _lengths(times)
            read = np.arange(counts.sum()) + np.repeat(np.cumsum(lengths - counts), counts)
            features = self.body.features(np.concatenate(ids, dtype=np.int32), lengths, read)
            yield features, (np.repeat(rows, counts), np.concatenate(times))

    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        windows: list[_Window] = []
        after = np.zeros((len(inputs), self.window), np.int32)
        for row, length in enumerate(lengths):
            known = states[0][row][states[0][row] > 0].astype(np.int32) - 1 if states else _NO_IDS
            text = np.append(known, inputs[row, :length])
            windows += self._windows(row, text, len(known))
            last = text[self._window_start(len(text)) :]
            after[row, : len(last)] = last + 1
        return (Encoded(*part, [after]) for part in self._encode_windows(windows))

    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """First windows go as trees, each in one pass. Later ones share nothing."""
        firsts = [ids[: self.window] for ids in inputs]
        late = [
            min(len(own), max(0, len(ids) - self.window))
            for ids, own in zip(inputs, labels, strict=True)
        ]
        early = [own[: len(own) - count] for own, count in zip(labels, late, strict=True)]
        found: list[np.ndarray] = []
        for group in self._groups(
            PrefixTree(firsts, early).new_nodes.tolist(), list(map(len, firsts))
        ):
            found += self._tree_losses(PrefixTree(firsts[group], early[group]))
        for row in np.flatnonzero(late).tolist():
            own, parts = labels[row][-late[row] :], [found[row]]
            windows = list(self._windows(row, inputs[row], len(inputs[row]) - late[row]))
            parts += [
                self.score(part, own[times]) for part, (_, times) in self._encode_windows(windows)
            ]
            found[row] = np.concatenate(parts)
        return found

    def _tree_losses(self, tree: PrefixTree) -> list[np.ndarray]:
        if not len(tree.edge_nodes):
            return tree.by_text(np.zeros(0, np.float32))
        paths = [path for path, new in zip(tree.paths, tree.new_nodes, strict=True) if new]
        nodes = np.arange(len(tree.ids))
        # A layer's keys are read within its own turn, so all layers can share a table.
        tables = [self.body.new_table(len(nodes))] * self.block.config.layers
        past = Past(tables, nodes, _lengths(paths), np.concatenate(paths))
        read, places = np.unique(tree.edge_nodes, return_inverse=True)
        features = self.body.features(tree.ids, tree.new_nodes[tree.new_nodes > 0], read, past)
        return tree.by_text(self.score(features[places], tree.edge_labels))

    def _extend(
        self, texts: Texts, more: Sequence[np.ndarray], predicts: bool
    ) -> tuple[list[np.ndarray], Texts]:
        """Each text gains at least one id. Where its window moves, all of that is read again."""
        ids, kept, new = [], [], []
        for before, rows, own in zip(texts.ids, texts.rows, more, strict=True):
            start = self._window_start(len(before) + len(own))
            ids.append(np.concatenate([before, own])[start:])
            kept.append(_NO_IDS if start else rows)
            new.append(ids[-1] if start else own)
        lengths, widths, store = _lengths(new), _lengths(ids), texts.store
        starts = starts_of(lengths)
        taken, flat = store.take_rows(starts[-1], len(ids)), np.concatenate(new)
        runs = zip(kept, pairwise(starts.tolist()), strict=True)
        all_rows = [np.concatenate([rows, taken[start:stop]]) for rows, (start, stop) in runs]
        logprobs = []
        for group in self._groups(lengths.tolist(), widths.tolist()):
            tokens = slice(starts[group.start], starts[group.stop])
            past = Past(store.tables, taken[tokens], widths[group], np.concatenate(all_rows[group]))
            ends = np.cumsum(lengths[group]) - 1
            features = self.body.features(flat[tokens], lengths[group], ends, past)
            logprobs += [self.body.log_probabilities(features)] if predicts else []
        return logprobs, Texts(store, ids, all_rows)

    def most_kept_tokens(self, prompt: int, added: int, rows: int, is_beam: bool) -> int:
        """The most whose keys are kept at once, as `rows` texts add tokens to one prompt.

        A prompt's keys are shared until the window moves. Then every row reads its own window,
        while the old keys are still held. A beam's rows share most of what they write, so there
        this counts only what they are sure to need.
        """
        # A text is read from its opening token up to the last token but one. Samples part at the
        # prompt's last token, and a beam's rows after it.
        shared, longest = prompt + is_beam, prompt + added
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

    def read(self, prefixes: Sequence[np.ndarray]) -> Texts:
        store = KeyStore(self.block.config.layers, self.body.new_table, self.token_bytes)
        distinct = {ids.tobytes(): ids for ids in prefixes if len(ids)}
        texts = Texts(store, *[[_NO_IDS] * len(distinct)] * 2)
        if distinct:
            texts = self._extend(texts, list(distinct.values()), predicts=False)[1]
        numbers = {key: number for number, key in enumerate([*distinct, b""])}
        texts = Texts(store, [*texts.ids, _NO_IDS], [*texts.rows, _NO_IDS])
        return texts.select([numbers[ids.tobytes()] for ids in prefixes])

    def step(self, ids: np.ndarray, states: Texts) -> tuple[np.ndarray, Texts]:
        parts, texts = self._extend(states, list(ids[:, None]), predicts=True)
        return parts[0] if len(parts) == 1 else np.concatenate(parts), texts

    def select(self, states: Texts, rows: np.ndarray) -> Texts:
        return states.select(rows.tolist())


class GptScorer(LanguageScorer):
    _runner: GptRunner

    def __init__(self, runner: GptRunner, tokenizer: Tokenizer, precision: Precision) -> None:
        super().__init__(runner, tokenizer, precision)
        self._body, self.window, self.stride = runner.body, runner.window, runner.stride

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        tokens = self._runner.most_kept_tokens(prompt, added, rows, is_beam)
        return tokens * self._runner.token_bytes

    def with_stride(self, stride: int) -> Scorer:
        if require_integer("stride", stride) > self._body.block.config.max_length:
            raise LmbucketError(
                f"a stride of {stride} would skip tokens, as the model sees {self.window}; lower it"
            )
        other = copy.copy(self)  # which shares the lock
        other._runner, other.stride = GptRunner(self._body, stride), stride
        return other
