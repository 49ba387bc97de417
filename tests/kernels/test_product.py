import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from lmbucket.errors import LmbucketError
from lmbucket.kernels import native
from lmbucket.kernels.product import (
    JointLinear,
    Linear,
    PackedMatrix,
    multiply,
    multiply_transposed,
)
from lmbucket.kernels.recording import Recording
from tests.kernels.reference import rounded

# Rows, depth and columns: every ragged edge, several blocks each way, and packing around the cache.
SHAPES = [(1, 1, 1), (37, 9, 5), (5, 1, 37), (1, 33, 200), (61, 270, 531), (200, 1031, 65)]
SHAPES += [(1, 600, 1000), (2, 1100, 1000), *((rows, 17, 16 * rows + 3) for rows in range(2, 9))]


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def packed_bytes(matrix):
    return 4 * matrix.kernels.packed_size(matrix.address)


def assert_close(actual, expected, depth):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4e-7 * depth + 1e-6)


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_every_form_matches_float64(float_precision, rows, depth, columns):
    precision = float_precision
    left, right, start = draw(rows, depth), draw(depth, columns), draw(rows, columns)
    bias, scales = draw(columns), draw(depth)
    exact = rounded(left, precision) @ rounded(right, precision)
    packed = PackedMatrix(precision).pack(right)
    assert_close(multiply(left, packed, np.full_like(start, np.nan)), exact, depth)
    packed.pack(right.T.copy(), transposed=True)
    actual = multiply(left, packed, start.copy(), add=True, bias=bias, activation="tanh")
    assert_close(actual, np.tanh(start + exact + bias), depth)
    sums = np.ones(rows, np.float32)
    actual = multiply_transposed(
        left.T.copy(), packed, start.copy(), add=True, scales=scales, sums=sums
    )
    assert_close(
        actual, start + rounded(left * scales, precision) @ rounded(right, precision), depth
    )
    assert_close(sums, 1 + left.astype(float) @ scales, depth)


def test_rows_may_have_gaps_and_be_picked_by_id(float_precision):
    precision = float_precision
    wide, table, ids = draw(9, 40), draw(50, 7), np.arange(49, 10, -3, dtype=np.int32)
    out = np.zeros((9, 30), np.float32)
    multiply(wide[:, :13], PackedMatrix(precision).pack(table, ids=ids), out[:, :7])
    multiply(
        wide[:, :7], PackedMatrix(precision).pack(table, transposed=True, ids=ids), out[:, 8:21]
    )
    wide, picked = rounded(wide, precision), rounded(table[ids], precision)
    assert_close(out[:, :7], wide[:, :13] @ picked, 13)
    assert_close(out[:, 8:21], wide[:, :7] @ picked.T, 7)
    assert not out[:, 7].any() and not out[:, 21:].any()


def product_of(left, right, precision="float32"):
    out = np.empty((len(left), right.shape[1]), np.float32)
    return multiply(left, PackedMatrix(precision).pack(right), out)


def test_a_row_has_the_same_bits_alone_and_on_any_threads(precision, monkeypatch):
    left, right = draw(150, 700), draw(700, 400)
    whole = product_of(left, right, precision)
    for threads, rows in ((1, 150), (5, 150), (2, 1), (4, 11), (40, 33)):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert np.array_equal(product_of(left[-rows:], right, precision), whole[-rows:])


def test_a_weights_gradient_has_the_same_bits_on_many_threads(precision, monkeypatch):
    d_outputs, inputs = draw(300, 150), PackedMatrix(precision).pack(draw(300, 40))

    def gradients(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        d_weight, d_bias = np.ones((150, 40), np.float32), np.zeros(150, np.float32)
        return multiply_transposed(d_outputs, inputs, d_weight, add=True, sums=d_bias), d_bias

    np.testing.assert_equal(gradients(40), gradients(1))


@pytest.mark.parametrize("product", [multiply, multiply_transposed])
def test_equal_rows_give_equal_bits_wherever_they_stand(precision, product):
    right = PackedMatrix(precision).pack(draw(300, 20))
    for row in draw(16, 300):
        left = np.tile(row, (51, 1))
        factor = left if product is multiply else left.T.copy()
        out = product(factor, right, np.empty((51, 20), np.float32))
        assert (out == out[0]).all()


def test_a_layer_keeps_its_packing_until_it_is_given_weights_again(variant):
    weight, inputs, out = draw(5, 3), draw(2, 3), np.empty((2, 5), np.float32)
    layer = Linear().set_weights(weight)
    first = layer.forward(inputs, out).copy()
    weight *= 2
    assert np.array_equal(layer.forward(inputs, out), first)
    assert np.array_equal(layer.set_weights(weight).forward(inputs, out), 2 * first)


def test_the_threads_serve_several_callers_and_a_forked_child(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    lefts, right = [draw(20 + n, 200) for n in range(60)], draw(200, 400)
    expected = [product_of(left, right) for left in lefts]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(product_of, lefts, [right] * 60)), expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_equal(
            pool.apply_async(product_of, (lefts[0], right)).get(60), expected[0]
        )


def test_shapes_that_do_not_fit_never_reach_the_kernel():
    packed = PackedMatrix().pack(draw(3, 4))
    with pytest.raises(ValueError, match="cannot multiply"):
        multiply(draw(2, 4), packed, draw(2, 4))
    with pytest.raises(ValueError, match="needs 4 values"):
        multiply(draw(2, 3), packed, draw(2, 4), bias=draw(3))
    with pytest.raises(TypeError, match="dense float32 rows"):
        multiply(draw(3, 2).T, packed, draw(2, 4))


@pytest.mark.parametrize(("shape", "transposed"), [((0, 4), False), ((4, 0), True)])
def test_a_product_of_no_depth_is_refused(shape, transposed):
    with pytest.raises(ValueError, match="depth of at least 1"):
        PackedMatrix().pack(draw(*shape), transposed=transposed)


def test_an_activation_that_the_kernels_lack_names_the_remedy():
    with pytest.raises(LmbucketError, match=r"ACTIVATION_GELU_NEW.*make install"):
        Linear().set_weights(draw(4, 3)).forward(draw(2, 3), draw(2, 4), "gelu_new")


@pytest.mark.parametrize("activation", ["identity", "tanh"])
def test_slopes_are_refused_where_none_would_be_written(activation):
    with pytest.raises(ValueError, match="gives no slopes"):
        Linear().set_weights(draw(4, 3)).forward(draw(2, 3), draw(2, 4), activation, draw(2, 4))


def test_joint_layers_may_differ_in_width(variant):
    layers = [(draw(width, 5), draw(width)) for width in (7, 2, 3)]
    inputs, d_outputs = draw(4, 5), draw(4, 12)
    joint = JointLinear()
    joint.set_joint_weights(layers)
    expected = np.hstack([inputs @ weight.T + bias for weight, bias in layers])
    assert_close(joint.forward(inputs, np.empty_like(expected)), expected, 5)
    gradients = [(np.zeros_like(weight), np.zeros_like(bias)) for weight, bias in layers]
    joint.weight_gradients(inputs, d_outputs, gradients)
    d_weights, d_biases = zip(*gradients, strict=True)
    assert_close(np.vstack(d_weights), d_outputs.T @ inputs, 4)
    assert_close(np.hstack(d_biases), d_outputs.sum(axis=0), 4)


def test_a_recording_keeps_the_arrays_that_it_replays_on(variant):
    inputs, out, bias = draw(2, 3), draw(2, 4), draw(4)
    expected = 2 * inputs @ draw(4, 3).T + bias
    bias_reference, recording = weakref.ref(bias), Recording()
    with recording.capture():
        Linear().set_weights(draw(4, 3), bias).forward(inputs, out)
    del bias
    inputs *= 2
    recording.replay()
    assert_close(out, expected, 3)
    assert bias_reference() is not None
    del recording
    assert bias_reference() is None


def test_an_unknown_build_lists_the_choices(monkeypatch):
    monkeypatch.setenv("LMBUCKET_KERNELS", "avx3")
    with pytest.raises(LmbucketError, match="choose from: portable"):
        native.library()


@pytest.mark.parametrize("rows", [1, 17, 50, 100, 145])
def test_a_weight_that_is_kept_packed_alone_still_gives_its_rows(variant, rows):
    weight = np.random.default_rng(0).normal(size=(7, rows)).astype(np.float32).T
    layer, ids = Linear().set_weights(weight), np.arange(rows, dtype=np.int32)[::-1].copy()
    layer.drop_unpacked()
    assert not layer.weight.size
    np.testing.assert_array_equal(layer.rows(ids, np.empty((rows, 7), np.float32)), weight[ids])


def every_finite(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_comes_back_from_half_the_memory(variant, dtype):
    weight = every_finite(dtype).reshape(-1, 256)
    layer, ids = Linear().set_weights(weight), np.arange(len(weight), dtype=np.int32)
    layer.drop_unpacked()
    assert packed_bytes(layer.packed(transposed=True)) <= 0.52 * weight.nbytes
    assert layer.rows(ids, np.empty_like(weight)).tobytes() == weight.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 601, 420), (13, 37, 53), (2, 1, 1)])
def test_weights_kept_in_16_bits_give_float32s_own_bits(variant, dtype, rows, depth, columns):
    left, right = draw(rows, depth), draw(depth, columns).astype(dtype).astype(np.float32)
    expected = product_of(left, right)
    for weight in (right.T, right.T.copy()):
        packed = PackedMatrix().pack_weight(weight)
        assert multiply(left, packed, np.empty_like(expected)).tobytes() == expected.tobytes()
    assert depth == 1 or packed_bytes(packed) < 0.52 * packed_bytes(PackedMatrix().pack(right))


@pytest.mark.parametrize("misfit", [1 + 2**-11, 2**17 * (1 + 2**-10), 2**-25 * (1 + 2**-10)])
def test_one_value_that_needs_more_bits_keeps_a_matrix_whole(variant, misfit):
    weight = np.ones((21, 35), np.float32)
    weight[-1, -1] = misfit
    layer = Linear().set_weights(weight)
    layer.drop_unpacked()
    assert layer.rows(np.array([20], np.int32), np.empty((1, 35), np.float32))[0, -1] == misfit
