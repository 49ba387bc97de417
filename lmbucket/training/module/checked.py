"""Which uses of a block's graphs have passed the first-run check."""

from collections import defaultdict
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.gradient_paths import gives_a_gradient
from lmbucket.training.module.agreement import Check, coverage
from lmbucket.training.module.batches import Part
from lmbucket.training.module.compiling import Route
from lmbucket.training.module.failures import clear_block_failures
from lmbucket.training.module.parameters import Parameters


class Checked:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._passed: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # with what coverage

    def forget(self) -> None:
        self._passed.clear()

    def require(self, check: Check, route: Route, part: Part, is_whole: bool = True) -> None:
        """Runs the check, unless this use of its graph has passed one as thorough.

        `is_whole` says that the graph has all that the block computes.
        """
        graph, purpose = check.graph, check.purpose
        learned = tuple(
            name for name, parameter in self._parameters.items() if parameter.grad_req != "null"
        )
        use = purpose.training, purpose.loss is None, purpose.shows_outputs
        key = part.bucket.task, graph.wiring, len(graph.heads), use, learned, frozenset(route.swaps)
        rows, steps = coverage(part)
        if any(rows <= most and steps <= longest for most, longest in self._passed[key]):
            return
        if purpose.training and is_whole and not gives_a_gradient(graph, learned):
            raise LmbucketError(
                "no gradient reaches any parameter from the block's output; check grad_req, "
                "stop_gradient, and that it returns its logits first"
            )
        if rows or purpose.loss is None:
            with clear_block_failures(part):
                check(part)
            self._passed[key].append((rows, steps))
