"""One step of an LSTM's or a GRU's gates. Its twins are Gluon's cells, after their two products."""

from collections.abc import Sequence

import numpy as np

from lmbucket.kernels.native import Pointer, address, enum_value, library, new_struct
from lmbucket.kernels.recording import launch
from lmbucket.kernels.recurrent import GATES


class Gates:
    """Makes a cell's next `states` from the last ones and its two (rows, gates) products."""

    def __init__(
        self, cell: str, states: Sequence[np.ndarray], i2h: np.ndarray, h2h: np.ndarray
    ) -> None:
        rows, hidden = states[0].shape
        shapes = [array.shape for array in (*states, i2h, h2h)]
        if shapes != [(rows, hidden)] * (1 + (cell == "lstm")) + [(rows, GATES[cell] * hidden)] * 2:
            raise ValueError(f"arrays of shapes {shapes} are not those of one {cell} step")
        self._cell = cell
        # The kernel writes to all of these. Each history holds the last state, and then the next.
        self._gates = np.add(i2h, h2h, order="C") if cell == "lstm" else i2h.copy()
        self._h2h_gates = self._gates if cell == "lstm" else h2h.copy()
        self._histories = np.empty((len(states), 2, rows, hidden), np.float32)
        for history, state in zip(self._histories, states, strict=True):
            history[0] = state
        self._run()
        self.states = list(self._histories[:, 1])

    def backward(self, d_states: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
        """Returns the gradients of the last states and the two products. None stands for zeros."""
        d_output, d_carried = np.zeros((2, *self.states[0].shape), np.float32)
        for gradient, given in zip((d_output, d_carried), d_states, strict=False):
            if given is not None:
                gradient[:] = given
        if self._cell == "lstm":  # whose last output counts only through `h2h`
            self._run(d_outputs=address(d_output), d_cells=address(d_carried))
            return [None, d_carried, self._gates, self._gates]
        self._run(d_outputs=address(d_output), d_first=address(d_carried))
        return [d_carried, self._gates, self._h2h_gates]

    def _run(self, **gradients: Pointer) -> None:
        rows, hidden = self._histories.shape[2:]
        layer = new_struct(
            "recurrent_layer",
            cell=enum_value("cell", self._cell),
            steps=1,
            hidden=hidden,
            width=hidden,
            starts=address(np.array([0, rows])),
            gates=address(self._gates),
            h2h_gates=address(self._h2h_gates),
            outputs=address(self._histories[0]),
            cells=address(self._histories[-1]),
            **gradients,
        )
        launch(library().recurrent_gates, layer)
