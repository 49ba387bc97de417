"""A trace or a recording in the form that the first-run check takes."""

from functools import partial

from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.training.module.agreement import Candidate
from lmbucket.training.module.batches import Part
from lmbucket.training.module.blame import ITS_OUTPUT, first_layer_that_differs
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.compiling import Compiler
from lmbucket.training.module.on_arrays import trial_call
from lmbucket.training.module.passes import BlockPass
from lmbucket.training.module.python_state import PythonState, restoring_state, restoring_statistics
from lmbucket.training.module.recording import Recording, record, recorded_route
from lmbucket.training.module.tracing import Trace, Tracer


def traced_candidate(
    tracer: Tracer, compiler: Compiler, graph: SymbolGraph, trace: Trace, training: bool
) -> Candidate:
    """`graph` is the trace's, without the outputs that go unused."""
    caller = tracer.caller

    def fast(part: Part, mode: Mode) -> BlockPass:
        return compiler(graph, part).start(part, mode)

    def stock(part: Part, mode: Mode) -> BlockPass:
        plain = graph
        if trace.fusion.fused:
            with restoring_state(caller.head(part.bucket.task), trace.start):
                plain = tracer(part.bucket, len(part.data), training).graph
        return compiler(plain.first_outputs(len(graph.heads)), part, stock=True).start(part, mode)

    def blame(part: Part) -> str:
        if trace.fusion.fused:  # the plain graph is tried next, and names the layer if it fails too
            return ITS_OUTPUT
        with restoring_state(caller.head(part.bucket.task), trace.start):
            return first_layer_that_differs(caller, compiler, part, training)

    return Candidate(graph, fast, stock, blame, trace.start, graph.samples)


def recorded_candidate(
    caller: Caller, compiler: Compiler, recording: Recording, start: PythonState, training: bool
) -> Candidate:
    """A recording has its shapes built in, so the block is recorded again on the check's rows.

    `start` is the block's Python state from before the recording.
    """

    def record_again(part: Part, mode: Mode, fuses: bool) -> Recording:
        head = caller.head(part.bucket.task)
        call = partial(trial_call, caller, training=training)
        with restoring_state(head, start), restoring_statistics(head):
            return record(caller, call, compiler.parameters, part, mode, fuses)

    def fast(part: Part, mode: Mode) -> BlockPass:
        again = record_again(part, mode, fuses=bool(recording.fusion.fused))
        return recorded_route(compiler, again).start(part, mode)

    def stock(part: Part, mode: Mode) -> BlockPass:
        again = record_again(part, mode, fuses=False)
        return compiler(again.graph, again.part, stock=True).start(again.part, mode)

    return Candidate(
        recording.graph,
        fast,
        stock,
        lambda _: ITS_OUTPUT,
        start,
        recording.samples,
        runs_python=True,
        holds_all=recording.computed is None,
    )
