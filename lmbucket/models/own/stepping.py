"""Generating with a stored graph, whose recurrent and Transformer layers keep their state.

Nothing says how a user's graph treats time, so each way of stepping is tried first, against
reading the whole text again. That is also what is left if none agrees with it.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked

from lmbucket.batching.language.held_out import BATCH_SIZE
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.graphs.graph import VARIABLE, Entry, SymbolGraph
from lmbucket.models.graphs.kept import CannotKeep, Kept, Memory
from lmbucket.models.graphs.padding import KNOWN_OPERATORS
from lmbucket.randomness import keyed_generator

# Operators that cannot tell how far into its text a token is, unless they work along time.
_WITHOUT_POSITIONS = KNOWN_OPERATORS | {VARIABLE, "Embedding", "RNN", "_rnn_param_concat", "_zeros"}
_WITHOUT_POSITIONS |= {"zeros_like", "broadcast_axis"}
# For those that work along an axis, the setting that names it and its default.
_AXES = {"Concat": ("dim", 1), "SliceChannel": ("axis", 1)}
_AXES |= dict.fromkeys(["slice_axis", "softmax", "log_softmax", "LayerNorm"], ("axis", -1))
_TRIAL_STEPS = 4
_NOTHING: Memory = {}


class Way(Enum):
    NEW_TOKENS = auto()  # the graph is given only those
    IN_PLACE = auto()  # it is given the whole text, and its layers compute only the new tokens
    READ_AGAIN = auto()


class Text(NamedTuple):
    ids: np.ndarray
    remembered: int = 0  # how many of the ids `memory` stands for
    memory: Memory = _NOTHING


class _Piece(NamedTuple):
    """The ids of a text that the graph is given. Those from `first` on are new."""

    ids: np.ndarray
    first: int
    memory: Memory


class KeptTexts:
    """The kind of state of a stored graph: a list of `Text`. `scorer` is its GraphScorer."""

    def __init__(self, scorer: Any) -> None:
        self._scorer = scorer

    def read(self, prefixes: Sequence[np.ndarray]) -> list[Text]:
        self._scorer.require_comparable()
        return [Text(ids) for ids in prefixes]

    def step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, list[Text]]:
        texts = [
            text._replace(ids=np.append(text.ids, new_id))
            for text, new_id in zip(states, ids, strict=True)
        ]
        if self._scorer.way is not Way.READ_AGAIN:
            with suppress(CannotKeep):  # as where lengths come from ids, and one is the padding's
                return self._advance(texts, self._scorer.way)
        return self._read_again(texts), [Text(text.ids) for text in texts]

    def select(self, states: Any, rows: np.ndarray) -> list[Text]:
        return [states[row] for row in rows]

    def join(self, states: Sequence[Any]) -> list[Text]:
        return [text for texts in states for text in texts]

    def _read_again(self, texts: Sequence[Text]) -> np.ndarray:
        return self._scorer.next_logits([text.ids for text in texts])

    def _piece(self, text: Text, way: Way) -> tuple[int, _Piece]:
        """Returns the width that the text is read at, and the piece that holds its end."""
        if way is Way.NEW_TOKENS:
            new_ids = text.ids[text.remembered :]
            return len(new_ids), _Piece(new_ids, 0, text.memory)
        width = self._scorer.width(len(text.ids))
        start = (len(text.ids) - 1) // width * width
        if text.remembered <= start:
            return width, _Piece(text.ids[start:], 0, _NOTHING)
        return width, _Piece(text.ids[start:], text.remembered - start, text.memory)

    def _advance(self, texts: Sequence[Text], way: Way) -> tuple[np.ndarray, list[Text]]:
        """Returns the logits of the token after each text, and the texts remembered."""
        by_width = defaultdict(list)
        for number, text in enumerate(texts):
            width, piece = self._piece(text, way)
            by_width[width].append((number, piece))
        logits: list[Any] = [None] * len(texts)
        remembered = list(texts)
        for width, members in by_width.items():
            for group in chunked(members, self._scorer.batch_rows(width, BATCH_SIZE)):
                numbers, pieces = zip(*group, strict=True)
                scores, memories = self._run(pieces, width)
                for number, row_scores, memory in zip(numbers, scores, memories, strict=False):
                    logits[number] = row_scores
                    remembered[number] = Text(texts[number].ids, len(texts[number].ids), memory)
        return np.stack(logits), remembered

    def _run(self, pieces: Sequence[_Piece], width: int) -> tuple[np.ndarray, Sequence[Memory]]:
        config = self._scorer.config
        fillers = (config.rows or len(pieces)) - len(pieces)
        pieces = [*pieces, *[_Piece(np.zeros(0, int), 0, _NOTHING)] * fillers]
        ids = np.full((len(pieces), width), config.padding)
        for row, piece in enumerate(pieces):
            ids[row, : len(piece.ids)] = piece.ids
        firsts = np.array([piece.first for piece in pieces])
        ends = np.array([len(piece.ids) for piece in pieces])
        kept = Kept(firsts, ends, [piece.memory for piece in pieces])
        return self._scorer.logits_after(ids, kept), kept.after

    def best_way(self, graphs: dict[int, SymbolGraph], window: int) -> Way:
        """Returns the cheapest way that passes the trial. Carried states go `window` at a time."""
        carries = self._scorer.config.carries
        ways = [] if carries else [Way.IN_PLACE]  # which would begin each window afresh
        if 0 in graphs and self._is_without_positions(graphs[0].logits_alone):
            ways.insert(0, Way.NEW_TOKENS)
        # The longer text grows past the end of a width.
        lengths = 1, (window if carries else self._scorer.width(2)) - _TRIAL_STEPS // 2
        return next((way for way in ways if self._agrees(way, lengths)), Way.READ_AGAIN)

    def _is_without_positions(self, graph: SymbolGraph) -> bool:
        """Returns whether earlier tokens reach a later one through the RNN operators alone."""
        if not {node.op for node in graph.nodes} <= _WITHOUT_POSITIONS:
            return False
        specs = partial(self._scorer.specs, self._scorer.config.rows or 2)
        shorter, longer = (graph.infer(specs(width))[0] for width in (1, 2))

        def values_read(number: int) -> Sequence[Entry]:
            return () if graph.nodes[number].op == "zeros_like" else graph.nodes[number].inputs

        for node in map(graph.nodes.__getitem__, graph.upstream(graph.heads, values_read)):
            if node.op in _AXES:
                axis = node.setting(*_AXES[node.op])
                if any(shorter[entry][axis] != longer[entry][axis] for entry in node.inputs):
                    return False
        return True

    def _agrees(self, way: Way, lengths: Sequence[int]) -> bool:
        generator = keyed_generator(0, "stepping")
        words = np.setdiff1d(np.arange(self._scorer.config.vocab_size), self._scorer.config.padding)
        texts = [Text(generator.choice(words, max(0, length))) for length in lengths]
        for _ in range(_TRIAL_STEPS):
            texts = [
                text._replace(ids=np.append(text.ids, generator.choice(words))) for text in texts
            ]
            try:
                logits, texts = self._advance(texts, way)
            except CannotKeep:
                return False
            if not np.allclose(
                log_softmax(logits), log_softmax(self._read_again(texts)), 1e-5, 1e-4
            ):
                return False
        return True
