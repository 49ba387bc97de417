"""Records calls of the kernels, to replay them from C, as a CUDA graph does on a GPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lmbucket.kernels.native import POINTER, address, library
from lmbucket.threads import thread_count

Call = tuple[Any, ctypes.Structure]  # a C function of (threads, job), and its job
_recorded_calls: ContextVar[list[Call] | None] = ContextVar("recorded calls", default=None)


def launch(kernel: Any, job: ctypes.Structure) -> None:
    """Run a kernel on all threads, and note the call if this thread is recording."""
    kernel(thread_count(), ctypes.byref(job))
    calls = _recorded_calls.get()
    if calls is not None:
        calls.append((kernel, job))


class Recording:
    """It knows arrays by their addresses alone, so they must stay where they were."""

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Of what happens within, only calls of `launch` will be repeated."""
        self._calls: list[Call] = []
        token = _recorded_calls.set(self._calls)
        try:
            yield
        finally:
            _recorded_calls.reset(token)
        addresses = [
            (ctypes.cast(kernel, POINTER).value, ctypes.addressof(job))
            for kernel, job in self._calls
        ]
        self._addresses = np.array(addresses, np.uintp)

    def replay(self) -> None:
        library().replay(thread_count(), len(self._calls), address(self._addresses, np.uintp))
