"""Builds the C kernels. Everything else is declared in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("lmbucket/kernels/csrc")
# The same sources once for each instruction set; kernels/native.py picks one at run time.
VARIANTS = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mfma"]
# The last two undo Python's own flags, which slow the loops and double the time to compile.
FLAGS = [
    "-O3",
    "-std=gnu11",
    "-pthread",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Werror=switch",  # such as an activation in interface.h that activations.c lacks
    "-fno-wrapv",
    "-g0",
]


class BuildSideBySide(build_ext):
    """Compiles the variants side by side, each with a folder for its object files."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = len(VARIANTS)

    def build_extension(self, extension: Extension) -> None:
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


setup(
    ext_modules=[
        Extension(
            f"lmbucket.kernels._{variant}",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,  # opened as a plain library, so one build serves every Python
        )
        for variant, flags in VARIANTS.items()
    ],
    cffi_modules=["lmbucket/kernels/build_interface.py:ffi"],
    cmdclass={"build_ext": BuildSideBySide},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
