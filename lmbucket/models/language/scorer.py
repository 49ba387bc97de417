"""The scorer of every left-to-right model."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmbucket.batching.language.held_out import held_out_stream, sentence_rows
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.language.runner import Runner
from lmbucket.models.scorer import Losses, LossesWithFeatures, Scorer
from lmbucket.tokenization.tokenizer import Tokenizer


class _State(NamedTuple):
    scorer: Scorer
    rows: int
    states: Any


def start_id_of(config: Any) -> int | None:
    """The token that a model reads a text after, if that is not its end token."""
    return getattr(config, "start_id", None)


def _whole_numbers(given: Any, what: str, stop: int) -> np.ndarray:
    found = np.asarray(given)
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise LmbucketError(f"{what} must be a flat list of whole numbers, not {given!r:.60}")
    if found.size and not 0 <= found.min() <= found.max() < stop:
        raise LmbucketError(f"{what} run from 0 to {stop - 1}, so these do not fit: {given!r:.60}")
    return found.astype(np.int32)


class SteppingScorer(Scorer):
    """Checks the ids and the states that a caller steps with."""

    scores_ending = True
    _start_id: int | None = None

    def __init__(self, tokenizer: Tokenizer, precision: Precision, words: int) -> None:
        super().__init__(tokenizer, precision)
        self._words = words

    @abstractmethod
    def _read(self, prefixes: Sequence[np.ndarray]) -> Any:
        """The states after each list of ids."""

    @abstractmethod
    def _step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, Any]: ...

    @abstractmethod
    def _select(self, states: Any, rows: np.ndarray) -> Any: ...

    def read(self, prefixes: Sequence[Sequence[int]]) -> tuple[np.ndarray, Any]:
        vocabulary = self.tokenizer.vocabulary
        opener = vocabulary.eos_id if self._start_id is None else self._start_id
        first = [opener] * vocabulary.opens
        rows = [_whole_numbers([*first, *prefix], "ids", self._words) for prefix in prefixes]
        before = _State(self, len(rows), self._read([ids[:-1] for ids in rows]))
        logprobs, state = self.step(before, [ids[-1] if len(ids) else 0 for ids in rows])
        if unread := [row for row, ids in enumerate(rows) if not len(ids)]:
            logprobs[unread] = 0  # a first word that nothing precedes is given, and costs nothing
            state = _State(self, len(rows), self._read(rows))
        return logprobs, state

    def step(self, state: Any, ids: Any) -> tuple[np.ndarray, Any]:
        ids = _whole_numbers(ids, "ids", self._words)
        if len(ids) != self._own(state).rows:
            raise LmbucketError(f"the state has {state.rows} rows; give an id each, not {len(ids)}")
        if not len(ids):
            return np.zeros((0, self._words), np.float32), state
        logprobs, states = self._step(ids, state.states)
        return logprobs, _State(self, len(ids), states)

    def select(self, state: Any, row_numbers: Any) -> Any:
        rows = _whole_numbers(row_numbers, "row numbers", self._own(state).rows)
        return _State(self, len(rows), self._select(state.states, rows))

    def _own(self, state: Any) -> _State:
        if not isinstance(state, _State) or state.scorer is not self:
            raise LmbucketError("this is not a state of this scorer; pass what it last returned")
        return state


class LanguageScorer(SteppingScorer):
    rules = ("sentence", "stream")

    def __init__(self, runner: Runner, tokenizer: Tokenizer, precision: Precision) -> None:
        super().__init__(tokenizer, precision, runner.block.config.vocab_size)
        self._runner, self._start_id = runner, start_id_of(runner.block.config)

    def weights_changed(self) -> None:
        self._runner.weights_changed(by_operators=True)

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        states = None
        for batch in held_out_stream(store, rule, batch_size, start_id=self._start_id).epoch():
            labels, lengths = batch["labels"], batch["lengths"]
            first = states if rule == "stream" else None
            losses, states = self._runner.losses((batch["inputs"], labels, lengths), first)
            for row, (number, length) in enumerate(zip(batch.index, lengths, strict=True)):
                yield number, labels[row, :length], losses[row, :length]

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        states = None
        for batch in held_out_stream(store, "stream", start_id=self._start_id).epoch():
            for part in self._runner.encode(batch["inputs"], batch["lengths"], states):
                labels, states = batch["labels"][part.places], part.states
                losses, features = self._runner.score(part.features, labels), part.features
                yield (
                    labels,
                    losses,
                    features.asnumpy() if hasattr(features, "asnumpy") else features.copy(),
                )

    def shared_losses(
        self, store: Store, given: Sequence[int], batch_size: int
    ) -> list[np.ndarray]:
        rows = sorted(sentence_rows(store, self._start_id), key=lambda row: row.inputs.tobytes())
        found = [np.zeros(0, np.float32)] * len(store)
        if rows:
            numbers, inputs, labels = zip(*rows, strict=True)
            wanted = [own[given[number] :] for number, own in zip(numbers, labels, strict=True)]
            for number, own in zip(
                numbers, self._runner.shared_losses(inputs, wanted), strict=True
            ):
                found[number] = own
        return found

    def _read(self, prefixes: Sequence[np.ndarray]) -> Any:
        return self._runner.read(prefixes)

    def _step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, Any]:
        return self._runner.step(ids, states)

    def _select(self, states: Any, rows: np.ndarray) -> Any:
        return self._runner.select(states, rows)
