"""How many tokens a stored graph can read at once, which only the graph itself tells."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.graph import ArraySpec, SymbolGraph
from lmbucket.models.graphs.lookups import Lookups


class Positions:
    """Finds out by trial which widths a graph's table of positions allows.

    Past its limit, a slice of the table no longer fits the text, and Embedding and `take` clip
    their ids in silence. `graphs` are by the length that each is for, where 0 is any.
    """

    def __init__(
        self, config: Any, graphs: Mapping[int, SymbolGraph], weights: Mapping[str, ArraySpec]
    ) -> None:
        self._config = config
        self._graphs = graphs
        self._weights = dict(weights)
        self._overruns = cache(self._find_overruns)
        self._embeddings = lru_cache(256)(self._lookups)
        self._shortest = min(graphs) or 1
        self._known_to_fit = self._shortest
        self._limit: int | None = None  # until one is met

    @cached_property
    def bucket_widths(self) -> list[int]:
        """Returns, in order, the widths that have a graph of their own and that fit."""
        return [width for width in sorted(self._graphs) if self._fits(width)]

    def within_limit(self, width: int) -> int:
        """Returns `width`, or the widest that fits if that is less, for a graph of any length."""
        while self._limit is None and self._known_to_fit < width:
            # By doubling, since a trial far past the limit could take much memory.
            trial = min(width, 2 * self._known_to_fit)
            if self._fits(trial):
                self._known_to_fit = trial
            else:
                wider = range(self._known_to_fit + 1, trial)
                fitting = bisect_left(wider, x=True, key=lambda width: not self._fits(width))
                self._limit = self._known_to_fit + fitting
        return width if self._limit is None else min(width, self._limit)

    def require_unclipped(self, ids: np.ndarray) -> None:
        """Refuses (rows, width) ids whose values overrun a table, though their number may fit."""
        words = ids.clip(0, self._config.vocab_size - 1)  # padding may lie outside, and be clipped
        for table, size, asked in self._embeddings(*ids.shape)(self._as_data(words)):
            if asked.max() >= size:
                raise LmbucketError(
                    f"the model's {table} has {size} rows, and this text asks it for row "
                    f"{int(asked.max())}; train the block again with a larger table"
                )

    def _lookups(self, rows: int, width: int, with_take: bool = False) -> Lookups:
        graph = self._graphs[0 if 0 in self._graphs else width]
        shapes, types = graph.infer(self._weights | self._config.inputs.kinds(rows, width))
        return Lookups(graph, shapes, types, with_take=with_take)

    def _as_data(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"data": ids.T if self._config.inputs.layout == "TN" else ids}

    def _find_overruns(self, width: int) -> set[tuple[str, str]] | None:
        """Returns the tables that a full row overruns, each with "start" or "end".

        It returns None if the graph's shapes do not fit this width.
        """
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
        """Returns whether this width has no fault that the shortest lacks.

        What is wrong at the shortest width too is no matter of length: running reports it.
        """
        at_shortest = self._overruns(self._shortest)
        if at_shortest is None:
            return True
        overruns = self._overruns(width)
        return overruns is not None and overruns <= at_shortest
