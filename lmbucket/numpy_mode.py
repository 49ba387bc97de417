"""MXNet's NumPy mode, which `npx.set_np()` turns on for the calling thread.

Our models are written in classic operators, which refuse `mx.np` arrays, and in NumPy mode Gluon
makes its parameters such arrays and reads a size of 0 differently. So each way into lmbucket runs
in classic mode, and arrays change their class, without a copy, on the way in and out.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from lmbucket.backend import mx

Function = TypeVar("Function", bound=Callable[..., Any])
_CONVERTIBLE = (mx.nd.NDArray, mx.sym.Symbol)  # the classes of `mx.np` are subclasses of these


@contextmanager
def classic_mode() -> Iterator[None]:
    """Turns NumPy mode off for this thread, and puts it back as it was."""
    # MXNet refuses to leave NumPy's shapes while its arrays are on.
    with mx.util.np_array(active=False), mx.util.np_shape(active=False):
        yield


def in_classic_mode(function: Function) -> Function:
    """Runs `function` in classic mode. If it returns an iterator, each item is made so too."""

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = _call_in_classic_mode(function, *arguments, **keywords)
        return _classic_items(result) if isinstance(result, Iterator) else result

    return cast(Function, wrapper)


def converts_arrays(function: Function) -> Function:
    """Works as `in_classic_mode`, for a function of arrays.

    The function is given classic arrays. Those that it returns become `mx.np` arrays if the caller
    is in NumPy mode or gave it any.
    """

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if not mx.util.is_np_array() and not _holds_np([arguments, keywords]):
            return _call_in_classic_mode(function, *arguments, **keywords)
        with classic_mode():
            result = function(*as_classic(arguments), **as_classic(keywords))
        return as_np(result)

    return cast(Function, wrapper)


def as_classic(value: Any) -> Any:
    """Converts an array or symbol, or lists, tuples and dicts of them, to the classic classes."""
    return map_arrays(lambda array: array.as_nd_ndarray(), value)


def as_np(value: Any) -> Any:
    """Converts an array or symbol, or lists, tuples and dicts of them, to `mx.np`'s classes."""
    return map_arrays(lambda array: array.as_np_ndarray(), value)


def in_current_mode(value: Any) -> Any:
    """Applies `as_np` if this thread is in NumPy mode, and otherwise `as_classic`."""
    return as_np(value) if mx.util.is_np_array() else as_classic(value)


class EitherModeParameter(mx.gluon.Parameter):
    """Its arrays come in the class of the mode that asks for them, and share one memory."""

    def data(self, ctx: mx.Context | None = None) -> mx.nd.NDArray:
        return in_current_mode(super().data(ctx))

    def grad(self, ctx: mx.Context | None = None) -> mx.nd.NDArray:
        return in_current_mode(super().grad(ctx))

    def list_data(self) -> list[mx.nd.NDArray]:
        return in_current_mode(super().list_data())

    def list_grad(self) -> list[mx.nd.NDArray]:
        return in_current_mode(super().list_grad())

    def set_data(self, data: Any) -> None:
        # An array takes values only from one of its own class.
        super().set_data(as_np(data) if _holds_np(self._data) else as_classic(data))


def follow_mode(parameters: Iterable[mx.gluon.Parameter]) -> None:
    """Lets a caller in NumPy mode clip and save these with its own, while we go on reading them
    as classic arrays."""
    for parameter in parameters:
        is_dense = parameter._stype == parameter._grad_stype == "default"  # mx.np has no other
        if type(parameter) is mx.gluon.Parameter and is_dense:
            parameter.__class__ = EitherModeParameter


def _call_in_classic_mode(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if not mx.util.is_np_shape() and not mx.util.is_np_array():  # asking is cheaper than switching
        return function(*arguments, **keywords)
    with classic_mode():
        return function(*arguments, **keywords)


def _classic_items(items: Iterator[Any]) -> Iterator[Any]:
    """Makes each item in classic mode. The caller has its own mode back between items."""
    try:
        while True:
            yield _call_in_classic_mode(next, items)
    except StopIteration:
        return
    finally:
        if hasattr(items, "close"):  # a generator may hold a file open
            items.close()


def map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts each array or symbol in nested lists, tuples and dicts."""
    if isinstance(value, _CONVERTIBLE):
        return convert(value)
    if type(value) is dict:
        return {name: map_arrays(convert, member) for name, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_arrays(convert, member) for member in value)
    return value


def _holds_np(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, tuple):
        return any(map(_holds_np, value))
    return isinstance(value, mx.np.ndarray)
