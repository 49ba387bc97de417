"""The first-run check of a traced graph, against the block's Python on a few rows."""

from dataclasses import dataclass
from functools import partial

from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.gradient_paths import unreached_operators
from lmbucket.training.module.agreement import Check, Disagreement, Outcome, few_rows
from lmbucket.training.module.batches import Part
from lmbucket.training.module.blame import ITS_OUTPUT, first_layer_that_differs
from lmbucket.training.module.failures import clear_pending_error
from lmbucket.training.module.guards import LayoutError
from lmbucket.training.module.on_arrays import trial_call
from lmbucket.training.module.passes import BlockPass, StockPass
from lmbucket.training.module.python_state import restoring_state, restoring_statistics
from lmbucket.training.module.tracing import Trace, Tracer


@dataclass(frozen=True)
class TraceCheck(Check):
    """Its `graph` is the trace's, without the outputs that go unused."""

    trace: Trace
    tracer: Tracer

    def _compare(self, part: Part) -> None:
        try:
            self._compare_rows(few_rows(part))
            return
        except (LayoutError, Disagreement):
            raise
        except Exception:  # the block may have its number of rows built in
            clear_pending_error()
        self._compare_rows(part, is_last_try=True)

    def _compare_rows(self, part: Part, is_last_try: bool = False) -> None:
        try:
            expected = self._on_arrays(part)
        except (LayoutError, Disagreement):
            raise
        except Exception:
            if not is_last_try:
                raise
            # It was written for symbols alone, so its plain form is its graph on stock operators.
            clear_pending_error()
            expected = self._outcome(self._on_stock_operators, part)
        try:
            actual = self._outcome(self.compiler(self.graph, part).start, part)
        except Exception as error:
            if not is_last_try:
                raise
            clear_pending_error()
            raise Disagreement(f"its graph fails where its arrays do not ({error})") from error
        self._require_same(actual, expected, part)

    def _on_arrays(self, part: Part) -> Outcome:
        head = self.caller.head(part.bucket.task)
        call = partial(trial_call, self.caller, training=self.purpose.training)
        backward = self.purpose.training and not self._could_crash_on_arrays()
        with restoring_state(head, self.trace.start), restoring_statistics(head) as written:
            outcome = self._outcome(partial(StockPass, call=call), part, backward)
        if written:  # which no graph of it would do
            raise Disagreement(f"its Python writes to {written[0]}")
        if self.purpose.training and not backward:
            return Outcome(outcome.values, self._outcome(self._on_stock_operators, part).gradients)
        return outcome

    def _on_stock_operators(self, part: Part, mode: Mode) -> BlockPass:
        plain = self.graph
        if self.trace.fusion.fused:
            with restoring_state(self.caller.head(part.bucket.task), self.trace.start):
                trace = self.tracer(part.bucket, len(part.data), self.purpose.training)
            plain = trace.graph.first_outputs(len(self.graph.heads))
        return self.compiler(plain, part, stock=True).start(part, mode)

    def _could_crash_on_arrays(self) -> bool:
        """Returns whether a backward pass on arrays could crash, as `gradient_paths` describes.

        On arrays, only `stop_gradient` can be made safe.
        """
        unreached = unreached_operators(self.graph, through_stops=True)
        sources = set(self.graph.upstream((number, 0) for number in unreached))
        return not sources.isdisjoint(map(self.graph.variables.get, self._learned()))

    def _first_layer_that_differs(self, part: Part) -> str:
        if self.trace.fusion.fused:  # the plain graph is tried next, and names it if it fails too
            return ITS_OUTPUT
        with restoring_state(self.caller.head(part.bucket.task), self.trace.start):
            return first_layer_that_differs(self.caller, self.compiler, part, self.purpose.training)
