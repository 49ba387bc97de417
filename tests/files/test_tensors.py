import hashlib

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmbucket import LmbucketError
from lmbucket.files.tensors import open_safetensors, open_tensors, read_tensors, write_tensors

ARRAYS = {"größe": np.arange(6, dtype=np.float32).reshape(2, 3), "steps": np.array([7])}


def test_equal_arrays_make_equal_files(tmp_path):
    path, contents = tmp_path / "a.safetensors", set()
    for _ in range(20):
        write_tensors(path, ARRAYS, '{"name": "é"}')
        contents.add(path.read_bytes())
    assert len(contents) == 1
    np.testing.assert_equal(load_file(path), ARRAYS)
    np.testing.assert_equal(read_tensors(path), (ARRAYS, '{"name": "é"}'))


def test_the_checksum_covers_every_slab_of_a_large_array(tmp_path):
    path, large = tmp_path / "a.safetensors", np.arange(2100 * 1001, dtype=np.float32)
    write_tensors(path, {"large": large.reshape(2100, 1001)})
    whole = hashlib.sha256(b"{}large<f4(2100, 1001)" + large.tobytes())
    assert open_safetensors(path)[1]["sha256"] == whole.hexdigest()
    assert open_tensors(path)["large"].shape == (2100, 1001)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(LmbucketError, match="checksum"):
        open_tensors(path)
