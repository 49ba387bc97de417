"""For code that runs on arrays and on symbols alike. A symbol has no shape and no context."""

from typing import Any

from lmbucket.backend import mx


def is_symbol(value: Any) -> bool:
    return isinstance(value, mx.sym.Symbol)


def operators_for(value: Any) -> Any:
    """Returns what Gluon calls `F`."""
    return mx.sym if is_symbol(value) else mx.nd


def parameter_beside(value: Any, parameter: mx.gluon.Parameter) -> Any:
    """Returns the parameter in the form that an operator can take together with `value`."""
    return parameter.var() if is_symbol(value) else parameter.data(value.context)


def zero_states(ids: mx.sym.Symbol, widths: list[int]) -> list[mx.sym.Symbol]:
    """Returns (batch, width) zeros for (time, batch) ids."""
    first_step = ids.slice_axis(axis=0, begin=0, end=1).reshape((-1, 1))
    column = mx.sym.zeros_like(first_step).astype("float32")
    return [column.broadcast_axes(axis=1, size=width) for width in widths]


def within_positions(tokens: mx.sym.Symbol, positions: int) -> mx.sym.Symbol:
    """Returns the (batch, time, ...) values in a graph that fails if time exceeds `positions`.

    Embedding would clip the later positions in silence, but a slice that is too long is an error.
    MXNet's message has the operator's name, which therefore gives the cause.
    """
    name = f"the_text_must_fit_the_models_{positions}_positions"
    fitted = mx.sym.slice_like(mx.sym.zeros((1, positions)), tokens, axes=1, name=name)
    return mx.sym.slice_like(tokens, fitted, axes=1)
