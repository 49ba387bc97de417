"""A block's call on arrays as a graph, and a pass through that graph on the kernels."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import (
    VARIABLE,
    ArraySpec,
    Entry,
    Node,
    Shape,
    SymbolGraph,
    cause_of,
    input_name,
    input_names,
)
from lmbucket.models.graphs.report import Swap, merged, work_of
from lmbucket.models.graphs.swapping import SWAPPABLE
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.compiling import Compiler, Route
from lmbucket.training.module.deferred import DeferredArray
from lmbucket.training.module.layers.fusing import Fusion, fusing
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.on_arrays import call_on_arrays
from lmbucket.training.module.operators import Operator
from lmbucket.training.module.parameters import Parameters, raw_data
from lmbucket.training.module.passes import Compiled, KernelPass, OutputHook
from lmbucket.training.module.recorder import Recorder
from lmbucket.training.module.tape import Tape
from lmbucket.training.module.tracing import NoGraph

_READS_VALUES = "the block's Python reads values that follow from it"


@dataclass(frozen=True, eq=False)
class RecordedGraph(SymbolGraph):
    """A graph at the shapes that it was recorded with. It has an `Operator` for each node.

    One is made for every batch, so it avoids the JSON that other graphs go through.
    """

    operators: Sequence[Operator]

    @cached_property
    def digest(self) -> str:
        texts = [operator.text for operator in self.operators]
        wires = [node.inputs for node in self.nodes]
        return hashlib.sha256(repr((texts, wires, self.heads)).encode()).hexdigest()

    def _labels(self) -> list[str]:
        """The given arrays have one label, since there may be some for each step."""
        return [operator.node.name or operator.node.op for operator in self.operators]

    def infer(
        self, given: Mapping[str, ArraySpec]
    ) -> tuple[dict[Entry, Shape], dict[Entry, np.dtype]]:
        specs = {entry: self.operators[entry[0]].outputs[entry[1]] for entry in self.entries}
        shapes = {entry: spec.shape for entry, spec in specs.items()}
        return shapes, {entry: np.dtype(spec.dtype) for entry, spec in specs.items()}


class Source(NamedTuple):
    """Where a graph came from: a tape from its `first` call on, and each node's number there."""

    tape: Tape
    first: int
    numbers: Sequence[int]


@dataclass(frozen=True)
class Recording:
    """Its graph gives the logits, any states, and then the arrays that the block has `held` on to.

    `part` has the arrays that the graph is given as its data. `learned_data` names those that
    autograd can go back from, as it can from what MXNet has run in catching up.
    """

    graph: SymbolGraph
    part: Part
    learned_data: frozenset[str]
    held: Sequence[DeferredArray]
    fusion: Fusion
    source: Source


def record(
    caller: Caller, parameters: Parameters, part: Part, mode: Mode, fuses: bool
) -> Recording:
    """Records the block's call on arrays. Raises NoGraph if that fails."""
    recorder = Recorder(parameters, part.ctx, mode)
    fusion = Fusion(mode, recorder.call_layer)
    layers = fusing(caller, part.bucket.task, fusion) if fuses else nullcontext()
    try:
        with mode.scope(), part.ctx, layers, recorder.recording():
            outputs = call_on_arrays(caller, part)[: 1 + part.carried_states]
            heads = list(map(recorder.entry_of, outputs))
            del outputs
            held = recorder.held_arrays()
    except LmbucketError:
        raise
    except Exception as error:
        failure = NoGraph(f"it fails as it is recorded, with {cause_of(error)}")
        failure.is_without_fusion = not fusion.fused
        raise failure from error
    heads += [array.place.entry for array in held]
    tape = recorder.tape
    live = SymbolGraph((), heads).upstream(heads, lambda number: tape.calls[number].inputs)
    graph, data = _graph_of(tape, live, heads)
    learned_data = frozenset(
        input_name(number) for number, array in enumerate(data) if _has_history(array)
    )
    source = Source(tape, recorder.first_waiting, live)
    return Recording(graph, replace(part, data=data), learned_data, held, fusion, source)


def _has_history(array: NDArray) -> bool:
    """Returns whether autograd has recorded how the array came about."""
    symbol, library = ctypes.c_void_p(), mx.base._LIB
    if library.MXAutogradGetSymbol(array.handle, ctypes.byref(symbol)):
        return False
    library.MXSymbolFree(symbol)
    return True


def _graph_of(
    tape: Tape, numbers: Sequence[int], heads: Sequence[Entry]
) -> tuple[RecordedGraph, list[NDArray]]:
    """Returns the graph of the calls with these numbers, and its given arrays."""
    calls = [tape.calls[number] for number in numbers]
    new_numbers = {number: new_number for new_number, number in enumerate(numbers)}

    def renumbered(entries: Sequence[Entry]) -> tuple[Entry, ...]:
        return tuple([(new_numbers[number], output) for number, output in entries])

    nodes: list[Node] = []
    data = []
    for call in calls:
        node = call.operator.node
        if node.op != VARIABLE:
            node = Node(node.op, f"{node.op}_{len(nodes)}", node.attrs, renumbered(call.inputs))
        elif not node.name:
            data.append(call.run())
            node = Node(VARIABLE, input_name(len(data) - 1))
        nodes.append(node)
    return RecordedGraph(nodes, renumbered(heads), [call.operator for call in calls]), data


def _caught_up(tape: Tape, first_waiting: int) -> list[Swap]:
    """Returns a line for each operator with a kernel that MXNet has run in catching up."""
    lines = []
    for (node, outputs, _), inputs, *_ in tape.calls[:first_waiting]:
        if node.op in SWAPPABLE:
            work = work_of(node, [tape.spec_of(entry).shape for entry in inputs], outputs[0].shape)
            names = (tape.calls[number].operator.node.name for number, _ in inputs)
            parameter = next(filter(None, names), "")
            lines.append(Swap(node.op, parameter, swapped=False, reason=_READS_VALUES, work=work))
    return merged(lines)


def recorded_route(compiler: Compiler, recording: Recording) -> Route:
    route = compiler(recording.graph, recording.part, learned_data=recording.learned_data)
    assert route.compiled is not None
    tape, first_waiting, _ = recording.source
    return replace(
        route,
        start=partial(RecordedPass, compiled=route.compiled, recording=recording),
        swaps=[*_caught_up(tape, first_waiting), *route.swaps],
        # The recording has seeded MXNet's generator, and a check may have drawn from it since.
        samples=route.may_use_rng,
        unfused_layers=list(recording.fusion.unfused),
    )


class RecordedPass(KernelPass):
    """A pass through a recording. It gives the held arrays their values, and hands the gradients
    of what MXNet has computed back to autograd."""

    def __init__(self, _: Part, mode: Mode, compiled: Compiled, recording: Recording) -> None:
        super().__init__(recording.part, mode, compiled)
        self._recording = recording

    def _forward(self, rows: np.ndarray) -> Any:
        forward_pass = super()._forward(rows)
        for array in reversed(self._recording.held):
            array.become(self.states.pop())
        return forward_pass

    def touched_rows(self) -> dict[str, np.ndarray]:
        return {} if self._recording.learned_data else super().touched_rows()

    def losses(
        self, loss: LabelLoss, scale: float, output_hook: OutputHook | None = None
    ) -> "np.ndarray | NDArray":
        losses = super().losses(loss, scale, output_hook)
        if self._mode.has_gradients and self._recording.learned_data:
            self._backward_through_autograd()
        return losses

    def _backward_through_autograd(self) -> None:
        ctx, data = self._part.ctx, self._part.data
        # MXNet refuses to go back from an array that no variable led to, so each gets this zero.
        spare = mx.nd.zeros(1, ctx)
        spare.attach_grad()
        heads, head_gradients = [], []
        for name, array in zip(input_names(len(data)), data, strict=True):
            if (gradient := self._pass.gradient_of(name)) is not None:
                with self._mode.scope():
                    heads.append(mx.nd.broadcast_add(array, spare.astype(array.dtype)))
                head_gradients.append(to_ndarray(gradient.astype(array.dtype), ctx))
        if not heads:
            return
        # Autograd overwrites the gradient of a parameter that was also used before the catching up.
        written = [
            raw_data(parameter, ctx)
            for parameter in self._parameters.values()
            if parameter.grad_req == "write"
        ]
        from_kernels = [array.grad.copy() for array in written]
        for array in written:
            array._fresh_grad = False
        self._mode.backward(heads, head_gradients)
        for array, gradient in zip(written, from_kernels, strict=True):
            if array._fresh_grad:
                mx.nd.elemwise_add(array.grad, gradient, out=array.grad)
            array._fresh_grad = True
