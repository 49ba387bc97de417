"""Tells the user, once, how their block runs."""

from lmbucket.backend import mx
from lmbucket.errors import log
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.report import Swap, require_products_on_kernels, summary
from lmbucket.training.module.compiling import Route
from lmbucket.training.module.guards import stock_rnn_faults


class Notices:
    """`swaps` gathers the lines of every route so far."""

    def __init__(self, precision: Precision) -> None:
        self.swaps: dict[Swap, None] = {}
        self._precision = precision
        self._warnings: set[str] = set()
        self._precision_checked: set[str] = set()  # by task
        self._summarised: set[str] = set()  # by task, in this fit

    def begin_fit(self) -> None:
        self._summarised.clear()

    def note(self, route: Route, task: str) -> None:
        # Once for each task, so that a fit is refused at its first step or not at all.
        if task not in self._precision_checked:
            require_products_on_kernels(route.swaps, self._precision)
            self._precision_checked.add(task)
        self.swaps |= dict.fromkeys([*route.swaps, *route.unfused_layers])

    def summarise(self, route: Route, task: str) -> None:
        """Says how much of the task's block runs on the kernels."""
        if task in self._summarised:
            return
        self._summarised.add(task)
        others = route.compiled.program.without_kernels() if route.compiled else []
        line = summary([*route.swaps, *others], route.unfused_layers)
        log.warning("%s", f"{task}: {line}" if task else line)

    def warn_of_stock_rnns(self, route: Route, block: mx.gluon.Block) -> None:
        """For training on a CPU. It raises if MXNet's own RNN would give wrong gradients."""
        stock = {swap.operator for swap in route.swaps if not swap.swapped}
        if stock & {"RNN", "the whole block"}:
            for warning in stock_rnn_faults(block):
                self.warn_once(warning)

    def warn_once(self, line: str) -> None:
        if line not in self._warnings:
            self._warnings.add(line)
            log.warning("%s", line)
