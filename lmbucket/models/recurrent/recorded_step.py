"""A recurrent model's pass over one new token of each row, which later such passes replay."""

from collections.abc import Callable

import numpy as np

from lmbucket.kernels.recording import Recording
from lmbucket.kernels.recurrent_stack import RecurrentStack
from lmbucket.models.language.runner import Encoded, States


class RecordedStep:
    """Records the kernel calls of `run`, which takes `layers` one step on from given states.

    It must read this very `embedded`. The recording keeps the buffers of that pass alive, and
    holds until the weights are packed again.
    """

    def __init__(
        self, run: Callable[[], Encoded], layers: RecurrentStack, embedded: np.ndarray
    ) -> None:
        self.embedded = embedded
        self._recording = Recording()
        with self._recording.capture():
            self.first_result = run()
        histories = [history for layer in layers.layers for history in layer.histories]
        self._old_states = [history[: len(embedded)] for history in histories]
        self._new_states = [history[len(embedded) :] for history in histories]

    def replay(self, states: States) -> Encoded:
        """Goes on from `states`, with what `embedded` holds now."""
        for buffer, state in zip(self._old_states, states, strict=True):
            buffer[:] = state
        self._recording.replay()
        features, places, _ = self.first_result
        return Encoded(features, places, [state.copy() for state in self._new_states])
