"""batch_dot as a step in NumPy."""

import numpy as np

from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Node
from lmbucket.models.graphs.shared_gradient import SharedGradient


def _turned(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


class BatchDot:
    """A decoder's attention multiplies by the same memory at every step. The gradient of that
    right factor is one product over all those steps, in place of an outer product at each."""

    def __init__(self, node: Node, number: int) -> None:
        self._left, self._right = node.inputs
        self._output = number, 0
        self._turns_right = bool(node.setting("transpose_b"))

    def forward(self, flow: Flow) -> None:
        left, right = flow.view(self._left), flow.array(self._right)
        flow.values[self._output] = left @ (_turned(right) if self._turns_right else right)
        flow.saved.setdefault((BatchDot, self._right), SharedGradient(axis=-2)).begin_use()

    def backward(self, flow: Flow) -> None:
        shared = flow.saved[BatchDot, self._right]
        if (d_output := flow.take_gradient(self._output)) is not None:
            left, right = flow.view(self._left), flow.array(self._right)
            if self._left in flow.learned:
                flow.add(self._left, d_output @ (right if self._turns_right else _turned(right)))
            shared.note(*((d_output, left) if self._turns_right else (left, d_output)))
        if (factors := shared.end_use()) and self._right in flow.learned:
            flow.add(self._right, _turned(factors[0]) @ factors[1])
