"""Loads the build of the C kernels that suits this CPU, and hands it NumPy arrays.

The structs, enums and functions are those of csrc/interface.h, as cffi reads it.
"""

import importlib.util
import math
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from lmbucket.errors import LmbucketError, require_choice

VARIANTS = ("portable", "avx2", "avx512")  # slowest first
LINE_FLOATS = 16  # in a cache line
Precision = Literal["float32", "bf16", "int16", "int8"]
Pair = tuple[np.ndarray, np.ndarray]
# cffi's objects, for which Python has no static types
Library: TypeAlias = Any
Pointer: TypeAlias = Any

_C_ARRAY_TYPES = {
    np.dtype(np.float32): "float[]",
    np.dtype(np.float64): "double[]",
    np.dtype(np.int32): "int32_t[]",
    np.dtype(np.int64): "int64_t[]",
    np.dtype(np.uint8): "uint8_t[]",
    np.dtype(np.bool_): "uint8_t[]",
}


class PrecisionTraits(NamedTuple):
    bytes_per_weight: int  # in a packed matrix, apart from its scales
    is_quantized: bool  # whether a block of values shares one scale
    can_train: bool


PRECISIONS: dict[Precision, PrecisionTraits] = {
    "float32": PrecisionTraits(4, is_quantized=False, can_train=True),
    "bf16": PrecisionTraits(2, is_quantized=False, can_train=True),
    "int16": PrecisionTraits(2, is_quantized=True, can_train=True),
    "int8": PrecisionTraits(1, is_quantized=True, can_train=False),
}


def _built_file(name: str) -> str:
    """Returns the path of a module that setup.py makes."""
    spec = importlib.util.find_spec(f"lmbucket.kernels._{name}")
    if spec is None or spec.origin is None:
        raise LmbucketError(
            f"the kernels' module _{name} is missing. If {Path(__file__).parents[2]} is a "
            "checkout, which hides an installed lmbucket, run `pip install -e .` there; otherwise "
            "install it again"
        )
    return spec.origin


@cache
def interface() -> Any:
    """Returns cffi's `FFI` object for csrc/interface.h."""
    _built_file("interface")
    return importlib.import_module("lmbucket.kernels._interface").ffi


def load_library(path: str) -> Library:
    # cffi closes a library as Python exits, while its threads may still be spinning in it.
    return interface().dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)


@cache
def _build(name: str) -> Library:
    return load_library(_built_file(name))


@cache
def supported_variants() -> tuple[str, ...]:
    return tuple(name for name in VARIANTS if getattr(_build("portable"), f"runs_{name}")())


def variant() -> str:
    """Returns the fastest build that this CPU runs, unless LMBUCKET_KERNELS names another."""
    name = os.environ.get("LMBUCKET_KERNELS") or supported_variants()[-1]
    require_choice("LMBUCKET_KERNELS value", name, supported_variants())
    return name


def library() -> Library:
    """Returns the functions of the chosen build. They release the GIL while they run."""
    return _build(variant())


def compiler() -> str:
    """Returns the name and version of the compiler that made the chosen build."""
    return interface().string(library().compiler()).decode().strip()


def usable_precision(wanted: Precision) -> Precision:
    """Returns `wanted`, or raises an error that says whether the CPU, the build or a setting
    lacks it."""
    require_choice("precision", wanted, PRECISIONS)
    if wanted != "bf16" or library().runs_bf16():
        return wanted
    if not library().cpu_has_bf16():
        problem = "this CPU has no AVX-512 BF16; leave it out"
    elif variant() != "avx512":
        problem = f"LMBUCKET_KERNELS={variant()} chooses kernels without it; unset that"
    else:
        problem = (
            f"the kernels were built by {compiler()}, which leaves it out; install lmbucket "
            "again with CC set to gcc 10 or later"
        )
    raise LmbucketError(f"cannot run in precision bf16: {problem}")


@cache
def _runs_amx(name: str) -> bool:
    return bool(_build(name).runs_amx())


def uses_amx() -> bool:
    """Returns whether int16 and bf16 run on AMX, as they do where the CPU and the build have it,
    unless LMBUCKET_AMX is 0."""
    setting = os.environ.get("LMBUCKET_AMX") or "1"
    require_choice("LMBUCKET_AMX value", setting, ("0", "1"))
    return setting == "1" and _runs_amx(variant())


def packed_format(precision: Precision) -> int:
    """Returns the header's format in which this precision is fastest here."""
    if precision in ("bf16", "int16") and uses_amx():
        return enum_value("format", f"{precision}_for_amx")
    return enum_value("format", precision)


def require_trainable(precision: Precision) -> None:
    require_choice("precision", precision, PRECISIONS)
    if not PRECISIONS[precision].can_train:
        raise LmbucketError(
            f"precision {precision} is for scoring and generating, and too coarse for gradients; "
            "train in int16 or float32"
        )


@cache
def enum_value(enum: str, name: str) -> int:
    """Returns a constant of the header: ("activation", "gelu") is ACTIVATION_GELU."""
    values = {
        constant.lower().removeprefix(f"{enum}_"): value
        for constant, value in interface().typeof(f"enum {enum}").relements.items()
    }
    if name not in values:
        raise LmbucketError(
            f"the compiled kernels have no {enum.upper()}_{name.upper()}; add it to "
            "kernels/csrc/interface.h and to the C that reads it, and run `make install`"
        )
    return values[name]


def new_struct(type_name: str, /, **fields: Any) -> Pointer:
    """Returns a pointer to a new struct of the header, whose other fields are 0 or NULL.

    It keeps alive the arrays and structs that `fields` point to, but none that is set later.
    """
    ffi = interface()
    # The destructor does nothing but hold the fields. A lambda could swallow a KeyboardInterrupt.
    return ffi.gc(ffi.new(f"{type_name} *", fields), fields.get)


def address(array: np.ndarray | None) -> Pointer:
    """Returns a pointer that keeps a dense array alive, or NULL for None.

    It has the array's type, so cffi refuses it wherever the header asks for another. Pointers to
    the same memory compare equal.
    """
    if array is None:
        return interface().NULL
    c_type = _C_ARRAY_TYPES.get(array.dtype)
    if c_type is None:
        raise TypeError(f"no kernel takes a {array.dtype} array")
    if not array.flags.c_contiguous:
        raise TypeError(f"a kernel needs a dense array, not one with strides {array.strides}")
    return interface().from_buffer(c_type, array)


def strided_rows(array: np.ndarray) -> tuple[Pointer, int]:
    """Returns the address and stride of dense float32 rows, which may have gaps between them."""
    dense_start = array if array.flags.c_contiguous else array[:1]
    if array.dtype != np.float32 or not dense_start.flags.c_contiguous:
        raise TypeError(f"a kernel needs dense float32 rows, not this {array.dtype} array")
    return interface().from_buffer("float[]", dense_start), array.strides[0] // 4


def with_optional_bias(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a layer's weight, and its bias or None."""
    return arrays[0], arrays[1] if len(arrays) > 1 else None


def check_ids(ids: np.ndarray, size: int) -> None:
    """Refuses a stray id, which MXNet would clip in silence and a kernel read out of bounds."""
    if ids.size and not 0 <= ids.min() <= ids.max() < size:
        stray = ids[(ids < 0) | (ids >= size)].flat[0]
        raise LmbucketError(
            f"id {stray} is outside the model's vocabulary of {size}; encode the text with the "
            "model's own tokenizer"
        )


class Workspace:
    """Named scratch arrays that grow to the largest size asked for, and are then reused."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the memory, and its last use

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        """Returns a float32 array that begins on a cache line, and is not cleared."""
        memory, last = self._arrays.get(name, (None, None))
        if last is not None and last.shape == shape:
            return last
        size = math.prod(shape)
        if memory is None or memory.size < size:
            # Room to spare costs nothing until it is touched.
            unaligned = np.empty(size + size // 2 + LINE_FLOATS, np.float32)
            to_next_line = -(unaligned.ctypes.data // 4) % LINE_FLOATS
            memory = unaligned[to_next_line:]
        array = memory[:size].reshape(shape)
        self._arrays[name] = memory, array
        return array
