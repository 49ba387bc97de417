"""A small builder of ONNX graphs. MXNet's own exporter does not run on current onnx."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import lazy_loader
import numpy as np

from lmbucket import __version__
from lmbucket.errors import LmbucketError

onnx = lazy_loader.load("onnx")  # an extra, which only an export needs
FLOAT, INT64 = 1, 7  # as ONNX numbers its types
_OPSET, _IR_VERSION = 17, 8  # old enough for runtimes from 2022 on
_MOST_BYTES = 2_100_000_000  # a protobuf message ends at 2 GiB

Shape = Sequence[int | str]


class Graph:
    """Values are names. An array that is passed as an input becomes a constant."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._bytes = 0

    def input(self, name: str, shape: Shape, dtype: int = FLOAT) -> str:
        self._inputs.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, shape: Shape) -> None:
        self._nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(onnx.helper.make_tensor_value_info(name, FLOAT, shape))

    def constant(self, array: np.ndarray) -> str:
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise LmbucketError("the weights exceed an ONNX file's 2 GiB; export as symbol instead")
        name = f"{self.name}/constant{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(np.asarray(array, order="C"), name))
        return name

    def ops(self, operator: str, results: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node, and returns the names of its results."""
        names = [
            value if isinstance(value, str) else self.constant(np.asarray(value))
            for value in inputs
        ]
        outputs = [f"{self.name}/{operator}{len(self._nodes)}_{n}" for n in range(results)]
        self._nodes.append(onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(operator, 1, *inputs, **attributes)[0]

    def apply(self, formula: Callable[[Any, Any], Any], value: str) -> str:
        """Adds the nodes of an elementwise `formula(F, x)` that is written as for Gluon."""
        return formula(_Functions(), _Elements(self, value)).name

    def dense(self, inputs: str, weight: np.ndarray, bias: np.ndarray | None = None) -> str:
        outputs = self.op("MatMul", inputs, weight.T)
        return outputs if bias is None else self.op("Add", outputs, bias)

    def decode(
        self, features: str, weight: str | np.ndarray, bias: np.ndarray | None = None
    ) -> str:
        """As `dense`, but the graph transposes the weight, so a tied matrix is stored once."""
        logits = self.op("MatMul", features, self.op("Transpose", weight))
        return logits if bias is None else self.op("Add", logits, bias)

    def finish(self) -> Any:
        return onnx.helper.make_graph(
            self._nodes, self.name, self._inputs, self._outputs, self._constants
        )

    def model(self) -> Any:
        return onnx.helper.make_model(
            self.finish(),
            opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="lmbucket",
            producer_version=__version__,
        )


@dataclass(frozen=True)
class _Elements:
    """A graph's float32 value, on which Python's arithmetic adds nodes."""

    graph: Graph
    name: str

    def call(self, operator: str, *others: Any, reflected: bool = False) -> "_Elements":
        inputs = [self.name]
        for other in others:
            is_value = isinstance(other, _Elements)
            inputs.append(
                other.name if is_value else self.graph.constant(np.array(other, np.float32))
            )
        if reflected:
            inputs.reverse()
        return _Elements(self.graph, self.graph.op(operator, *inputs))

    __add__ = __radd__ = partialmethod(call, "Add")
    __mul__ = __rmul__ = partialmethod(call, "Mul")
    __sub__ = partialmethod(call, "Sub")
    __rsub__ = partialmethod(call, "Sub", reflected=True)
    __truediv__ = partialmethod(call, "Div")
    __rtruediv__ = partialmethod(call, "Div", reflected=True)
    __pow__ = partialmethod(call, "Pow")
    __neg__ = partialmethod(call, "Neg")


class _Functions:
    """Stands in for Gluon's `F`: `F.tanh(x)` adds a Tanh node."""

    def __getattr__(self, name: str) -> Callable[[_Elements], _Elements]:
        operator = name.capitalize()
        if not onnx.defs.has(operator):
            raise LmbucketError(f"ONNX has no operator {operator}; write F.{name} with others")
        return lambda elements: elements.call(operator)
