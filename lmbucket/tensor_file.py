"""Named arrays with a JSON header and a checksum, in one safetensors file."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from lmbucket.atomic import write_atomically
from lmbucket.errors import LmbucketError


def _checksum(arrays: Mapping[str, np.ndarray], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def write_tensors(path: Path, arrays: Mapping[str, np.ndarray], header: str = "{}") -> None:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"header": header, "sha256": _checksum(dense, header)}
    write_atomically(path, safetensors.numpy.save(dense, metadata))


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """The arrays and the header, or an error if any byte of them changed."""
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError, TypeError) as error:
        raise LmbucketError(f"{path} is missing or damaged ({error}); restore it") from error
    header = metadata.get("header", "")
    if metadata.get("sha256") != _checksum(arrays, header):
        raise LmbucketError(f"{path} is damaged (its checksum does not match); restore it")
    return arrays, header
