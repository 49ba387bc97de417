"""How often an NDArray has been written to, as PyTorch's `Tensor._version` tells.

MXNet's engine counts the operators that have written to an array's memory, through any view of
it. Its C API does not give that count, so it is read from where the wheel's own headers put it
(ndarray.h, storage.h and engine.h). MXNet is retired, so that place will not move.
"""

import ctypes
import itertools
import sys
import traceback
from collections.abc import Iterable
from functools import cache

from lmbucket.backend import NDArray, mx, numpy_view

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
# In an NDArray::Chunk, a Storage::Handle of four words and a std::vector of three come before
# the engine's variable. A build with MKLDNN has a std::shared_ptr there too.
_WORDS_BEFORE_VARIABLE = 9 if mx.runtime.Features().is_enabled("MKLDNN") else 7
_ever_rising = itertools.count()
# Reads the word at an address. This runs for each array at each step, so it avoids Python calls.
_word_at = ctypes.c_size_t.from_address


def _engines_count(array: NDArray) -> int:
    chunk = _word_at(array.handle.value).value
    variable = _word_at(chunk + _WORDS_BEFORE_VARIABLE * _POINTER_BYTES).value
    return _word_at(variable + _POINTER_BYTES).value  # after its table of virtual functions


@cache
def _has_known_layout() -> bool:
    """Whether this build of MXNet keeps the count in that place, by a trial."""
    if mx.__version__ != "1.9.1":
        return False
    probe = mx.nd.zeros(1, mx.cpu())
    address = numpy_view(probe).ctypes.data
    chunk = _word_at(probe.handle.value).value
    if _word_at(chunk).value != address:
        return False
    before = _engines_count(probe)
    probe[:] = 1
    probe.wait_to_read()
    return _engines_count(probe) > before


def write_count(array: NDArray) -> int:
    """Waits for the operators that write to the array, and returns a number that rises with each.

    On an unknown build of MXNet it rises with every call, which is slow and never wrong.
    """
    array.wait_to_read()
    return _engines_count(array) if _has_known_layout() else next(_ever_rising)


def write_stamps(arrays: Iterable[NDArray]) -> list[tuple[int, int]]:
    """Waits for all operators, and returns each array's id and its `write_count`."""
    mx.nd.waitall()
    if not _has_known_layout():
        return [(0, next(_ever_rising))]
    return [(id(array), _engines_count(array)) for array in arrays]


def is_copy_under_way() -> bool:
    """Whether some thread is copying a NumPy array into an NDArray.

    MXNet counts that write first and then copies outside its engine, where no wait covers it.
    """
    return any(
        frame.f_code.co_name == "_sync_copyfrom"
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )
