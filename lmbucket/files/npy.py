"""Writes a matrix of any length as a .npy file, a few rows at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lmbucket.files.atomic import atomic_path

_HEADER_BYTES = 128  # NumPy pads a matrix's header to this, whatever its sizes


def write_rows(path: Path, runs: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes the runs of rows, which are equally wide, in float32. Returns the matrix's shape."""
    rows = width = 0
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.seek(_HEADER_BYTES)
        for run in runs:
            file.write(run.astype("<f4").tobytes())
            rows, width = rows + len(run), run.shape[1]
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        assert file.tell() == _HEADER_BYTES
    return rows, width
