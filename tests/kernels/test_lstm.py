import numpy as np
import pytest

from lmbucket.kernels.lstm import PackedLstm, Packing
from tests.kernels import reference

CASES = [
    ([1], 1, 1),
    ([3, 0, 5, 1, 5], 4, 3),
    ([2, 6, 4, 4, 1, 3, 6], 5, 21),
    ([4, 3], 9, 40),
    ([2, 3, 1] * 19, 3, 9),  # more rows than the kernel takes at once
]


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize(("lengths", "width", "hidden"), CASES)
def test_matches_a_plain_lstm_and_its_finite_differences(variant, lengths, width, hidden, carried):
    rng = np.random.default_rng(hidden)

    def draw(*shape):
        return rng.normal(scale=0.5, size=shape).astype(np.float32)

    packing = Packing(np.array(lengths))
    inputs, pull = draw(sum(lengths), width), draw(sum(lengths), hidden)
    weights = [
        draw(4 * hidden, width),
        draw(4 * hidden, hidden),
        draw(4 * hidden),
        draw(4 * hidden),
    ]
    state = [draw(len(lengths), hidden) * carried for _ in "hc"]

    def plain(inputs, *weights):
        h, c = np.zeros((2, *pull.shape))
        for row in np.flatnonzero(lengths):
            own = packing.places[0] == row
            h[own], c[own] = reference.lstm(inputs[own], weights, state[0][row], state[1][row])
        return h, c

    layer = PackedLstm()
    found = layer.forward(packing, inputs, weights, state if carried else None)
    np.testing.assert_allclose(found, plain(inputs, *weights), atol=1e-5)
    gradients = [np.zeros_like(weight) for weight in weights]
    d_inputs = layer.backward(pull, gradients)
    reference.assert_gradients(
        lambda *arrays: (plain(*arrays)[0] * pull).sum(),
        [inputs, *weights],
        [d_inputs, *gradients],
        rng,
    )


def test_saturated_gates_stay_finite(variant):
    inputs = np.array([[1e6], [-1e6], [1e30]], np.float32)
    weights = [np.ones(shape, np.float32) for shape in ((8, 1), (8, 2), 8, 8)]
    found = PackedLstm().forward(Packing(np.array([3])), inputs, weights)
    np.testing.assert_allclose(found, reference.lstm(inputs, weights, [0, 0], 0), atol=1e-6)
