"""MXNet's cheap operators in NumPy: each one's value and its derivatives, in float32."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lmbucket.models.graphs.graph import Node, Shape
from lmbucket.models.graphs.indexing import RESHAPES, as_tuple, axis_order, placements

Function = Callable[..., np.ndarray]


class Formula(NamedTuple):
    """A function of the operator's inputs. A `scalar` among its settings is one more of those."""

    value: Function
    # Each input's gradient, from the result's gradient `d`, the result `out` and the inputs. It may
    # have the shape that the input was broadcast to. None stands for no gradient.
    gradients: Sequence[Function | None] = ()


def _comparison(compare: Function) -> Formula:
    return Formula(lambda x, y: compare(x, y).astype(np.float32))


_SUM = Formula(np.add, [lambda d, out, x, y: d, lambda d, out, x, y: d])
_DIFFERENCE = Formula(np.subtract, [lambda d, out, x, y: d, lambda d, out, x, y: -d])
_PRODUCT = Formula(np.multiply, [lambda d, out, x, y: d * y, lambda d, out, x, y: d * x])
_QUOTIENT = Formula(np.divide, [lambda d, out, x, y: d / y, lambda d, out, x, y: -d * out / y])
_ACTIVATIONS = {
    "tanh": Formula(np.tanh, [lambda d, out, x: d * (1 - out * out)]),
    "sigmoid": Formula(lambda x: 1 / (1 + np.exp(-x)), [lambda d, out, x: d * out * (1 - out)]),
    "relu": Formula(lambda x: np.maximum(x, 0), [lambda d, out, x: d * (x > 0)]),
}
_COMPARISONS: dict[str, Function] = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "lesser": np.less,
    "lesser_equal": np.less_equal,
}
_WITHOUT_SETTINGS = {
    **_ACTIVATIONS,
    **dict.fromkeys(["elemwise_add", "broadcast_add", "_plus_scalar"], _SUM),
    **dict.fromkeys(["elemwise_sub", "broadcast_sub", "_minus_scalar"], _DIFFERENCE),
    **dict.fromkeys(["elemwise_mul", "broadcast_mul", "_mul_scalar"], _PRODUCT),
    **dict.fromkeys(["elemwise_div", "broadcast_div", "_div_scalar"], _QUOTIENT),
    **{f"broadcast_{name}": _comparison(compare) for name, compare in _COMPARISONS.items()},
    **{f"_{name}_scalar": _comparison(compare) for name, compare in _COMPARISONS.items()},
    "_rminus_scalar": Formula(lambda x, y: y - x, [lambda d, out, x, y: -d]),
    "BlockGrad": Formula(lambda x: x),
    "_contrib_div_sqrt_dim": Formula(
        lambda x: x / math.sqrt(x.shape[-1]), [lambda d, out, x: d / math.sqrt(x.shape[-1])]
    ),
}
_WHERE = Formula(
    lambda flags, x, y: np.where(flags != 0, x, y),
    [
        None,
        lambda d, out, flags, x, y: np.where(flags != 0, d, np.float32(0)),
        lambda d, out, flags, x, y: np.where(flags != 0, np.float32(0), d),
    ],
)


def movement(node: Node, shapes: Sequence[Shape], output_shape: Shape) -> Formula | None:
    """Returns the formula of an operator that keeps its input's values, whatever their type."""
    if node.op in RESHAPES:
        return Formula(lambda x: x.reshape(output_shape), [lambda d, out, x: d.reshape(x.shape)])
    if node.op in ("broadcast_axis", "broadcast_to"):
        return Formula(lambda x: np.broadcast_to(x, output_shape), [lambda d, out, x: d])
    if order := axis_order(node, len(output_shape)):
        inverse = np.argsort(order).tolist()
        return Formula(lambda x: x.transpose(order), [lambda d, out, x: d.transpose(inverse)])
    if places := placements(node, shapes):

        def joined(*arrays: np.ndarray) -> np.ndarray:
            out = np.empty(output_shape, arrays[0].dtype)
            for place, array in zip(places, arrays, strict=True):
                out[place] = array
            return out

        return Formula(joined, [lambda d, *_, place=place: d[place] for place in places])
    return None


def cast(dtype: np.dtype) -> Formula:
    return Formula(lambda x: x.astype(dtype, copy=False), [lambda d, out, x: d])


def arithmetic(node: Node, shapes: Sequence[Shape], output_shape: Shape) -> Formula | None:
    """Returns the formula of an operator on float32 inputs of these shapes, if it has one."""
    if node.op == "Activation":
        return _ACTIVATIONS.get(node.attrs["act_type"])
    if node.op == "where":
        return _WHERE if shapes[0] == output_shape else None
    if node.op == "softmax" and len(shapes) == 1 and node.setting("temperature") in (None, 1):
        return _softmax(node.setting("axis", -1))
    if node.op in ("sum", "mean", "max") and not node.setting("exclude"):
        return _reduction(node.op, as_tuple(node.setting("axis")), shapes[0], output_shape)
    if node.op == "Pooling" and node.setting("global_pool") and len(output_shape) == 3:
        is_over_last_axis = node.setting("layout") in (None, "NCW")
        return _MAX_POOLING if node.setting("pool_type") == "max" and is_over_last_axis else None
    return _WITHOUT_SETTINGS.get(node.op)


def _softmax(axis: int) -> Formula:
    def value(x: np.ndarray) -> np.ndarray:
        exponentials = np.exp(x - x.max(axis, keepdims=True))
        return exponentials / exponentials.sum(axis, keepdims=True)

    return Formula(value, [lambda d, out, x: out * (d - (d * out).sum(axis, keepdims=True))])


def _reduction(name: str, given_axes: Sequence[int], shape: Shape, output_shape: Shape) -> Formula:
    axes = tuple(axis % len(shape) for axis in given_axes or range(len(shape)))
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    count = math.prod(shape[axis] for axis in axes)

    def gradient(d: np.ndarray, out: np.ndarray, x: np.ndarray) -> np.ndarray:
        d = d.reshape(kept_shape)
        if name == "max":  # MXNet gives the whole gradient to each of several equal values
            return (x == out.reshape(kept_shape)) * d
        return np.broadcast_to(d / count if name == "mean" else d, shape)

    reduce = getattr(np, name)
    return Formula(lambda x: reduce(x, axes, keepdims=True).reshape(output_shape), [gradient])


def _to_first_maximum(d: np.ndarray, _: np.ndarray, x: np.ndarray) -> np.ndarray:
    gradient = np.zeros_like(x)
    np.put_along_axis(gradient, x.argmax(-1)[..., None], d, -1)
    return gradient


_MAX_POOLING = Formula(lambda x: x.max(-1, keepdims=True), [_to_first_maximum])
