"""Chooses how a user's block runs each batch.

The first of these ways that passes the first-run check is taken. The block is traced on symbols,
with its layers fused and then without. It is recorded on arrays, likewise. It runs on MXNet alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.report import Swap
from lmbucket.models.weights import named_parameters
from lmbucket.training.module.agreement import Purpose, few_rows
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.checked import Checked
from lmbucket.training.module.compiling import Compiler, Route, whole_block
from lmbucket.training.module.failures import block_failure, clear_pending_error
from lmbucket.training.module.guards import LayoutError, check_lookup, keep_bias_gradients
from lmbucket.training.module.notices import Notices
from lmbucket.training.module.on_arrays import call_on_arrays, trial_call
from lmbucket.training.module.parameters import any_deferred
from lmbucket.training.module.passes import StockPass
from lmbucket.training.module.python_state import PythonState, restoring_state, restoring_statistics
from lmbucket.training.module.recording import Recording, record, recorded_route
from lmbucket.training.module.recording_check import RecordingCheck
from lmbucket.training.module.trace_check import TraceCheck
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
        self.notices = Notices(precision)
        self.no_graph: dict[str, str] = {}  # by task, mode and way, why that way is closed
        self.parameters: dict[str, mx.gluon.Parameter] = {}
        self._layouts_tried: set[str] = set()  # by task
        self._begin_with_parameters()
        self.refresh()

    def _begin_with_parameters(self) -> None:
        """The check runs in float32, since a tolerance for rounding could hide a wrong graph."""
        self.checked = Checked(self.parameters)
        self._shaped: set[tuple[str, bool]] = set()  # tasks and modes that have had a dry run
        uses_kernels = self.kernels is not False
        self._compiler = self._checking_compiler = Compiler(self.parameters, uses_kernels)
        if self.precision != "float32":
            self._compiler = Compiler(self.parameters, uses_kernels, self.precision)

    def refresh(self) -> None:
        """Reads the block's parameters again and drops its traces, in case it was changed."""
        parameters = named_parameters(self.block)
        if parameters != self.parameters:
            self.parameters = parameters
            self._begin_with_parameters()
        self.tracer.traces.clear()  # its code may read what it does not hold, such as a global

    def trial_trace(self, part: Part, fuses: bool = False) -> Trace | str:
        """Returns the trace for prediction, or why there is none. The block stays as it was."""
        try:
            with restoring_state(self.block):
                return self.tracer(part.bucket, len(part.data), training=False, fuses=fuses)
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
                raise block_failure(part, error) from error

    def _dry_run(self, part: Part, training: bool) -> None:
        """Calls the block on arrays, and undoes what the call changed in it."""
        with (
            restoring_state(self.block),
            restoring_statistics(self.block),
            mx.autograd.pause(),
            part.ctx,
        ):
            trial_call(self.caller, part, training)

    def route(self, part: Part, purpose: Purpose, seed: int | None = None) -> Route:
        """Returns the way to run `part`. In training, `seed` is for what its Python draws.

        Each call runs the block's Python once, at once or as the route is started.
        """
        task = part.bucket.task
        if purpose.training:
            keep_bias_gradients(self.block)
        route = self._chosen_route(part, purpose, seed)
        self.notices.note(route, task)
        if purpose.training and route.lookups and self.kernels is not False:  # it has a graph
            self.notices.summarise(route, task)
        if purpose.training and is_host(part.ctx):
            self.notices.warn_of_stock_rnns(route, self.caller.head(task))
        return route

    def _can_record(self, part: Part) -> bool:
        return not (self._compiler.obstacle(self.parameters, part.ctx) or mx.util.is_np_array())

    def can_fuse(self, part: Part) -> bool:
        """A hook may want to see inside a layer."""
        return self._can_record(part) and not self.tracer.hooked_layer(part.bucket.task)

    def _chosen_route(self, part: Part, purpose: Purpose, seed: int | None) -> Route:
        task = part.bucket.task
        key = f"{task}/{'training' if purpose.training else 'prediction'}"
        fuses = self.can_fuse(part)
        reason = self.tracer.obstacle(task)
        if not reason:
            if route := self._first_open(key, partial(self._traced, part, purpose), fuses):
                return route
            reason = self.no_graph[key]
        if self.kernels:
            raise LmbucketError(
                f"kernels=True asks for a block that can be traced, but {reason}; mend that, "
                "leave kernels out, or pass kernels=False"
            )
        self._check_layout_on_arrays(part)
        if self._can_record(part):
            key += "/recorded"
            if route := self._first_open(key, partial(self._recorded, part, purpose, seed), fuses):
                if self._hybridize:
                    self.notices.warn_once(f"the block runs on arrays, because {reason}")
                line = Swap("the block's Python", "", swapped=False, reason=reason)
                self.notices.swaps[line] = None
                return route
            if self.no_graph[key] != reason:
                reason = f"{reason}, and {self.no_graph[key]}"
        start = partial(StockPass, call=partial(self._call_on_arrays, reason))
        return Route(start, whole_block(reason))

    def _first_open(self, key: str, way: Callable[..., Route], fuses: bool) -> Route | None:
        """Tries a way with fused layers, if it `fuses`, and then without.

        One that fails is closed for good, and `no_graph` says why.
        """
        fused_key = f"{key}/fused"
        if fuses and fused_key not in self.no_graph:
            try:
                return way(fuses=True)
            except NoGraph as error:
                self.no_graph[fused_key] = str(error)
                if error.is_without_fusion:
                    self.no_graph[key] = str(error)
        if key in self.no_graph:
            return None
        try:
            route = way(fuses=False)
        except NoGraph as error:
            self.no_graph[key] = str(error)
            return None
        if fused_key not in self.no_graph:
            return route
        given_up = Swap("each whole layer", "", swapped=False, reason=self.no_graph[fused_key])
        return replace(route, unfused_layers=[given_up])

    def fault_in_prediction(self, part: Part | None, fuses: bool) -> str:
        """Returns why the graph for prediction cannot be trusted, or "". It is tried on `part`."""
        key = "/prediction/fused" if fuses else "/prediction"
        if part is not None and key not in self.no_graph:
            try:
                with restoring_state(self.block):
                    self._traced(part, Purpose(training=False), fuses)
            except NoGraph as error:
                self.no_graph[key] = str(error)
        return self.no_graph.get(key, "")

    def _traced(self, part: Part, purpose: Purpose, fuses: bool) -> Route:
        trace = self.tracer(part.bucket, len(part.data), purpose.training, fuses)
        try:
            graph = trace.graph.first_outputs(1 + part.carried_states)
            _require_no_samples(graph.samples, purpose)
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
            compiler = self._checking_compiler
            check = TraceCheck(self.caller, compiler, graph, purpose, trace, self.tracer)
            self.checked.require(check, route, part)
            return replace(route, unfused_layers=list(trace.fusion.unfused))
        except NoGraph as failure:
            failure.is_without_fusion = not trace.fusion.fused
            if trace.start is not None:  # its Python is about to run again
                trace.start.restore()
            raise

    def _recorded(self, part: Part, purpose: Purpose, seed: int | None, fuses: bool) -> Route:
        start = PythonState(self.caller.head(part.bucket.task))
        try:
            recording = self._record(part, seed, fuses)
            graph = recording.graph
            _require_no_samples(graph.samples, purpose)
            route = recorded_route(self._compiler, recording)
            check = RecordingCheck(self.caller, self._checking_compiler, graph, purpose, recording)
            self.checked.require(check, route, part, is_whole=not recording.learned_data)
            return route
        except NoGraph:
            clear_pending_error()
            start.restore()
            raise

    def _record(self, part: Part, seed: int | None, fuses: bool) -> Recording:
        use = part.bucket.task, seed is not None
        if use not in self._shaped:  # only parameters that have values are recorded
            self.initialize_deferred(part, training=seed is not None)
            self._shaped.add(use)
        if seed is not None:
            mx.random.seed((seed + 1) % 2**31)
        mode = Mode(seed, has_gradients=seed is not None)
        return record(self.caller, self.parameters, part, mode, fuses)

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
        if self._hybridize or self.kernels is None:
            self.notices.warn_once(
                f"the block runs on arrays, and none of it on the kernels, because {reason}"
            )
        return outputs


def _require_no_samples(samples: bool, purpose: Purpose) -> None:
    """The check would have to reseed a generator that only training may."""
    if samples and not purpose.training:
        raise NoGraph("it draws random numbers in prediction too")
