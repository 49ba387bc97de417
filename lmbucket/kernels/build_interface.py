"""For setup.py: turns csrc/interface.h into the module `_interface`, which native.py imports.

Parsing the header when the package is built saves every process from loading a C parser.
"""

from pathlib import Path

from cffi import FFI

ffi = FFI()
ffi.cdef((Path(__file__).parent / "csrc" / "interface.h").read_text())
ffi.set_source("lmbucket.kernels._interface", None)  # no C of its own, so it suits every Python
