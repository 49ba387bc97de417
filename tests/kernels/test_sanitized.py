"""The other kernel tests once more, with the C built under AddressSanitizer.

The widest build is compiled without AVX-512 here, so its logic, with bf16 and AMX, runs on any
CPU, and the sanitizer sees the ends of rows, which masked instructions would hide from it.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lmbucket.kernels import native

HERE = Path(__file__).parent
SOURCES = sorted((Path(native.__file__).parent / "csrc").glob("*.c"))
TESTS = ("product", "rows", "fused_softmax", "recurrent", "transformer", "update", "word_choice")
TESTS += ("cache", "integer_product", "amx", "slabs")
BUILDS = {"portable": [], "avx2": ["-DLANES=8"], "avx512": ["-DLANES=16"]}
# Scratch arrays get exactly their size, so that an overrun meets a red zone, not spare room.
DRIVER = """
import sys, types, numpy, pytest
from lmbucket.kernels import native
name, library = sys.argv[1], native.load_library(sys.argv[2])
built = types.SimpleNamespace(**{symbol: getattr(library, symbol) for symbol in dir(library)})
built.runs_bf16 = built.runs_amx = lambda: name == "avx512"
native._build, native.supported_variants = lambda _: built, lambda: (name,)
native.Workspace.__call__ = lambda self, name, *shape: numpy.full(shape, numpy.nan, "float32")
sys.exit(pytest.main(["-q", "-s", "-x", "-p", "no:cacheprovider", "-k", name, *sys.argv[3:]]))
"""


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(name, marks=pytest.mark.slow) for name in ("portable", "avx2")), "avx512"],
)
def test_the_kernels_stay_inside_their_arrays(tmp_path, name):
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")  # the second, for exceptions in MXNet
    ]
    if not all(Path(runtime).is_absolute() for runtime in runtimes):
        pytest.skip("gcc has no AddressSanitizer runtime")
    # Unrolled, with a check on every access, the tiles would take minutes to compile.
    flags = ["-Og", "-g1", "-DUNROLLED=", "-fPIC", "-shared", "-pthread", "-fsanitize=address"]
    flags += ["-Wall", "-Werror", "-Wno-psabi", *BUILDS[name]]
    subprocess.run(["gcc", *flags, *SOURCES, "-lm", "-o", tmp_path / "built.so"], check=True)
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["LMBUCKET_AMX"] = "0"  # its own tests turn it on; the others would take too long
    tests = [HERE / f"test_{topic}.py" for topic in TESTS]
    command = [sys.executable, "-c", DRIVER, name, tmp_path / "built.so", *tests]
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout[-2000:] + outcome.stderr[:4000]
