"""Records the operators that a block calls on arrays, in place of running them.

Only what depends on a parameter is put off. Masks, lengths and whatever else follows from the data
alone are worked out at once, so the block's Python may read them. If it reads any other value,
MXNet catches up on all that was recorded, under autograd, and the recording begins again from
there. So the kernels get whatever comes after the block's last such read.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import VARIABLE, ArraySpec, Entry, Node
from lmbucket.models.write_counts import write_count
from lmbucket.numpy_mode import map_arrays
from lmbucket.training.module.calling import flattened
from lmbucket.training.module.deferred import DeferredArray, Place
from lmbucket.training.module.operators import Operator, describe
from lmbucket.training.module.parameters import Parameters, raw_data
from lmbucket.training.module.patching import replaced
from lmbucket.training.module.tape import Call, LayerCall, Tape

_OPERATORS = mx.ndarray.register  # each of mx.nd's operators calls its `_imperative_invoke`
_invoke = _OPERATORS._imperative_invoke
_set_item = NDArray.__setitem__
_AN_ARRAY = mx.sym.var("array")  # marks an array's place among a layer's arguments


def _variable(name: str, array: NDArray) -> Call:
    spec = ArraySpec(array.shape, array.dtype)
    return Call(Operator(Node(VARIABLE, name), (spec,), f"{name} {spec}"), (), lambda: array)


def _assign(array: NDArray, key: Any, value: Any) -> None:
    """Stands in for NDArray's own, which takes values only from its very class."""
    _set_item(array, key, value.computed() if isinstance(value, DeferredArray) else value)


class Recorder:
    """Records one call of a block, which is made in this `mode`."""

    def __init__(self, parameters: Parameters, ctx: mx.Context, mode: Mode) -> None:
        self.ctx = ctx
        self.tape = Tape()
        self.first_waiting = 0  # MXNet has run the calls before this one
        self._mode = mode
        self._parameters = {
            name: parameter for name, parameter in parameters.items() if parameter._data
        }
        self._parameter_entries: dict[int, Entry] = {}  # by the id of its array
        self._given: dict[tuple[int, int], tuple[Entry, NDArray]] = {}  # by id and write count
        self._waiting: list[DeferredArray] = []
        self._runs_at_once = False
        self._is_in_fused_layer = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this, the parameters give deferred arrays, and operators on those are put off."""
        lent = []
        was_collecting = gc.isenabled()
        gc.disable()  # so that which arrays are still held depends on the block alone
        try:
            for name, parameter in self._parameters.items():
                array, copies = raw_data(parameter, self.ctx), parameter._data
                entry = self._parameter_entries[id(array)] = (
                    self.tape.add(_variable(name, array)),
                    0,
                )
                deferred = self._deferred(entry)
                lent.append((parameter, copies, deferred, array))
                parameter._data = [deferred if copy is array else copy for copy in copies]
            with (
                replaced(_OPERATORS, "_imperative_invoke", self._invoke),
                replaced(NDArray, "__setitem__", _assign),
            ):
                yield
        finally:
            for parameter, copies, deferred, array in lent:
                parameter._data = copies
                deferred.become(array)
            if was_collecting:
                gc.enable()

    def _deferred(self, entry: Entry) -> DeferredArray:
        return DeferredArray(Place(self, entry, self.tape.spec_of(entry)))

    def _is_ours(self, array: NDArray) -> bool:
        return isinstance(array, DeferredArray) and array.place.recorder is self

    def entry_of(self, array: NDArray) -> Entry:
        """Returns the array's entry. One that has values is copied, as the block may change it."""
        if self._is_ours(array):
            return array.place.entry
        if id(array) in self._parameter_entries:
            return self._parameter_entries[id(array)]
        key = id(array), write_count(array)
        if key not in self._given:
            with self._mode.scope():
                number = self.tape.add(_variable("", mx.nd.identity(array)))
            self._given[key] = (number, 0), array  # which keeps its id in use
        return self._given[key][0]

    def held_arrays(self) -> list[DeferredArray]:
        """Returns the deferred arrays that something else still holds, such as a block's state.

        One that is a view of a parameter becomes that view now, and follows the parameter.
        """
        gc.collect(0)
        arrays, self._waiting = [object(), *self._waiting], []
        counts = list(map(sys.getrefcount, arrays))  # the first is that of one that nothing holds
        for array, count in zip(arrays, counts, strict=True):
            if count > counts[0]:
                assert isinstance(array, DeferredArray)
                if (view := self._view_of_parameter(array.place.entry)) is None:
                    self._waiting.append(array)
                else:
                    array.become(view)
        return list(self._waiting)

    def _view_of_parameter(self, entry: Entry) -> NDArray | None:
        call = self.tape.calls[entry[0]]
        if not call.is_view:
            return call.run() if call.operator.node.name else None
        source = self._view_of_parameter(call.inputs[0])
        with mx.autograd.pause(), self._running_at_once():
            return None if source is None else call.run(source)

    def _invoke(self, handle: int, arrays: Sequence[NDArray], *settings: Any) -> Any:
        """Stands in for MXNet's own, with the same arguments."""
        out = settings[2]
        involved = arrays if out is None else [*arrays, *flattened(out)]
        if not self._runs_at_once and any(map(self._depends_on_parameters, involved)):
            if (outputs := self._defer(handle, arrays, *settings)) is not None:
                return outputs
            self._catch_up()
        return _invoke(handle, arrays, *settings)

    def _defer(
        self,
        handle: int,
        arrays: Sequence[NDArray],
        keys: Sequence[str],
        values: Sequence[Any],
        out: Any,
        is_np_op: bool,
        output_is_list: bool,
    ) -> Any:
        """Records an operator's call and returns its deferred outputs, or None if it cannot."""
        is_usual = out is None and not is_np_op and self._mode.holds()
        if not is_usual or not all(map(self._can_take, arrays)):
            return None
        texts = tuple(map(str, values))
        specs = tuple(ArraySpec(array.shape, array.dtype) for array in arrays)
        operator = describe(handle, tuple(keys), texts, specs)
        if operator is None:
            return None

        def run(*inputs: NDArray) -> Any:
            return _invoke(handle, inputs, keys, texts, None, is_np_op, output_is_list)

        number = self.tape.add(Call(operator, tuple(map(self.entry_of, arrays)), run))
        outputs = [self._deferred((number, output)) for output in range(len(operator.outputs))]
        self._waiting += outputs
        return outputs if output_is_list or len(outputs) > 1 else outputs[0]

    def _depends_on_parameters(self, array: NDArray) -> bool:
        return self._is_ours(array) or id(array) in self._parameter_entries

    def _can_take(self, array: NDArray) -> bool:
        if self._is_ours(array):
            return True
        return array.stype == "default" and array.context == self.ctx and array.size > 0

    def defer_view(
        self,
        array: DeferredArray,
        operator: Callable[[], NDArray],
        view: Callable[[NDArray], NDArray],
    ) -> NDArray:
        """Records `operator`. Where MXNet runs it, it takes the `view` of the array instead."""
        if not self._runs_at_once:
            with replaced(_OPERATORS, "_imperative_invoke", self._defer):
                result = operator()
            if result is not None:
                self.tape.run_as_view(result.place.entry[0], view)
                return result
        return view(self.value_of(array))

    def call_layer(
        self,
        fused: Callable[..., Any],
        plain: Callable[..., Any],
        given: tuple[Any, dict[str, Any]],
    ) -> Any:
        """Records a fused layer's call, with `given` arguments and keywords.

        Where MXNet runs it, it calls the plain layer instead.
        """
        if self._runs_at_once:
            return plain(*given[0], **given[1])
        inputs = list(map(self.entry_of, flattened([given[0], list(given[1].values())])))
        nest = map_arrays(lambda _: _AN_ARRAY, given)  # the arrays themselves must not be held

        def run(*arrays: NDArray) -> Any:
            values = iter(arrays)
            arguments, keywords = map_arrays(lambda _: next(values), nest)
            return plain(*arguments, **keywords)

        first, waiting = len(self.tape.calls), len(self._waiting)
        self._is_in_fused_layer = True
        try:
            result = fused(*given[0], **given[1])
        finally:
            self._is_in_fused_layer = False
        outputs = list(map(self.entry_of, flattened(result)))
        # The plain layer gives no values to the arrays between its inputs and its outputs.
        self._waiting[waiting:] = [
            array for array in self._waiting[waiting:] if array.place.entry in outputs
        ]
        self.tape.layers[first] = LayerCall(len(self.tape.calls), inputs, outputs, run)
        return result

    def value_of(self, array: NDArray) -> NDArray:
        """Returns one of its arrays with values, once MXNet has run all that was put off."""
        self._catch_up()
        if isinstance(array, DeferredArray):  # it is a parameter's, which goes on being recorded
            return self.tape.calls[array.place.entry[0]].run()
        return array

    @contextmanager
    def _running_at_once(self) -> Iterator[None]:
        self._runs_at_once = True
        try:
            yield
        finally:
            self._runs_at_once = False

    def _catch_up(self) -> None:
        if self._runs_at_once:
            return
        if self._is_in_fused_layer:
            raise ValueError("a fused layer is given arrays that do not fit it")
        with self._mode.scope(), self._running_at_once():
            value_of = self.tape.replay(self.first_waiting)
        for array in self._waiting:
            array.become(value_of(array.place.entry))
        self.first_waiting = len(self.tape.calls)
        self._waiting = []
        self._given.clear()
