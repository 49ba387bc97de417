"""Records calls of the kernels, to replay them from C, as a CUDA graph does on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lmbucket.kernels.native import Pointer, interface, library
from lmbucket.threads import thread_count

Call = tuple[Pointer, Pointer]  # a C function of (threads, job), and its job
_recorded_calls: ContextVar[list[Call] | None] = ContextVar("recorded calls", default=None)


def launch(kernel: Pointer, job: Pointer) -> None:
    """Runs a kernel on all threads, and notes the call if this thread is recording."""
    kernel(thread_count(), job)
    calls = _recorded_calls.get()
    if calls is not None:
        calls.append((kernel, job))


class Recording:
    """A replay reads and writes the very arrays that the recorded calls did, which are kept alive.
    So new inputs must be copied into the old ones."""

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Records the calls of `launch` within. Nothing else that happens there is repeated."""
        self._calls: list[Call] = []
        token = _recorded_calls.set(self._calls)
        try:
            yield
        finally:
            _recorded_calls.reset(token)
        ffi = interface()
        calls = [
            {"kernel": ffi.cast("kernel_function", kernel), "job": job}
            for kernel, job in self._calls
        ]
        self._call_array = ffi.new("kernel_call[]", calls)

    def replay(self) -> None:
        library().replay(thread_count(), len(self._calls), self._call_array)
