"""A block's parameters as named NumPy arrays, and back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError

Arrays = Mapping[str, np.ndarray]

# The values of parameters that are on no context yet: arrays, or stored ones.
_unplaced: WeakKeyDictionary[mx.gluon.Parameter, Any] = WeakKeyDictionary()


def _walk(block: mx.gluon.Block, prefix: str) -> Iterator[tuple[str, mx.gluon.Parameter]]:
    # Not Gluon's own walk, which renames the parameters of recurrent layers.
    for name, parameter in block._reg_params.items():
        yield prefix + name, parameter
    for name, parameter in block.params.items():  # also those that no attribute holds
        if parameter not in block._reg_params.values():
            yield prefix + name.removeprefix(block.prefix), parameter
    for name, child in block._children.items():
        yield from _walk(child, f"{prefix}{name}.")


def named_parameters(block: mx.gluon.Block) -> dict[str, mx.gluon.Parameter]:
    """Parameters by their place in the block. A tied one stands once, under its first name."""
    first_names: dict[mx.gluon.Parameter, str] = {}
    for name, parameter in _walk(block, ""):
        first_names.setdefault(parameter, name)
    return {name: parameter for parameter, name in first_names.items()}


def weight_bytes(block: mx.gluon.Block) -> int:
    return 4 * sum(math.prod(own.shape or (0,)) for own in named_parameters(block).values())


def is_placed(parameter: mx.gluon.Parameter) -> bool:
    return parameter not in _unplaced


def value_of(parameter: mx.gluon.Parameter) -> np.ndarray:
    if (stored := _unplaced.get(parameter)) is not None:
        return np.asarray(stored, parameter.dtype)
    return parameter.list_data()[0].asnumpy()


def get_weights(block: mx.gluon.Block) -> dict[str, np.ndarray]:
    return {name: value_of(p) for name, p in named_parameters(block).items()}


def set_weights(
    block: mx.gluon.Block,
    weights: Mapping[str, Any],
    place: object,
    contexts: Sequence[mx.Context] | None = None,
) -> None:
    """Give every parameter its array. Pass `contexts` for a block that is not yet initialised.

    With an empty list of them, stored arrays stay in their file until `place_weights`.
    """
    parameters = named_parameters(block)
    for name, parameter in parameters.items():
        if name not in weights:
            raise LmbucketError(f"{place} has no weights for {name}; is it this model's file?")
        shape = weights[name].shape
        if len(shape) != len(parameter.shape) or any(
            wanted not in (0, found) for wanted, found in zip(parameter.shape, shape, strict=True)
        ):
            raise LmbucketError(
                f"{place}: {name} has shape {shape}, and the model needs {parameter.shape}; "
                "check that the weights, settings and vocabulary belong together"
            )
    for name, parameter in parameters.items():
        if contexts is None:
            _fill(parameter, weights[name])
        else:
            parameter.shape, _unplaced[parameter] = weights[name].shape, weights[name]
    if contexts:
        place_weights(block, contexts)


def place_weights(block: mx.gluon.Block, contexts: Sequence[mx.Context]) -> None:
    """Put those that are on no context yet on these."""
    for parameter in named_parameters(block).values():
        if not is_placed(parameter):
            value = value_of(parameter)
            parameter.initialize(mx.init.Zero(), list(contexts), force_reinit=True)
            _fill(parameter, value)
            del _unplaced[parameter]


def _fill(parameter: mx.gluon.Parameter, value: Any) -> None:
    array = mx.nd.array(np.asarray(value), dtype=parameter.dtype)
    is_numpy_style = isinstance(parameter._data[0], mx.np.ndarray) if parameter._data else False
    parameter.set_data(array.as_np_ndarray() if is_numpy_style else array)
    for copy in parameter.list_data():
        copy.wait_to_read()  # the kernels may hold a view of it
