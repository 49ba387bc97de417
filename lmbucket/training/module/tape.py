"""The calls that a block has made on deferred arrays, and how MXNet runs them later."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmbucket.backend import NDArray
from lmbucket.models.graphs.graph import ArraySpec, Entry
from lmbucket.training.module.calling import flattened
from lmbucket.training.module.operators import Operator


class Call(NamedTuple):
    """A node of a recording. `run` takes its inputs' values, or for a variable gives its own."""

    operator: Operator
    inputs: tuple[Entry, ...]
    run: Callable[..., Any]
    is_view: bool = False


class LayerCall(NamedTuple):
    """The calls before number `end` that a fused layer made. `run` is the plain layer."""

    end: int
    inputs: Sequence[Entry]
    outputs: Sequence[Entry]
    run: Callable[..., Any]


@dataclass
class Tape:
    calls: list[Call] = field(default_factory=list)  # a variable without a name was a given array
    layers: dict[int, LayerCall] = field(default_factory=dict)  # by the number of its first call

    def add(self, call: Call) -> int:
        self.calls.append(call)
        return len(self.calls) - 1

    def run_as_view(self, number: int, view: Callable[[NDArray], NDArray]) -> None:
        """Has MXNet take this view of a call's input, where it would have run its operator."""
        self.calls[number] = self.calls[number]._replace(run=view, is_view=True)

    def spec_of(self, entry: Entry) -> ArraySpec:
        return self.calls[entry[0]].operator.outputs[entry[1]]

    def replay(
        self, first: int, detached: Collection[int] = (), unreached: Collection[int] = ()
    ) -> Callable[[Entry], NDArray]:
        """Runs the calls from `first` on as plain Gluon would have. Returns each entry's value.

        No gradient goes to the `detached` variables, or to the inputs of the `unreached` calls.
        """
        values: dict[Entry, NDArray] = {}

        def value_of(entry: Entry) -> NDArray:
            if entry not in values:  # it is a variable
                array = self.calls[entry[0]].run()
                values[entry] = array.detach() if entry[0] in detached else array
            return values[entry]

        number = first
        while number < len(self.calls):
            if layer := self.layers.get(number):
                outputs = flattened(layer.run(*map(value_of, layer.inputs)))
                values.update(zip(layer.outputs, outputs, strict=True))
                number = layer.end
                continue
            call = self.calls[number]
            if inputs := list(map(value_of, call.inputs)):
                if number in unreached:
                    inputs = [array.detach() for array in inputs]
                for output, array in enumerate(flattened(call.run(*inputs))):
                    values[number, output] = array
            number += 1
        return value_of
