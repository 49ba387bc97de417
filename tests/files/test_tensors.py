import numpy as np
from safetensors.numpy import load_file

from lmbucket.files.tensors import read_tensors, write_tensors

ARRAYS = {"größe": np.arange(6, dtype=np.float32).reshape(2, 3), "steps": np.array([7])}


def test_equal_arrays_make_equal_files(tmp_path):
    path, contents = tmp_path / "a.safetensors", set()
    for _ in range(20):
        write_tensors(path, ARRAYS, '{"name": "é"}')
        contents.add(path.read_bytes())
    assert len(contents) == 1
    np.testing.assert_equal(load_file(path), ARRAYS)
    np.testing.assert_equal(read_tensors(path), (ARRAYS, '{"name": "é"}'))
