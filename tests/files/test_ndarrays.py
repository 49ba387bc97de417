import struct

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.ndarrays import read_ndarrays

TABLE = np.array([[0, 0, 0], [1, 2, 3], [0, 0, 0], [4, 5, 6]], np.float32)


@pytest.fixture
def saved(tmp_path):
    arrays = {kind: mx.nd.array(TABLE, dtype=kind) for kind in ("float32", "float16", "int64")}
    arrays["rows"] = mx.nd.array(TABLE).tostype("row_sparse")
    mx.nd.waitall()  # or MXNet may write the number of rows before it has counted them
    mx.nd.save(str(tmp_path / "a.params"), arrays)
    return tmp_path / "a.params"


def assert_as_mxnet_reads(path):
    ours, theirs = read_ndarrays(path), mx.nd.load(str(path))
    assert list(ours) == list(theirs)
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array.asnumpy())
        assert ours[name].dtype == array.dtype


def test_dense_and_sparse_arrays_are_read_as_mxnet_does(saved):
    assert_as_mxnet_reads(saved)


def test_a_file_from_numpy_mode_is_read(tmp_path):
    with mx.np_shape():
        mx.nd.save(str(tmp_path / "a.params"), {"table": mx.nd.array(TABLE)})
        assert_as_mxnet_reads(tmp_path / "a.params")


@pytest.mark.parametrize(
    "shape", [struct.pack("<3I", 2, 4, 3), struct.pack("<2I2q", 0xF993FAC8, 2, 4, 3)]
)
def test_the_layouts_before_mxnet_1_are_read(shape, tmp_path):
    array = shape + struct.pack("<3i", 1, 0, 0) + TABLE.tobytes()
    content = struct.pack("<3Q", 0x112, 0, 1) + array + struct.pack("<2Q", 1, 5) + b"table"
    (tmp_path / "a.params").write_bytes(content)
    assert_as_mxnet_reads(tmp_path / "a.params")


def test_no_damaged_byte_and_no_cut_gives_anything_but_arrays_or_our_error(saved):
    content, refused = saved.read_bytes(), []
    for at in range(len(content)):
        saved.write_bytes(content[:at])
        with pytest.raises(LmbucketError, match="damaged"):
            read_ndarrays(saved)
        saved.write_bytes(content[:at] + b"\xff" + content[at + 1 :])
        try:
            read_ndarrays(saved)
        except LmbucketError:
            refused.append(at)
    assert set(range(16, 24)) <= set(refused)  # the number of arrays
