"""Records the operators that a block calls on arrays as a graph, in place of running them.

Only what depends on a parameter is put off. Masks, lengths and whatever else follows from the data
alone are worked out at once, so the block's Python may read them. If it reads any other value,
MXNet catches up on all that was recorded, under autograd, and the recording begins again from
there. So the kernels get whatever comes after the block's last such read.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import SAMPLERS, VARIABLE, ArraySpec, Entry, Node
from lmbucket.models.graphs.report import Swap, work_of
from lmbucket.models.write_counts import write_count
from lmbucket.training.module.calling import flattened
from lmbucket.training.module.deferred import DeferredArray, is_deferred
from lmbucket.training.module.operators import Operator, describe, operator_name
from lmbucket.training.module.parameters import Parameters, raw_data
from lmbucket.training.module.patching import replaced

_OPERATORS = mx.ndarray.register  # each of mx.nd's operators calls its `_imperative_invoke`
_invoke = _OPERATORS._imperative_invoke
_READS_VALUES = "the block's Python reads values that follow from it"


class Call(NamedTuple):
    """A node of a recording. `run` takes its inputs' values, or for a variable gives its own."""

    operator: Operator
    inputs: tuple[Entry, ...]
    run: Callable[..., Any]


def _variable(name: str, array: NDArray) -> Call:
    spec = ArraySpec(array.shape, array.dtype)
    return Call(Operator(Node(VARIABLE, name), (spec,), f"{name} {spec}"), (), lambda: array)


class Recorder:
    """Records one call, which is made in this `mode`.

    `before_computing` is called whenever MXNet is about to catch up, and may raise.
    """

    def __init__(
        self,
        parameters: Parameters,
        ctx: mx.Context,
        mode: Mode,
        before_computing: Callable[[], None],
    ) -> None:
        self.ctx = ctx
        self.calls: list[Call] = []  # a variable without a name is an array that was given
        self._before_computing = before_computing
        self.has_computed = False  # whether autograd may know anything of the parameters
        self.computed: list[Swap] = []  # what MXNet has run in catching up
        self.samples = False  # whether random numbers were drawn, other than for dropout
        self._mode = mode
        self._parameters = {
            name: parameter for name, parameter in parameters.items() if parameter._data
        }
        self._parameter_entries: dict[int, Entry] = {}  # by the id of its array
        self._given: dict[tuple[int, int], tuple[Entry, NDArray]] = {}  # by id and write count
        self._waiting: WeakValueDictionary[Entry, DeferredArray] = WeakValueDictionary()
        self._first_waiting = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this, the parameters give deferred arrays, and operators on those are put off."""
        lent = []
        was_collecting = gc.isenabled()
        gc.disable()  # so that which arrays are still held depends on the block alone
        try:
            for name, parameter in self._parameters.items():
                array, copies = raw_data(parameter, self.ctx), parameter._data
                entry = self._parameter_entries[id(array)] = self._add(_variable(name, array))
                deferred = DeferredArray(self, entry, self.spec_of(entry), array)
                lent.append((parameter, copies, deferred))
                parameter._data = [deferred if copy is array else copy for copy in copies]
            with replaced(_OPERATORS, "_imperative_invoke", self._invoke):
                yield
        finally:
            for parameter, copies, deferred in lent:
                parameter._data = copies
                deferred.resolve(deferred.value)
            if was_collecting:
                gc.enable()

    def spec_of(self, entry: Entry) -> ArraySpec:
        return self.calls[entry[0]].operator.outputs[entry[1]]

    def entry_of(self, array: NDArray) -> Entry:
        """Returns the array's entry. One that has values is copied, as the block may change it."""
        if isinstance(array, DeferredArray):
            if array.recorder is self:
                return array.entry
            array = array.computed()
        if id(array) in self._parameter_entries:
            return self._parameter_entries[id(array)]
        key = id(array), write_count(array)
        if key not in self._given:
            with self._mode.scope():
                copy = mx.nd.identity(array)
            self._given[key] = self._add(_variable("", copy)), array  # which keeps its id in use
        return self._given[key][0]

    def held_arrays(self) -> list[DeferredArray]:
        """Returns the deferred arrays that something still holds, such as a state of the block."""
        if self._waiting:
            gc.collect(0)
        return [self._waiting[entry] for entry in sorted(self._waiting)]

    def _add(self, call: Call) -> Entry:
        self.calls.append(call)
        return len(self.calls) - 1, 0

    def _depends_on_parameters(self, array: NDArray) -> bool:
        if isinstance(array, DeferredArray):
            if array.recorder is self:
                return True
            array = array.value
        return id(array) in self._parameter_entries

    def _can_take(self, array: NDArray) -> bool:
        if is_deferred(array):
            return array.context == self.ctx
        return array.stype == "default" and array.context == self.ctx and array.size > 0

    def _invoke(
        self,
        handle: int,
        arrays: Sequence[NDArray],
        keys: Sequence[str],
        values: Sequence[Any],
        out: Any,
        is_np_op: bool,
        output_is_list: bool,
    ) -> Any:
        """Stands in for MXNet's own, with the same arguments."""
        self.samples |= _is_sampler(handle)
        texts = tuple(map(str, values))

        def run(*inputs: NDArray) -> Any:
            return _invoke(handle, inputs, keys, texts, out, is_np_op, output_is_list)

        if not any(map(self._depends_on_parameters, [*arrays, *flattened(out)])):
            return run(*arrays)
        operator = None
        is_usual = out is None and not is_np_op and self._mode.holds()
        if is_usual and all(map(self._can_take, arrays)):
            specs = tuple(ArraySpec(array.shape, array.dtype) for array in arrays)
            operator = describe(handle, tuple(keys), texts, specs)
        if operator is None:
            self.compute()
            return run(*arrays)
        number, _ = self._add(Call(operator, tuple(map(self.entry_of, arrays)), run))
        outputs = []
        for output, spec in enumerate(operator.outputs):
            outputs.append(DeferredArray(self, (number, output), spec))
            self._waiting[number, output] = outputs[-1]
        return outputs if output_is_list or len(outputs) > 1 else outputs[0]

    def defer_method(
        self,
        array: DeferredArray,
        operator: Callable[[], NDArray],
        method: Callable[[NDArray], NDArray],
    ) -> NDArray:
        """Records `operator`. If MXNet has to catch up, it calls `method` on the array instead,
        which may give a view."""
        result = operator()
        if not isinstance(result, DeferredArray):
            return method(array.computed())
        self.calls[-1] = self.calls[-1]._replace(run=method)
        return result

    def compute(self) -> None:
        """Has MXNet run all that was put off, and gives each deferred array its value."""
        self._before_computing()
        self.has_computed = True
        first, self._first_waiting = self._first_waiting, len(self.calls)
        values: dict[int, list[NDArray]] = {}

        def value_of(entry: Entry) -> NDArray:
            number, output = entry
            return values[number][output] if number in values else self.calls[number].run()

        with self._mode.scope(), replaced(_OPERATORS, "_imperative_invoke", _invoke):
            for number, call in enumerate(self.calls[first:], first):
                if call.inputs:
                    values[number] = flattened(call.run(*map(value_of, call.inputs)))
                    self.computed.append(self._line_for(call))
        for entry, array in list(self._waiting.items()):
            array.resolve(value_of(entry))
        self._waiting.clear()
        self._given.clear()

    def _line_for(self, call: Call) -> Swap:
        node, (output, *_), _ = call.operator
        work = work_of(node, [self.spec_of(entry).shape for entry in call.inputs], output.shape)
        names = (self.calls[number].operator.node.name for number, _ in call.inputs[1:2])
        return Swap(node.op, next(names, ""), swapped=False, reason=_READS_VALUES, work=work)


@cache
def _is_sampler(handle: int) -> bool:
    return bool(SAMPLERS.fullmatch(operator_name(handle)))
