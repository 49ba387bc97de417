"""Attributes that an assignment could not change, and so must refuse one."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lmbucket.errors import LmbucketError


class FixedAttributeError(LmbucketError, AttributeError):
    pass


def constructor_remedies(*names: str, **arguments: str) -> dict[str, str]:
    """Returns `_fixed` entries whose remedy is to pass an argument to the constructor.

    Each of `names` follows from the argument of that name, and each keyword from the one it names.
    """
    given = {name: name for name in names} | arguments
    return {name: f"pass {argument} to the constructor" for name, argument in given.items()}


class FixedAttributes:
    """Once an attribute in `_fixed` has a value, assigning another raises, with its remedy.

    A subclass's `_fixed` adds to those of its bases. The class itself writes to `vars(self)`.
    """

    _fixed: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        tables = [vars(base).get("_fixed", {}) for base in reversed(cls.__mro__)]
        cls._fixed = {name: remedy for table in tables for name, remedy in table.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._fixed or not hasattr(self, name):
            super().__setattr__(name, value)
        elif not _same(getattr(self, name), value):
            raise FixedAttributeError(
                f"{type(self).__name__}.{name} cannot be changed; {self._fixed[name]}"
            )


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        return np.array_equal(old, new)
    return old is new or (old == new) is True
