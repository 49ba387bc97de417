"""How many tokens a stored graph can read at once, which only the graph itself tells."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.graph import Kind, SymbolGraph
from lmbucket.models.graphs.lookups import Lookups


class Positions:
    """A table of positions limits the length. Past it, a slice of the table no longer fits the
    text, and Embedding and `take` clip their ids in silence.

    `graphs` are by the length that each is for, where 0 is any.
    """

    def __init__(
        self, config: Any, graphs: Mapping[int, SymbolGraph], weights: Mapping[str, Kind]
    ) -> None:
        self._config, self._graphs, self._weights = config, graphs, dict(weights)
        self._overruns = cache(self._find_overruns)
        self._embeddings = lru_cache(256)(self._lookups)
        self._shortest = min(graphs) or 1
        self._known_to_fit, self._limit = self._shortest, 0  # no limit has been met yet

    @cached_property
    def bucket_widths(self) -> list[int]:
        """Of the graphs that are for one length, those that fit, in order."""
        return [width for width in sorted(self._graphs) if self._fits(width)]

    def within_limit(self, width: int) -> int:
        """For a graph of any length: this width, or else the widest that fits."""
        while not self._limit and self._known_to_fit < width:
            # By doubling, since a trial far past the limit could take much memory.
            trial = min(width, 2 * self._known_to_fit)
            if self._fits(trial):
                self._known_to_fit = trial
            else:
                wider = range(self._known_to_fit + 1, trial)
                fitting = bisect_left(wider, True, key=lambda width: not self._fits(width))
                self._limit = self._known_to_fit + fitting
        return min(width, self._limit or width)

    def require_unclipped(self, ids: np.ndarray) -> None:
        """For (rows, width) ids, whose values may overrun a table where their number does not."""
        words = ids.clip(0, self._config.vocab_size - 1)  # padding may lie outside, and be clipped
        for table, size, asked in self._embeddings(*ids.shape)(self._as_data(words)):
            if asked.max() >= size:
                raise LmbucketError(
                    f"the model's {table} has {size} rows, and this text asks it for row "
                    f"{int(asked.max())}; train the block again with a larger table"
                )

    def _lookups(self, rows: int, width: int, with_take: bool = False) -> Lookups:
        graph = self._graphs.get(0) or self._graphs[width]
        shapes, types = graph.infer(self._weights | self._config.inputs.kinds(rows, width))
        return Lookups(graph, shapes, types, with_take=with_take)

    def _as_data(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"data": ids.T if self._config.inputs.layout == "TN" else ids}

    def _find_overruns(self, width: int) -> set[tuple[str, str]] | None:
        """The tables that a full row overruns, each with the end; None if shapes do not fit."""
        rows = self._config.rows or 1
        try:
            lookups = self._lookups(rows, width, with_take=True)
        except (LmbucketError, KeyError):
            return None
        # Positions may be counted over the ids that are not padding, or that are above 0.
        word = 2 if self._config.padding == 1 else 1
        overruns = set()
        for table, size, asked in lookups(self._as_data(np.full((rows, width), word))):
            if asked.min() < 0:
                overruns.add((table, "start"))
            if asked.max() >= size:
                overruns.add((table, "end"))
        return overruns

    def _fits(self, width: int) -> bool:
        """What is wrong at the shortest width too is no matter of length: running reports it."""
        always = self._overruns(self._shortest)
        if always is None:
            return True
        overruns = self._overruns(width)
        return overruns is not None and overruns <= always
