"""The matrix product, and a linear layer on it. Their twins are nd.dot and nn.Dense."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lmbucket.kernels.native import (
    PRECISIONS,
    Pair,
    Pointer,
    Precision,
    Workspace,
    address,
    check_ids,
    enum_value,
    library,
    new_struct,
    strided_rows,
)
from lmbucket.kernels.recording import launch
from lmbucket.kernels.rows import take_rows
from lmbucket.threads import thread_count

Activation: TypeAlias = str  # a name in interface.h's `enum activation`, such as "approx_gelu"
_NO_WEIGHT = np.zeros((0, 0), np.float32)


class PackedMatrix:
    """A product's right factor, in the layout of the build that packed it, which is `kernels`.

    After `pack`, `address` points to its C struct.
    """

    address: Pointer

    def __init__(self, precision: Precision = "float32") -> None:
        self.precision = precision
        self.kernels = library()
        self.shape = 0, 0
        self._space = Workspace()

    def pack(
        self,
        source: np.ndarray,
        *,
        transposed: bool = False,
        ids: np.ndarray | None = None,
        compact: bool = False,
    ) -> "PackedMatrix":
        """Packs `source[ids]`, or its transpose, into the memory of any earlier packing.

        If `compact`, a float32 matrix whose values all fit bfloat16 or float16 is kept in that.
        Its products are the same, bit for bit.
        """
        if ids is not None:
            check_ids(ids, len(source))
        elif not source.flags.c_contiguous and source.flags.f_contiguous:
            source = source.T
            transposed = not transposed
        rows, width = len(source if ids is None else ids), source.shape[1]
        depth, columns = (width, rows) if transposed else (rows, width)
        if not depth:
            raise ValueError("a product needs a depth of at least 1")
        values = address(source)
        if compact and self.precision == "float32":
            storage = self.kernels.smallest_exact_format(values, source.size)
        else:
            storage = enum_value("format", self.precision)
        fields = {"depth": depth, "columns": columns, "format": storage}
        size = self.kernels.packed_size([fields])  # cffi makes a temporary struct of them
        fields["cells"] = address(self._space("cells", size))
        self.address = new_struct("packed_matrix", **fields)
        self.shape = depth, columns
        self.kernels.pack(thread_count(), self.address, values, transposed, address(ids))
        return self

    def take_columns(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Writes these columns to the rows of `out`, with the values that products use."""
        check_ids(ids, self.shape[1])
        if not PRECISIONS[self.precision].can_unpack or out.shape != (len(ids), self.shape[0]):
            raise ValueError(f"cannot take {out.shape} from this matrix of {self.shape}")
        self.kernels.unpack_columns(self.address, len(ids), address(ids), address(out))
        return out


def _require_length(vector: np.ndarray | None, size: int) -> None:
    if vector is not None and vector.shape != (size,):
        raise ValueError(f"a product needs {size} values here, not {vector.shape}")


def _require_product(left_shape: tuple[int, ...], right: PackedMatrix, out: np.ndarray) -> None:
    if left_shape[1] != right.shape[0] or out.shape != (left_shape[0], right.shape[1]):
        raise ValueError(f"cannot multiply {left_shape} by {right.shape} into {out.shape}")


def _slopes_address(slopes: np.ndarray | None, activation: Activation, out: np.ndarray) -> Pointer:
    if slopes is None and activation != "by_slopes":
        return address(None)
    if activation in ("identity", "tanh"):
        raise ValueError(f"the activation {activation} gives no slopes")
    if slopes is None or (slopes.shape, slopes.strides) != (out.shape, out.strides):
        raise ValueError("a product's slopes must lie as its result does")
    return strided_rows(slopes)[0]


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
    """Returns `out = activation(left @ right + bias)`. If `add`, what `out` held joins that sum.

    The activation writes its derivative to `slopes`, which "identity" and "tanh" cannot do.
    "by_slopes" multiplies by them instead, and so is the others' backward pass.
    """
    _require_product(left.shape, right, out)
    _require_length(bias, right.shape[1])
    left_start, left_stride = strided_rows(left)
    out_start, out_stride = strided_rows(out)
    job = new_struct(
        "product",
        rows=len(out),
        left=left_start,
        left_stride=left_stride,
        right=right.address,
        out=out_start,
        out_stride=out_stride,
        add=add,
        bias=address(bias),
        activation=enum_value("activation", activation),
        slopes=_slopes_address(slopes, activation, out),
    )
    launch(right.kernels.multiply, job)
    return out


def multiply_transposed(
    left: np.ndarray,
    right: PackedMatrix,
    out: np.ndarray,
    *,
    add: bool = False,
    scales: np.ndarray | None = None,
    sums: np.ndarray | None = None,
) -> np.ndarray:
    """Returns `out = (scales[:, None] * left).T @ right`. Adds that factor's row sums to `sums`."""
    _require_product(left.shape[::-1], right, out)
    _require_length(scales, len(left))
    _require_length(sums, left.shape[1])
    left_start, left_stride = strided_rows(left)
    out_start, out_stride = strided_rows(out)
    job = new_struct(
        "product",
        rows=len(out),
        left=left_start,
        left_stride=left_stride,
        left_transposed=True,
        right=right.address,
        out=out_start,
        out_stride=out_stride,
        add=add,
        depth_scales=address(scales),
        left_sums=address(sums),
    )
    launch(right.kernels.multiply, job)
    return out


class Linear:
    """`inputs @ weight[ids].T + bias`. Each form of the weight is packed when it is first needed,
    and kept until `set_weights` is called again, as it must be after any change to it.

    Layers that share a `scratch` keep nothing, and pack each factor there just before its product.
    """

    def __init__(
        self, precision: Precision = "float32", scratch: PackedMatrix | None = None
    ) -> None:
        self._keeps_forms = scratch is None
        self._plain = scratch or PackedMatrix(precision)
        self._transposed = scratch or PackedMatrix(precision)
        self._current_forms: set[PackedMatrix] = set()  # packed since `set_weights`
        self._packed_inputs = scratch or PackedMatrix(precision)

    def set_weights(
        self, weight: np.ndarray, bias: np.ndarray | None = None, ids: np.ndarray | None = None
    ) -> "Linear":
        self.weight = weight
        self.bias = bias
        self.ids = ids
        self.shape = len(weight if ids is None else ids), weight.shape[1]
        _require_length(bias, self.shape[0])
        self._current_forms.clear()
        return self

    def packed(self, *, transposed: bool) -> PackedMatrix:
        """Returns the packed weight: transposed for going forward, and plain for going backward."""
        form = self._transposed if transposed else self._plain
        if not (self._keeps_forms and form in self._current_forms):
            form.pack(self._whole_weight(), transposed=transposed, ids=self.ids)
            self._current_forms.add(form)
        return form

    def _whole_weight(self) -> np.ndarray:
        return self.weight

    def drop_unpacked(self) -> None:
        """Packs the weight for going forward, and lets go of it. `weight` is then empty."""
        self._transposed.pack(self._whole_weight(), transposed=True, ids=self.ids, compact=True)
        self._current_forms.add(self._transposed)
        self.weight = _NO_WEIGHT

    def rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Returns `out = weight[ids]`, also after `drop_unpacked`."""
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
        """Returns `out`, activated. The activation's derivative is written to `slopes`."""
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
        """Returns the inputs' gradient in `out`. Given the `slopes` of the activation that made
        the inputs, it goes back through that too."""
        weight = self.packed(transposed=False)
        activation = "identity" if slopes is None else "by_slopes"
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
        """Adds to `d_weight` and `d_bias`, for `inputs[input_ids]` and for `d_outputs` times each
        row's scale. Without `add`, `d_weight` alone is overwritten."""
        packed = self._packed_inputs.pack(inputs, ids=input_ids)
        multiply_transposed(d_outputs, packed, d_weight, add=add, scales=scales, sums=d_bias)


class JointLinear(Linear):
    """Several layers over the same inputs, as one product. Their outputs lie side by side, and
    may differ in width."""

    def set_joint_weights(self, layers: Sequence[Pair]) -> None:
        """Takes each layer's weight and bias."""
        self._weights = [weight for weight, _ in layers]
        self.set_weights(self._weights[0])
        self.bias = np.concatenate([bias for _, bias in layers])
        self.shape = len(self.bias), self.shape[1]

    def _whole_weight(self) -> np.ndarray:
        return np.concatenate(self._weights)

    def drop_unpacked(self) -> None:
        super().drop_unpacked()
        self._weights = []

    def weight_gradients(
        self, inputs: np.ndarray, d_outputs: np.ndarray, gradients: Sequence[Pair]
    ) -> None:
        """Adds to the gradients of each layer's weight and bias."""
        packed = self._packed_inputs.pack(inputs)
        start = 0
        for weight, (d_weight, d_bias) in zip(self._weights, gradients, strict=True):
            stop = start + len(weight)
            multiply_transposed(d_outputs[:, start:stop], packed, d_weight, add=True, sums=d_bias)
            start = stop
