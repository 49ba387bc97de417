"""Chooses how a user's block runs each batch: on the kernels, as a cached graph, or on arrays."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, log
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.gradient_paths import reached_nodes
from lmbucket.models.graphs.graph import SymbolGraph, cause_of
from lmbucket.models.graphs.program import Swap, require_products_on_kernels
from lmbucket.models.weights import named_parameters
from lmbucket.training.module.agreement import (
    Check,
    Purpose,
    clear_pending_error,
    coverage,
    few_rows,
)
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.compiling import Compiler, Route, whole_block
from lmbucket.training.module.guards import (
    LayoutError,
    check_lookup,
    keep_bias_gradients,
    stock_rnn_faults,
)
from lmbucket.training.module.on_arrays import call_on_arrays, trial_call
from lmbucket.training.module.parameters import any_deferred
from lmbucket.training.module.passes import StockPass
from lmbucket.training.module.python_state import restoring_state, restoring_statistics
from lmbucket.training.module.tracing import NoGraph, Trace, Tracer


class BucketedBlock:
    """A user's block, with the graphs that it has been traced to and checked in.

    `kernels` is None to use the kernels wherever they can be, and True to insist on a graph.
    """

    def __init__(
        self, caller: Caller, hybridize: bool, kernels: bool | None, precision: Precision
    ) -> None:
        self.caller = caller
        self.block = caller.block
        self.kernels = kernels
        self.precision = precision
        self.tracer = Tracer(caller, hybridize)
        self._hybridize = hybridize
        self.swaps: dict[Swap, None] = {}
        self.no_graph: dict[str, str] = {}  # by task and mode, why it runs on arrays from now on
        self.parameters: dict[str, mx.gluon.Parameter] = {}
        self._warnings: set[str] = set()
        self._checked: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # with what coverage
        self._layouts_tried: set[str] = set()  # by task
        self._precision_checked: set[str] = set()  # by task
        self._make_compilers()
        self.refresh()

    def _make_compilers(self) -> None:
        """The check runs in float32, since a tolerance for rounding could hide a wrong graph."""
        uses_kernels = self.kernels is not False
        self._compiler = self._checking_compiler = Compiler(self.parameters, uses_kernels)
        if self.precision != "float32":
            self._compiler = Compiler(self.parameters, uses_kernels, self.precision)

    def refresh(self) -> None:
        """Reads the block's parameters again and drops its traces, in case it was changed."""
        parameters = named_parameters(self.block)
        if parameters != self.parameters:
            self.parameters = parameters
            self._make_compilers()
            self.forget_checks()
        self.tracer.traces.clear()  # its code may read what it does not hold, such as a global

    def forget_checks(self) -> None:
        self._checked.clear()

    def trial_trace(self, part: Part) -> Trace | str:
        """Returns the trace for prediction, or why there is none. The block stays as it was."""
        try:
            with restoring_state(self.block):
                return self.tracer(part.bucket, len(part.data), training=False)
        except NoGraph as reason:
            return str(reason)

    def initialize_deferred(self, part: Part, training: bool) -> None:
        """Initializes the parameters that awaited their shapes, by a dry run on `part`."""
        if not any_deferred(self.parameters):
            return
        try:
            self._dry_run(part, training)
        except LmbucketError:
            raise
        except Exception as error:
            clear_pending_error()
            try:  # it may be written for symbols alone
                with restoring_state(self.block):
                    trace = self.tracer(part.bucket, len(part.data), training)
                trace.give_shapes(self.block, part.data)
            except Exception:
                raise _failure(part, error) from error

    def _dry_run(self, part: Part, training: bool) -> None:
        """Calls the block on arrays, and undoes what the call changed in it."""
        with (
            restoring_state(self.block),
            restoring_statistics(self.block),
            mx.autograd.pause(),
            part.ctx,
        ):
            trial_call(self.caller, part, training)

    def route(self, part: Part, purpose: Purpose) -> Route:
        """Returns the way to run `part`: through a checked graph, or else on arrays.

        Each call runs the block's Python once, at once or as the route is started.
        """
        key = f"{part.bucket.task}/{'training' if purpose.training else 'prediction'}"
        if purpose.training:
            keep_bias_gradients(self.block)
        reason = self.tracer.obstacle(part.bucket.task) or self.no_graph.get(key)
        if not reason:
            try:
                return self._record_route(self._through_graph(part, purpose), part, purpose)
            except NoGraph as error:
                reason = self.no_graph[key] = str(error)
        if self.kernels:
            raise LmbucketError(
                f"the kernels need the block's graph, but {reason}; mend that, or pass "
                "kernels=False"
            )
        self._check_layout_on_arrays(part)
        start = partial(StockPass, call=partial(self._call_on_arrays, reason))
        return self._record_route(Route(start, whole_block(reason)), part, purpose)

    def fault_in_prediction(self, part: Part | None) -> str:
        """Returns why the graph for prediction cannot be trusted, or "". It is tried on `part`."""
        key = "/prediction"
        if part is not None and key not in self.no_graph:
            try:
                with restoring_state(self.block):
                    self._through_graph(part, Purpose(training=False))
            except NoGraph as error:
                self.no_graph[key] = str(error)
        return self.no_graph.get(key, "")

    def _through_graph(self, part: Part, purpose: Purpose) -> Route:
        trace = self.tracer(part.bucket, len(part.data), purpose.training)
        try:
            graph = _with_states(trace.graph, part)
            if graph.samples and not purpose.training:
                raise NoGraph("it draws random numbers in prediction too")
            used = self._compiler.used_by(graph)
            if any_deferred(used):
                with restoring_state(self.block, trace.start):
                    self.initialize_deferred(part, purpose.training)
                if any_deferred(used):
                    raise NoGraph("it uses other parameters on symbols than on arrays")
            route = self._compiler(graph, part)
            assert route.lookups is not None
            for table, size, ids in route.lookups(part.inputs):
                check_lookup(part, partial(str, table), size, ids)
            self._check_once(graph, trace, part, purpose, route)
            return route
        except NoGraph:
            if trace.start is not None:  # its Python is about to run again, on arrays
                trace.start.restore()
            raise

    def _check_once(
        self, graph: SymbolGraph, trace: Trace, part: Part, purpose: Purpose, route: Route
    ) -> None:
        """Runs the first-run check, unless this use of the graph has passed one as thorough."""
        learned = [
            name for name, parameter in self.parameters.items() if parameter.grad_req != "null"
        ]
        use = purpose.training, purpose.loss is None, purpose.shows_outputs
        key = (
            part.bucket.task,
            graph.wiring,
            len(graph.heads),
            use,
            tuple(learned),
            tuple(route.swaps),
        )
        rows, steps = coverage(part)
        if any(rows <= most and steps <= longest for most, longest in self._checked[key]):
            return
        if purpose.training:
            _require_a_gradient(graph, learned)
        if rows or purpose.loss is None:
            with clear_block_failures(part):
                compiler = self._checking_compiler
                check = Check(self.caller, compiler, self.parameters, graph, trace.start, purpose)
                check(part)
            self._checked[key].append((rows, steps))

    def _check_layout_on_arrays(self, part: Part) -> None:
        """Tries a few rows once, since a batch with as many rows as steps hides its axes."""
        task = part.bucket.task
        is_watched = self._hybridize and self.tracer.hooked_layer(task)  # hooks would see the trial
        if part.width not in part.lengths or task in self._layouts_tried or is_watched:
            return
        self._layouts_tried.add(task)
        try:
            self._dry_run(few_rows(part), training=False)
        except LayoutError:
            raise
        except Exception:  # the block may have its number of rows built in
            clear_pending_error()

    def _call_on_arrays(self, reason: str, part: Part) -> list[NDArray]:
        outputs = call_on_arrays(self.caller, part)
        if self._hybridize:
            self._warn_once(f"the block runs on arrays, which is slower, because {reason}")
        return outputs

    def _record_route(self, route: Route, part: Part, purpose: Purpose) -> Route:
        # Once for each task, so that a fit is refused at its first step or not at all.
        if part.bucket.task not in self._precision_checked:
            require_products_on_kernels(route.swaps, self.precision)
            self._precision_checked.add(part.bucket.task)
        self.swaps |= dict.fromkeys(route.swaps)
        has_stock_rnn = any(
            swap.operator in ("RNN", "the whole block") and not swap.swapped for swap in route.swaps
        )
        if has_stock_rnn and purpose.training and is_host(part.ctx):
            for warning in stock_rnn_faults(self.caller.head(part.bucket.task)):
                self._warn_once(warning)
        return route

    def _warn_once(self, line: str) -> None:
        if line not in self._warnings:
            self._warnings.add(line)
            log.warning("%s", line)


def _with_states(graph: SymbolGraph, part: Part) -> SymbolGraph:
    """Returns the graph with its logits, and only the states that the next window will need."""
    states = 0 if part.continues is None else part.bucket.states
    return graph.first_outputs(1 + states)


def _require_a_gradient(graph: SymbolGraph, learned: list[str]) -> None:
    if reached_nodes(graph).isdisjoint(map(graph.variables.get, learned)):
        raise LmbucketError(
            "no gradient reaches any parameter from the block's output; check grad_req, "
            "stop_gradient, and that it returns its logits first"
        )


def _failure(part: Part, error: Exception) -> LmbucketError:
    shapes = [array.shape for array in part.data]
    return LmbucketError(f"the block fails on data of shapes {shapes}: {cause_of(error)}")


@contextmanager
def clear_block_failures(part: Part) -> Iterator[None]:
    try:
        yield
    except mx.MXNetError as error:
        clear_pending_error()
        raise _failure(part, error) from error
