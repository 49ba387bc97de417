"""The matrix product, and a linear layer on it. Their twins are nd.dot and nn.Dense."""

import ctypes
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lmbucket.kernels import native
from lmbucket.kernels.native import (
    COUNT,
    POINTER,
    Precision,
    Workspace,
    address,
    fields,
    strided_rows,
)
from lmbucket.kernels.recording import launch
from lmbucket.kernels.rows import take_rows
from lmbucket.threads import thread_count

Activation = Literal["identity", "tanh", "gelu", "approx_gelu", "relu", "by_slopes"]
_ACTIVATIONS = {"identity": 0, "tanh": 1, "gelu": 3, "approx_gelu": 4, "relu": 5, "by_slopes": 6}
_FORMATS = {"float32": 0, "bf16": 1, "int16": 2, "int8": 3}
_NO_WEIGHT = np.zeros((0, 0), np.float32)


class _Matrix(ctypes.Structure):
    _fields_ = (*fields(COUNT, "depth", "columns", "format"), ("cells", POINTER))


class _Product(ctypes.Structure):
    _fields_ = (
        ("rows", COUNT),
        ("left", POINTER),
        *fields(COUNT, "left_stride", "left_transposed"),
        *fields(POINTER, "right", "out"),
        *fields(COUNT, "out_stride", "add"),
        ("bias", POINTER),
        ("activation", COUNT),
        *fields(POINTER, "left_sums", "depth_scales", "softmax", "slopes"),
    )


class PackedMatrix:
    """A product's right factor, in the layout of the build that packed it, which is `kernels`."""

    def __init__(self, precision: Precision = "float32") -> None:
        self.kernels, self.shape = native.library(), (0, 0)
        self.precision, self._matrix, self._space = precision, _Matrix(), Workspace()
        self.address = ctypes.addressof(self._matrix)

    def pack(
        self,
        source: np.ndarray,
        *,
        transposed: bool = False,
        ids: np.ndarray | None = None,
        compact: bool = False,
    ) -> "PackedMatrix":
        """Become `source[ids]`, or its transpose. The memory of an earlier packing is reused.

        If `compact`, a float32 matrix whose values all fit bfloat16 or float16 is kept in that.
        Its products are the same, bit for bit.
        """
        if ids is not None:
            native.check_ids(ids, len(source))
        elif not source.flags.c_contiguous and source.flags.f_contiguous:
            source, transposed = source.T, not transposed
        self._matrix.format = _FORMATS[self.precision]
        if compact and self.precision == "float32":
            self._matrix.format = self.kernels.smallest_exact_format(address(source), source.size)
        shape = len(source if ids is None else ids), source.shape[1]
        self.shape = self._matrix.depth, self._matrix.columns = shape[::-1] if transposed else shape
        self._cells = self._space("cells", self.kernels.packed_size(self.address))
        self._matrix.cells = address(self._cells)
        self.kernels.pack(
            thread_count(), self.address, address(source), transposed, address(ids, np.int32)
        )
        return self

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes

    def take_columns(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """As rows, with the values that products use. A bf16 matrix cannot give them."""
        native.check_ids(ids, self.shape[1])
        if self.precision == "bf16" or out.shape != (len(ids), self.shape[0]):
            raise ValueError(f"cannot take {out.shape} from this matrix of {self.shape}")
        self.kernels.unpack_columns(self.address, len(ids), address(ids, np.int32), address(out))
        return out


def _vector(array: np.ndarray | None, size: int) -> int | None:
    if array is not None and array.shape != (size,):
        raise ValueError(f"a product needs {size} values here, not {array.shape}")
    return address(array)


def _multiply(
    work: _Product, left_shape: tuple[int, ...], right: PackedMatrix, out: np.ndarray
) -> np.ndarray:
    if left_shape[1] != right.shape[0] or out.shape != (left_shape[0], right.shape[1]):
        raise ValueError(f"cannot multiply {left_shape} by {right.shape} into {out.shape}")
    work.rows, work.right, (work.out, work.out_stride) = len(out), right.address, strided_rows(out)
    launch(right.kernels.multiply, work)
    return out


def multiply(
    left: np.ndarray,
    right: PackedMatrix,
    out: np.ndarray,
    *,
    add: bool = False,
    bias: np.ndarray | None = None,
    activation: Activation = "identity",
    slopes: np.ndarray | None = None,
) -> np.ndarray:
    """`out = activation(left @ right + bias)`, with what `out` held added in first if `add`.

    Either GELU and "relu" write their derivative to `slopes`, and "by_slopes" multiplies by it.
    """
    work = _Product(0, *strided_rows(left), add=add, activation=_ACTIVATIONS[activation])
    work.bias = _vector(bias, right.shape[1])
    if slopes is not None or activation == "by_slopes":
        if slopes is None or (slopes.shape, slopes.strides) != (out.shape, out.strides):
            raise ValueError("a product's slopes must lie as its result does")
        work.slopes = strided_rows(slopes)[0]
    return _multiply(work, left.shape, right, out)


def multiply_transposed(
    left: np.ndarray,
    right: PackedMatrix,
    out: np.ndarray,
    *,
    add: bool = False,
    scales: np.ndarray | None = None,
    sums: np.ndarray | None = None,
) -> np.ndarray:
    """`out = (scales[:, None] * left).T @ right`. That factor's row sums are added to `sums`."""
    work = _Product(0, *strided_rows(left), left_transposed=True, add=add)
    work.depth_scales, work.left_sums = _vector(scales, len(left)), _vector(sums, left.shape[1])
    return _multiply(work, left.shape[::-1], right, out)


class Linear:
    """`inputs @ weight[ids].T + bias`. Each form of the weight is packed when it is first needed,
    and kept until `use` is called again, as it must be whenever the weight has changed.

    Layers that share a `scratch` keep nothing, and pack each factor there just before its product.
    """

    def __init__(
        self, precision: Precision = "float32", scratch: PackedMatrix | None = None
    ) -> None:
        self._forms = {form: scratch or PackedMatrix(precision) for form in (False, True)}
        self._inputs, self._packed = scratch or PackedMatrix(precision), set[bool]()
        self._keeps = scratch is None

    def use(
        self, weight: np.ndarray, bias: np.ndarray | None = None, ids: np.ndarray | None = None
    ) -> "Linear":
        self.weight, self.bias, self.ids = weight, bias, ids
        self.shape = len(weight if ids is None else ids), weight.shape[1]
        _vector(bias, self.shape[0])
        self._packed.clear()
        return self

    def packed(self, *, transposed: bool) -> PackedMatrix:
        """The transposed weight serves going forward, and the plain one going backward."""
        if not (self._keeps and transposed in self._packed):
            self._forms[transposed].pack(self._whole(), transposed=transposed, ids=self.ids)
            self._packed.add(transposed)
        return self._forms[transposed]

    def _whole(self) -> np.ndarray:
        return self.weight

    def drop_unpacked(self) -> None:
        """Pack the weight for going forward, and let go of it. `weight` is then empty."""
        self._forms[True].pack(self._whole(), transposed=True, ids=self.ids, compact=True)
        self._packed.add(True)
        self.weight = _NO_WEIGHT

    def rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """`weight[ids]`"""
        if self.weight is _NO_WEIGHT:
            return self.packed(transposed=True).take_columns(ids, out)
        return take_rows(self.weight, ids, out)

    def forward(
        self,
        inputs: np.ndarray,
        out: np.ndarray,
        activation: Activation = "identity",
        slopes: np.ndarray | None = None,
    ) -> np.ndarray:
        weight = self.packed(transposed=True)
        return multiply(inputs, weight, out, bias=self.bias, activation=activation, slopes=slopes)

    def input_gradient(
        self,
        d_outputs: np.ndarray,
        out: np.ndarray,
        *,
        add: bool = False,
        slopes: np.ndarray | None = None,
    ) -> np.ndarray:
        """With the `slopes` of the activation that made the inputs, it goes back through that."""
        weight = self.packed(transposed=False)
        activation: Activation = "identity" if slopes is None else "by_slopes"
        return multiply(d_outputs, weight, out, add=add, activation=activation, slopes=slopes)

    def weight_gradient(
        self,
        inputs: np.ndarray,
        d_outputs: np.ndarray,
        d_weight: np.ndarray,
        d_bias: np.ndarray | None = None,
        *,
        input_ids: np.ndarray | None = None,
        scales: np.ndarray | None = None,
        add: bool = True,
    ) -> None:
        """For `inputs[input_ids]`, and `d_outputs` times each row's scale. `d_bias` is added to."""
        packed = self._inputs.pack(inputs, ids=input_ids)
        multiply_transposed(d_outputs, packed, d_weight, add=add, scales=scales, sums=d_bias)


class JointLinear(Linear):
    """Several layers of one size over the same inputs, as one product."""

    def use_all(self, layers: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._weights, biases = zip(*layers, strict=True)
        self.use(self._weights[0])
        self.bias = np.concatenate(biases)
        self.shape = len(self.bias), self.shape[1]

    def _whole(self) -> np.ndarray:
        return np.concatenate(self._weights)

    def drop_unpacked(self) -> None:
        super().drop_unpacked()
        self._weights = ()

    def weight_gradients(
        self,
        inputs: np.ndarray,
        d_outputs: np.ndarray,
        gradients: Sequence[tuple[np.ndarray, np.ndarray]],
    ) -> None:
        """Add to each layer's weight's and bias's."""
        packed, each = self._inputs.pack(inputs), len(self.weight)
        for number, (d_weight, d_bias) in enumerate(gradients):
            own = d_outputs[:, number * each : (number + 1) * each]
            multiply_transposed(own, packed, d_weight, add=True, sums=d_bias)
