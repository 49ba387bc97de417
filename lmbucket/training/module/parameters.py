"""Reads and clears what Gluon's parameters keep in their private attributes."""

from collections.abc import Mapping

from lmbucket.backend import NDArray, mx
from lmbucket.numpy_mode import as_classic

Parameters = Mapping[str, mx.gluon.Parameter]


def raw_data(parameter: mx.gluon.Parameter, ctx: mx.Context) -> NDArray:
    """Returns the array that the parameter holds.

    `data` may give another: under weight drop, one with a new mask each time.
    """
    return as_classic(parameter._check_and_get(parameter._data, ctx))


def zero_gradient(gradient: NDArray) -> None:
    """Fills a gradient with zeros. Gluon's `zero_grad` fails on `mx.np` arrays."""
    gradient = as_classic(gradient)
    mx.nd.zeros_like(gradient, out=gradient)


def has_fresh_gradient(parameter: mx.gluon.Parameter) -> bool:
    """Returns whether a backward pass has reached it, on any context, since its last update."""
    return parameter.grad_req != "null" and any(copy._fresh_grad for copy in parameter._data or ())


def any_deferred(parameters: Parameters) -> bool:
    """Returns whether any parameter has no values yet, since it awaits its shape."""
    return any(parameter._deferred_init for parameter in parameters.values())
