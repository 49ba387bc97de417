"""Refuses or mends what MXNet would get wrong in silence."""

import os
from collections.abc import Callable

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.training.module.batches import Part
from lmbucket.training.module.python_state import layers


class LayoutError(LmbucketError):
    """The block and its data do not agree on which axis is time."""


def check_layout(part: Part, name: str, layout: str, shape: tuple[int, ...]) -> None:
    """Raises if a recurrent layer would read across rows. `shape` is that of its input."""
    steps, rows = shape[layout.index("T")], shape[layout.index("N")]
    if steps == part.width and rows != part.width and rows in part.lengths:
        given = "TN" if part.axes[0] else "NT"
        raise LayoutError(
            f"{name} has layout {layout!r}, and would read across the {steps} rows of a batch in "
            f"layout {given!r}, not along its {rows} steps; give the layer the other layout, or "
            "the iterator"
        )


def check_lookup(part: Part, table: Callable[[], str], size: int, ids: np.ndarray) -> None:
    """Raises for an id outside a table, which Embedding would clip, unless it is padding.

    `table` returns the table's name, for the message.
    """
    outside = (ids < 0) | (ids >= size)
    if outside.any():
        outside &= ~np.isin(ids, part.padding) & ~_stands_for_padding(part, ids)
    if outside.any():
        raise LmbucketError(
            f"id {int(ids[outside][0])} is outside the block's {size} embeddings in {table()}; "
            "make that table large enough for the vocabulary or the longest bucket, or set "
            "invalid_label if this id is padding"
        )


def _stands_for_padding(part: Part, ids: np.ndarray) -> np.ndarray:
    """Returns a mask of ids that the block made from padding, and of positions no row reaches."""
    masks = [  # each is (rows, steps)
        np.isin(array, part.padding).swapaxes(0, axis)
        for array, axis in zip(part.inputs.values(), part.axes, strict=False)
        if array.ndim == 2 and axis >= 0
    ]
    squeezed = ids.squeeze()
    flat_indices = np.arange(ids.size).reshape(squeezed.shape)
    excused = np.zeros(ids.size, bool)
    for rows_first in (np.asarray, np.transpose):  # the ids may be in either layout
        by_row = np.atleast_2d(rows_first(squeezed))
        places = np.atleast_2d(rows_first(flat_indices))
        fitting = [mask for mask in masks if mask.shape[1:] == by_row.shape[1:]]
        if not fitting:
            continue
        if (by_row == by_row[:1]).all():  # positions, which every row shares
            excused[places[:, np.vstack(fitting).all(axis=0)]] = True
        is_padding = fitting[0]
        if is_padding.shape == by_row.shape and len(set(by_row[is_padding])) == 1:
            excused[places[is_padding]] = True
    return excused.reshape(ids.shape)


def stock_rnn_faults(block: mx.gluon.Block) -> list[str]:
    """Returns a warning for each recurrent layer whose dropout MXNet would ignore.

    Raises if it would give a layer wrong gradients. Both concern training on a CPU without the
    kernels.
    """
    warnings = []
    for name, layer in layers(block):
        if not isinstance(layer, mx.gluon.rnn.rnn_layer._RNNLayer) or layer._num_layers == 1:
            continue
        if os.environ.get("MXNET_USE_MKLDNN_RNN") == "0" or np.dtype(layer._dtype) == np.float64:
            raise LmbucketError(
                f"without MKLDNN, as in float64 or under MXNET_USE_MKLDNN_RNN=0, MXNet gives wrong "
                f"gradients to the lower layers of {name}; stack single layers instead"
            )
        if layer._dropout:
            warnings.append(
                f"without the kernels, MXNet on a CPU ignores the dropout between the layers of "
                f"{name}; stack single layers with nn.Dropout between them"
            )
    return warnings


def keep_bias_gradients(block: mx.gluon.Block) -> None:
    """Gives each frozen weight with a learned bias a gradient array, which nothing reads.

    MKLDNN gives a bias its gradient only if the weight beside it gets one too.
    """
    for _, layer in layers(block):
        for name, weight in layer._reg_params.items():
            if not name.endswith("weight") or weight.grad_req != "null":
                continue
            bias = layer._reg_params.get(name.removesuffix("weight") + "bias")
            if bias is not None and bias.grad_req != "null":
                for array in weight._data or ():
                    if array.grad is None:
                        array.attach_grad()
