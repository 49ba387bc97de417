"""Which uses of a block's graphs have passed the first-run check."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.gradient_paths import reached_nodes
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.training.module.agreement import Candidate, Check, Purpose, coverage
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller, hooks_set_aside
from lmbucket.training.module.compiling import Route
from lmbucket.training.module.failures import clear_block_failures
from lmbucket.training.module.parameters import Parameters


class Checked:
    def __init__(self, caller: Caller, parameters: Parameters) -> None:
        self._caller = caller
        self._parameters = parameters
        self._passed: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # with what coverage

    def forget(self) -> None:
        self._passed.clear()

    def require(
        self,
        graph: SymbolGraph,
        route: Route,
        part: Part,
        purpose: Purpose,
        make_candidate: Callable[[], Candidate],
    ) -> None:
        """Runs the check, unless this use of the graph has passed one as thorough."""
        learned = tuple(
            name for name, parameter in self._parameters.items() if parameter.grad_req != "null"
        )
        use = purpose.training, purpose.loss is None, purpose.shows_outputs
        key = part.bucket.task, graph.wiring, len(graph.heads), use, learned, frozenset(route.swaps)
        rows, steps = coverage(part)
        if any(rows <= most and steps <= longest for most, longest in self._passed[key]):
            return
        candidate = make_candidate()
        if purpose.training and candidate.holds_all:
            _require_a_gradient(graph, learned)
        if rows or purpose.loss is None:
            with clear_block_failures(part), hooks_set_aside(self._caller.block):
                Check(self._caller, self._parameters, candidate, purpose)(part)
            self._passed[key].append((rows, steps))


def _require_a_gradient(graph: SymbolGraph, learned: tuple[str, ...]) -> None:
    if reached_nodes(graph).isdisjoint(map(graph.variables.get, learned)):
        raise LmbucketError(
            "no gradient reaches any parameter from the block's output; check grad_req, "
            "stop_gradient, and that it returns its logits first"
        )
