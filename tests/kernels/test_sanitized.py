"""The other kernel tests once more, with the C built under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lmbucket.kernels import native

HERE = Path(__file__).parent
SOURCES = sorted((Path(native.__file__).parent / "csrc").glob("*.c"))
# Scratch arrays get exactly their size, so that an overrun meets a red zone, not spare room.
DRIVER = """
import sys, numpy, pytest
from lmbucket.kernels import native
native._variant = lambda name: native.load_library(f"{sys.argv[1]}/{name or 'portable'}.so")
native.Workspace.__call__ = lambda self, name, *shape: numpy.full(shape, numpy.nan, "float32")
sys.exit(pytest.main(["-q", "-s", "-p", "no:cacheprovider", "-k", "not unknown", *sys.argv[2:]]))
"""


def test_the_kernels_stay_inside_their_arrays(tmp_path):
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second, for exceptions in MXNet
    ]
    if not all(Path(runtime).is_absolute() for runtime in runtimes):
        pytest.skip("gcc has no AddressSanitizer runtime")
    builds = {"portable": []}
    if native.library().cpu_has_avx2():
        builds["avx2"] = ["-mavx2", "-mfma"]
    for name, flags in builds.items():
        common = [
            "-O1",
            "-g",
            "-fPIC",
            "-shared",
            "-fopenmp",
            "-fsanitize=address",
            "-Wall",
            "-Werror",
        ]
        command = ["gcc", *common, *flags, *SOURCES, "-lm", "-o", tmp_path / f"{name}.so"]
        subprocess.run(command, check=True)
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [HERE / f"test_{name}.py" for name in ("dense", "fused_softmax", "lstm", "update")]
    command = [sys.executable, "-c", DRIVER, tmp_path, *tests]
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout[-2000:] + outcome.stderr[:4000]
