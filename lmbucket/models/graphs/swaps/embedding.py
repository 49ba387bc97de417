"""The Embedding operator, whose gradient touches only the rows that were read."""

import numpy as np

from lmbucket.kernels.rows import add_rows
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.swaps.site import Site


class Embedding:
    def __init__(self, site: Site) -> None:
        self.inputs = site.node.inputs
        self.float_inputs = self.inputs[1:]  # the inputs that must be float32
        self._output = site.number, 0

    def forward(self, flow: Flow) -> None:
        ids, table = map(flow.array, self.inputs)
        ids = ids.clip(0, len(table) - 1).astype(np.int32)  # as MXNet reads padding of -1
        flow.saved[self] = ids
        flow.values[self._output] = table.take(ids, axis=0, mode="clip")

    def backward(self, flow: Flow) -> None:
        table = self.inputs[1]
        if table not in flow.learned:
            return
        ids = flow.saved.pop(self).ravel()
        d_rows = flow.take_gradient(self._output)
        if d_rows is None:
            return
        touched = flow.touched.get(table)
        if table in flow.uncleared_rows:  # nothing else has added to it
            touched = ids[:0]
        add_rows(flow.gradient(table), ids, np.ascontiguousarray(d_rows).reshape(len(ids), -1))
        if touched is not None:
            flow.touched[table] = np.union1d(touched, ids)
