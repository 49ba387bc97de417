"""Bucketing language models for MXNet and Gluon.

Public names load on first use, so that text tools start without MXNet.
"""

from importlib import import_module
from typing import Any

from lmbucket.compatibility import supply_removed_names

__version__ = "0.1.0"

supply_removed_names()

_EXPORTS = {
    "errors": ["LmbucketError"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lmbucket' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"lmbucket.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
