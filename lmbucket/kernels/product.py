"""The matrix product, and a linear layer on it. Their twins are nd.dot and nn.Dense."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from lmbucket.files.tensors import StoredArray, row_slabs
from lmbucket.kernels.native import (
    Pointer,
    Precision,
    Workspace,
    address,
    check_ids,
    enum_value,
    library,
    new_struct,
    packed_format,
    strided_rows,
    with_optional_bias,
)
from lmbucket.kernels.recording import launch
from lmbucket.kernels.rows import take_rows
from lmbucket.threads import thread_count

Activation: TypeAlias = str  # a name in interface.h's `enum activation`, such as "approx_gelu"
_NO_WEIGHT = np.zeros((0, 0), np.float32)


def _float32_slabs(weight: np.ndarray | StoredArray, slabs: list[slice]) -> Iterator[np.ndarray]:
    return (np.asarray(values, np.float32) for values in row_slabs(weight, slabs))


class PackedMatrix:
    """A product's right factor, in the layout of the build that packed it, which is `kernels`.

    After `pack`, `address` points to its C struct.
    """

    address: Pointer

    def __init__(self, precision: Precision = "float32") -> None:
        self.precision = precision
        self.kernels = library()
        self._format = packed_format(precision)
        self.shape = 0, 0
        self._space = Workspace()

    def pack(
        self, source: np.ndarray, *, transposed: bool = False, ids: np.ndarray | None = None
    ) -> "PackedMatrix":
        """Packs `source[ids]`, or its transpose, into the memory of any earlier packing."""
        if ids is not None:
            check_ids(ids, len(source))
        rows, width = len(source if ids is None else ids), source.shape[1]
        depth, columns = (width, rows) if transposed else (rows, width)
        self._allocate(depth, columns, self._format)
        self._fill(self.address, source, ids, transposed=transposed)
        return self

    def pack_weight(self, weight: np.ndarray | StoredArray) -> "PackedMatrix":
        """Packs the transpose. A weight in a file is read a slab at a time, and never whole.

        In float32, one whose values all fit bfloat16 or float16 is kept in that. Its products
        are the same, bit for bit.
        """
        columns, depth = weight.shape
        width = self.kernels.SLAB_COLUMNS if isinstance(weight, StoredArray) else max(1, columns)
        starts = range(0, max(1, columns - width + 1), width)  # the last slab takes what is left
        slabs = [slice(start, stop) for start, stop in pairwise([*starts, columns])]
        storage = self._format
        if self.precision == "float32":
            storage = self._smallest_exact_format(weight, slabs)
        self._allocate(depth, columns, storage)
        cells = self.address.cells
        for values in _float32_slabs(weight, slabs):
            slab = new_struct(
                "packed_matrix", depth=depth, columns=len(values), format=storage, cells=cells
            )
            self._fill(slab, values, None, transposed=True)
            cells += self.kernels.packed_size(slab)
        return self

    def _smallest_exact_format(self, weight: np.ndarray | StoredArray, slabs: list[slice]) -> int:
        for name in ("float32_in_bf16", "float32_in_float16"):
            storage = enum_value("format", name)
            if all(
                self.kernels.holds_exactly(storage, address(values.ravel("K")), values.size)
                for values in _float32_slabs(weight, slabs)
            ):
                return storage
        return self._format

    def _allocate(self, depth: int, columns: int, storage: int) -> None:
        if not depth:
            raise ValueError("a product needs a depth of at least 1")
        fields = {"depth": depth, "columns": columns, "format": storage}
        size = self.kernels.packed_size([fields])  # cffi makes a temporary struct of them
        fields["cells"] = address(self._space("cells", size))
        self.address = new_struct("packed_matrix", **fields)
        self.shape = depth, columns

    def _fill(
        self, matrix: Pointer, source: np.ndarray, ids: np.ndarray | None, *, transposed: bool
    ) -> None:
        if ids is None and not source.flags.c_contiguous and source.flags.f_contiguous:
            source = source.T
            transposed = not transposed
        self.kernels.pack(thread_count(), matrix, address(source), transposed, address(ids))

    def take_columns(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Writes these columns to the rows of `out`, with the values that products use."""
        check_ids(ids, self.shape[1])
        if out.shape != (len(ids), self.shape[0]):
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

    def set_packed_weights(self, weight: np.ndarray | StoredArray, bias: np.ndarray | None) -> None:
        """As `set_weights`, but keeps only the form for going forward. `weight` is then empty."""
        _require_length(bias, len(weight))
        self.weight = _NO_WEIGHT
        self.bias = bias
        self.ids = None
        self.shape = len(weight), weight.shape[1]
        self._current_forms = {self._transposed.pack_weight(weight)}

    def drop_unpacked(self) -> None:
        self.set_packed_weights(self._whole_weight(), self.bias)

    def rows(self, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Returns `out = weight[ids]`, also where it is kept only packed."""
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

    def set_joint_weights(self, layers: Sequence[Sequence[np.ndarray]]) -> None:
        """Takes each layer's weight, and its bias if it has one."""
        pairs = [with_optional_bias(layer) for layer in layers]
        self._weights = [weight for weight, _ in pairs]
        self.set_weights(self._weights[0])
        self.shape = sum(map(len, self._weights)), self.shape[1]
        if any(bias is not None for _, bias in pairs):
            biases = [np.zeros(len(weight)) if bias is None else bias for weight, bias in pairs]
            self.bias = np.concatenate(biases, dtype=np.float32)

    def _whole_weight(self) -> np.ndarray:
        return np.concatenate(self._weights)

    def drop_unpacked(self) -> None:
        super().drop_unpacked()
        self._weights = []

    def weight_gradients(
        self, inputs: np.ndarray, d_outputs: np.ndarray, gradients: Sequence[Sequence[np.ndarray]]
    ) -> None:
        """Adds to the gradients of each layer's weight and bias."""
        packed = self._packed_inputs.pack(inputs)
        start = 0
        for weight, layer_gradients in zip(self._weights, gradients, strict=True):
            d_weight, d_bias = with_optional_bias(layer_gradients)
            stop = start + len(weight)
            multiply_transposed(d_outputs[:, start:stop], packed, d_weight, add=True, sums=d_bias)
            start = stop
