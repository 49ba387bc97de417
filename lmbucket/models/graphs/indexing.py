"""Operators that only move values about, said as NumPy's indices."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.graph import Node, Shape

Index = tuple[slice | int, ...]  # with one item for each axis
RESHAPES = {"Reshape", "Flatten", "expand_dims", "squeeze", "_copy", "_np_reshape", "_npx_reshape"}
_WHOLE = slice(None)


def _along(axis: int, axes: int, item: slice | int) -> Index:
    return tuple(item if number == axis % axes else _WHOLE for number in range(axes))


def as_tuple(setting: Any) -> tuple[Any, ...]:
    """Returns a setting that may be one number, several or None as a tuple."""
    if setting is None:
        return ()
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,)


def axis_order(node: Node, axes: int) -> list[int] | None:
    """Returns the axes for `np.transpose`, if the operator only changes their order."""
    order = list(range(axes))
    if node.op == "SwapAxis":
        one, other = node.setting("dim1", 0), node.setting("dim2", 0)
        order[one], order[other] = order[other], order[one]
        return order
    if node.op == "transpose":
        return [order[axis] for axis in as_tuple(node.setting("axes")) or order[::-1]]
    return None


def selections(node: Node, shape: Shape) -> list[Index] | None:
    """Returns where each output lies in an input of this shape, if all are parts of that input."""
    axes = len(shape)
    if node.op == "slice_axis":
        part = slice(node.setting("begin"), node.setting("end"))
        return [_along(node.setting("axis"), axes, part)]
    if node.op == "slice" and set(as_tuple(node.setting("step"))) <= {None, 1}:
        begins, ends = as_tuple(node.setting("begin")), as_tuple(node.setting("end"))
        return [tuple(slice(begin, end) for begin, end, _ in zip_longest(begins, ends, shape))]
    if node.op == "SequenceReverse" and len(node.inputs) == 1:
        return [_along(0, axes, slice(None, None, -1))]
    if node.op == "SliceChannel":
        axis, count = node.setting("axis", 1), node.setting("num_outputs")
        if node.setting("squeeze_axis"):
            return [_along(axis, axes, at) for at in range(count)] if axes > 1 else None
        size = shape[axis] // count
        return [_along(axis, axes, slice(at * size, (at + 1) * size)) for at in range(count)]
    return None


def placements(node: Node, shapes: Sequence[Shape]) -> list[Index] | None:
    """Returns where each input of these shapes lies in the output, if that is made of them."""
    if node.op == "stack":
        axis = node.setting("axis", 0)
        return [_along(axis, len(shape) + 1, at) for at, shape in enumerate(shapes)]
    if node.op == "Concat":
        axis = node.setting("dim", 1)
        starts = accumulate((shape[axis] for shape in shapes), initial=0)
        return [_along(axis, len(shapes[0]), slice(*ends)) for ends in pairwise(starts)]
    return None


def whole_lengths(lengths: np.ndarray, steps: int) -> np.ndarray:
    """Returns sequences' lengths as integers. One past the end would be read out of bounds."""
    if lengths.max() >= steps + 1:
        raise LmbucketError(
            f"a valid length of {lengths.max():g} is more than the batch's {steps} steps; give the "
            "block each row's own length, and check that its layout is the data's"
        )
    return lengths.astype(int).clip(0)


def sequence_index(node: Node, lengths: np.ndarray, shape: Shape) -> Any:
    """Returns an index into the first two axes of a sequence operator's data, of this shape.

    For SequenceMask it flags what stays. For SequenceLast and SequenceReverse it gives the output.
    """
    axis = node.setting("axis", 0)
    times, rows = np.arange(shape[axis])[:, None], np.arange(len(lengths))
    if node.op == "SequenceMask":
        stays = times < lengths.astype(int)
        return stays.T if axis else stays
    lasts = whole_lengths(lengths, shape[axis]) - 1
    if node.op == "SequenceReverse":
        return np.where(times <= lasts, lasts - times, times), rows
    return (rows, lasts.clip(0)) if axis else (lasts.clip(0), rows)


def reads_lengths(node: Node) -> bool:
    """Returns whether it is an operator for `sequence_index`, with lengths as its second input."""
    return node.op in ("SequenceMask", "SequenceLast", "SequenceReverse") and len(node.inputs) == 2
