"""Whether a layer computes just what its library's class does."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.symbols import parameter_beside
from lmbucket.numpy_mode import EitherModeParameter

_COMPUTE_NOTHING = ("__init__", "__repr__", "_alias")


class NotRecognised(Exception):
    """A layer runs as it is written, an operator at a time. The message says why."""


class StandIn(partial[Any]):
    """A method that `fusing` has lent to a layer, which is no override of the user's."""


@cache
def _methods(base: type) -> frozenset[str]:
    names = (name for name in dir(base) if name == "__call__" or not name.startswith("__"))
    return frozenset(name for name in names if callable(getattr(base, name))) - {*_COMPUTE_NOTHING}


@cache
def _overridden(kind: type, base: type) -> list[str]:
    return sorted(name for name in _methods(base) if getattr(kind, name) != getattr(base, name))


def require_class(layer: Any, base: type, role: str = "it") -> None:
    """Raises unless the layer is a `base` that changes none of its methods.

    `role` names the layer in the message.
    """
    if not isinstance(layer, base):
        raise NotRecognised(f"{role} is no {base.__name__}")
    shadowed = sorted(_methods(base).intersection(vars(layer)))
    kind: type = type(layer)
    changed = _overridden(kind, base) or [
        name for name in shadowed if not isinstance(vars(layer)[name], StandIn)
    ]
    if changed:
        raise NotRecognised(f"{role} overrides {base.__name__}.{changed[0]}")


def has_plain_parameters(layer: mx.gluon.Block) -> bool:
    """Returns whether its parameters give the same values each time, as under no weight drop."""
    plain = mx.gluon.Parameter, EitherModeParameter
    return all(type(parameter) in plain for parameter in layer._reg_params.values())


def values_of(layer: mx.gluon.Block, names: Iterable[str], beside: Any) -> list[Any]:
    """Returns those of these parameters that the layer has, as Gluon would pass them to it."""
    parameters = [layer._reg_params[name] for name in names if name in layer._reg_params]
    return [parameter_beside(beside, parameter) for parameter in parameters]
