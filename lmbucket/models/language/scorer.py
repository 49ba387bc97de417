"""The scorer of every left-to-right model."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lmbucket.batching.language.held_out import held_out_stream, sentence_rows
from lmbucket.batching.stream import Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.language.runner import Runner, Stepping
from lmbucket.models.scorer import Losses, LossesWithFeatures, Scorer
from lmbucket.models.weights import weights_of
from lmbucket.tokenization.tokenizer import Tokenizer


class _State(NamedTuple):
    scorer: Scorer
    rows: int
    states: Any
    log_sums: np.ndarray | None = None  # each row's logits less its log-probabilities, if stepped


def start_id_of(config: Any) -> int | None:
    """Returns the token that a model reads a text after, if that is not its end token."""
    return getattr(config, "start_id", None)


def _whole_numbers(given: Any, what: str, stop: int) -> np.ndarray:
    numbers = np.asarray(given)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise LmbucketError(f"{what} must be a flat list of whole numbers, not {given!r:.60}")
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < stop:
        raise LmbucketError(f"{what} run from 0 to {stop - 1}, so these do not fit: {given!r:.60}")
    return numbers.astype(np.int32)


class SteppingScorer(Scorer):
    """Offers `read`, `step`, `select` and `join` to a caller, whose ids and states it checks."""

    scores_ending = True

    def __init__(
        self, block: Any, stepping: Stepping, tokenizer: Tokenizer, precision: Precision
    ) -> None:
        super().__init__(tokenizer, precision, weights_of(block))
        self._stepping = stepping
        self._vocab_size = block.config.vocab_size
        self._start_id = start_id_of(block.config)
        ends = tokenizer.vocabulary.eos_id, *(getattr(block.config, "end_ids", None) or ())
        self.end_ids = frozenset(end for end in ends if end is not None)

    def read(self, prefixes: Sequence[Sequence[int]]) -> tuple[np.ndarray, Any]:
        vocabulary = self.tokenizer.vocabulary
        opening = []
        if vocabulary.opens:
            opening = [vocabulary.eos_id if self._start_id is None else self._start_id]
        rows = [_whole_numbers([*opening, *prefix], "ids", self._vocab_size) for prefix in prefixes]
        before_last = _State(self, len(rows), self._stepping.read([ids[:-1] for ids in rows]))
        logprobs, state = self.step(before_last, [ids[-1] if len(ids) else 0 for ids in rows])
        empty_rows = [row for row, ids in enumerate(rows) if not len(ids)]
        if empty_rows:
            logprobs[empty_rows] = 0  # a first word that nothing precedes is given, at no cost
            state = _State(self, len(rows), self._stepping.read(rows), state.log_sums)
        return logprobs, state

    def step(self, state: Any, ids: Any) -> tuple[np.ndarray, Any]:
        ids = _whole_numbers(ids, "ids", self._vocab_size)
        self._require_our_state(state)
        if len(ids) != state.rows:
            raise LmbucketError(f"the state has {state.rows} rows; give an id each, not {len(ids)}")
        if not len(ids):
            return np.zeros((0, self._vocab_size), np.float32), state
        logits, states = self._stepping.step(ids, state.states)
        log_sums = np.empty(len(ids), np.float32)
        # A block of the user's may have more outputs than the vocabulary has words, or fewer.
        logprobs = np.ascontiguousarray(log_softmax(logits, log_sums)[:, : self._vocab_size])
        if missing := self._vocab_size - logprobs.shape[1]:
            logprobs = np.pad(logprobs, [(0, 0), (0, missing)], constant_values=-np.inf)
        return logprobs, _State(self, len(ids), states, log_sums)

    def log_sums(self, state: Any) -> np.ndarray:
        return state.log_sums

    def select(self, state: Any, row_numbers: Any) -> Any:
        self._require_our_state(state)
        rows = _whole_numbers(row_numbers, "row numbers", state.rows)
        return _State(self, len(rows), self._stepping.select(state.states, rows))

    def join(self, states: Iterable[Any]) -> Any:
        states = [states] if isinstance(states, _State) else list(states)
        for state in states:
            self._require_our_state(state)
        filled = [state.states for state in states if state.rows]
        joined = self._stepping.join(filled) if filled else self._stepping.read([])
        return _State(self, sum(state.rows for state in states), joined)

    def _require_our_state(self, state: Any) -> None:
        if not isinstance(state, _State) or state.scorer is not self:
            raise LmbucketError("this is not a state of this scorer; pass what it last returned")


class LanguageScorer(SteppingScorer):
    rules = ("sentence", "stream")

    def __init__(
        self, block: Any, runner: Runner, tokenizer: Tokenizer, precision: Precision
    ) -> None:
        super().__init__(block, runner.state_kind, tokenizer, precision)
        self._runner = runner
        self.window = runner.state_kind.window
        self.stride = runner.state_kind.stride

    def with_stride(self, stride: int) -> Scorer:
        if self.window is None:
            return super().with_stride(stride)
        other = copy.copy(self)  # which shares the lock, as it shares the body's buffers
        other._stepping = state_kind = self._runner.state_kind.with_stride(stride)
        other._runner = replace(self._runner, state_kind=state_kind)
        other.stride = stride
        return other

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        return self._runner.state_kind.state_bytes(prompt, added, rows, is_beam=is_beam)

    def _batches(self, store: Store, rule: str, batch_size: int) -> Iterator[Batch]:
        # Each batch of a stream reads its window anew, so it should hold at least one stride.
        least = min(self.stride or 0, len(store.tokens) + len(store))
        return held_out_stream(
            store, rule, batch_size, start_id=self._start_id, least_window=least
        ).epoch()

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        states = None
        for batch in self._batches(store, rule, batch_size):
            labels, lengths = batch["labels"], batch["lengths"]
            first_states = states if rule == "stream" else None
            losses, states = self._runner.losses((batch["inputs"], labels, lengths), first_states)
            for row, (number, length) in enumerate(zip(batch.index, lengths, strict=True)):
                yield number, labels[row, :length], losses[row, :length]

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        states = None
        for batch in self._batches(store, "stream", 1):
            for part in self._runner.state_kind.encode(batch["inputs"], batch["lengths"], states):
                states = part.states
                labels = batch["labels"][part.places]
                losses, _ = self._runner.head.score(part.features, labels)
                if self._runner.uses_operators:
                    yield labels, losses, part.features.asnumpy()
                else:
                    yield labels, losses, part.features.copy()

    def shared_losses(
        self, store: Store, given: Sequence[int], batch_size: int
    ) -> list[np.ndarray]:
        rows = sorted(sentence_rows(store, self._start_id), key=lambda row: row.inputs.tobytes())
        by_sentence = [np.zeros(0, np.float32)] * len(store)
        if rows:
            inputs = [row.inputs for row in rows]
            labels = [row.labels[given[row.number] :] for row in rows]
            all_losses = self._runner.state_kind.shared_losses(inputs, labels)
            for row, losses in zip(rows, all_losses, strict=True):
                by_sentence[row.number] = losses
        return by_sentence
