"""Replaces one of MXNet's functions for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces the module's function within the `with` block, for this thread alone."""
    original = getattr(module, name)
    thread = threading.get_ident()

    def dispatch(*arguments: Any, **settings: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*arguments, **settings)

    setattr(module, name, dispatch)
    try:
        yield
    finally:
        setattr(module, name, original)
