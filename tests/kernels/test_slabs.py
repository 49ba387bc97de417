"""A weight that is packed straight from its file, a slab of rows at a time."""

import os
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from lmbucket import LmbucketError
from lmbucket.files.tensors import open_safetensors
from lmbucket.kernels.product import PackedMatrix, multiply
from tests.kernels.test_product import draw, packed_bytes


def stored(weight, folder):
    path = folder / "weights.safetensors"
    save_file({"before": draw(3, 5), "weight": weight, "zafter": draw(7)}, path)
    return open_safetensors(path)[0]["weight"]


def assert_packed_alike(actual, expected):
    depth, columns = expected.shape
    left, out = draw(9, depth), np.empty((9, columns), np.float32)
    assert multiply(left, actual, out.copy()).tobytes() == multiply(left, expected, out).tobytes()


@pytest.mark.parametrize("rows", [1, 1536, 3071, 3072, 3073, 3089, 4700])
def test_every_cut_gives_the_matrix_that_packing_it_whole_does(precision, rows, tmp_path):
    weight = draw(rows, 5)
    packed = PackedMatrix(precision).pack_weight(stored(weight, tmp_path))
    assert_packed_alike(packed, PackedMatrix(precision).pack(weight, transposed=True))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_every_type_of_file_is_read(variant, dtype, precision, tmp_path):
    weight = draw(3100, 6).astype(dtype)
    packed = PackedMatrix(precision).pack_weight(stored(weight, tmp_path))
    expected = PackedMatrix(precision).pack(weight.astype(np.float32), transposed=True)
    assert_packed_alike(packed, expected)


@pytest.mark.parametrize(("last", "share"), [(1, 0.5), (1 + 2**-10, 0.5), (1 + 2**-11, 1)])
def test_the_last_slab_has_a_say_in_the_format(variant, last, share, tmp_path):
    weight = np.ones((3200, 2), np.float32)
    weight[-1, -1] = last
    packed = PackedMatrix().pack_weight(stored(weight, tmp_path))
    assert packed_bytes(packed) == share * weight.nbytes
    assert_packed_alike(packed, PackedMatrix().pack(weight, transposed=True))


def test_the_weight_is_never_whole_in_memory(tmp_path):
    weight = draw(40_000, 64)
    source = stored(weight, tmp_path)
    tracemalloc.start()
    try:
        PackedMatrix("int8").pack_weight(source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * weight.nbytes  # the packed form, with room that is never touched, is 0.4


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_file_that_has_left_its_place_is_still_the_one_read(is_replaced, tmp_path):
    weight = draw(3100, 6)
    source = stored(weight, tmp_path)
    shutil.rmtree(tmp_path)
    if is_replaced:
        tmp_path.mkdir()
        stored(-weight, tmp_path)
    expected = PackedMatrix().pack(weight, transposed=True)
    assert_packed_alike(PackedMatrix().pack_weight(source), expected)


@pytest.mark.parametrize("kept_bytes", [0, 40_000, None])
def test_a_file_that_is_written_to_between_two_slabs_is_refused(kept_bytes, tmp_path):
    slabs = stored(draw(3100, 6), tmp_path).read_slabs([slice(0, 1536), slice(1536, 3100)])
    next(slabs)
    path = tmp_path / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    os.utime(path, ns=(0, 0))  # the clock may not have ticked
    with pytest.raises(LmbucketError, match=r"weights\.safetensors"):
        list(slabs)


@pytest.mark.parametrize("kind", ["text", "garbage of its size", "narrower", "renamed"])
def test_a_file_that_is_overwritten_and_given_its_old_time_is_refused(kind, tmp_path):
    source, path = stored(draw(3100, 6), tmp_path), tmp_path / "weights.safetensors"
    status, content = path.stat(), path.read_bytes()
    others = {
        "text": b"version 1",
        "garbage of its size": b"\xff" * len(content),
        "narrower": save({"weight": draw(3100, 2)}),
        "renamed": content.replace(b"weight", b"height"),
    }
    path.write_bytes(others[kind])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(LmbucketError, match=r"weights\.safetensors"):
        PackedMatrix().pack_weight(source)
