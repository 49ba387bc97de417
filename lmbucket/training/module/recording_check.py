"""The first-run check of a recording, against the same calls on MXNet with the plain layers.

The block's Python is not run again, since nothing could undo all that it may do.
"""

from dataclasses import dataclass, replace
from functools import partial

from lmbucket.backend import NDArray
from lmbucket.models.graphs.gradient_paths import gives_a_gradient, unreached_operators
from lmbucket.training.module.agreement import Check
from lmbucket.training.module.batches import Part
from lmbucket.training.module.on_arrays import pooling, unhybridized
from lmbucket.training.module.passes import StockPass
from lmbucket.training.module.recording import Recording
from lmbucket.training.module.tape import Tape


@dataclass(frozen=True)
class RecordingCheck(Check):
    recording: Recording

    def _compare(self, part: Part) -> None:
        given = self.recording.part
        given = replace(given, data=[array.detach() for array in given.data])
        # MXNet may have caught up on all that has a gradient.
        backward = gives_a_gradient(self.graph, self._learned())
        expected = self._outcome(partial(StockPass, call=self._replay), given, backward)
        actual = self._outcome(self.compiler(self.graph, given).start, given, backward)
        self._require_same(actual, expected, given)

    def _replay(self, part: Part) -> list[NDArray]:
        tape, first, numbers = self.recording.source
        given = {number for number, call in enumerate(tape.calls) if not call.operator.node.name}
        unreached = {numbers[number] for number in unreached_operators(self.graph)}
        calls = [
            call._replace(run=partial(pooling, run=call.run))
            if call.operator.node.op == "Pooling"
            else call
            for call in tape.calls
        ]
        with unhybridized(self.caller.head(part.bucket.task)):
            value_of = Tape(calls, tape.layers).replay(first, given, unreached)
        return [value_of((numbers[number], output)) for number, output in self.graph.heads]
