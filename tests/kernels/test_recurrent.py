import numpy as np
import pytest

from lmbucket.kernels.gates import Gates
from lmbucket.kernels.recurrent import GATES, PackedRecurrent
from lmbucket.kernels.rows import drop_out
from lmbucket.kernels.token_layout import TokenLayout
from tests.kernels import reference

CASES = [
    ([1], 1, 1),
    ([3, 0, 5, 1, 5], 4, 3),
    ([2, 6, 4, 4, 1, 3, 6], 5, 21),
    ([3, 2], 9, 170),  # threads share each step
    ([2, 3, 1] * 9 + [7], 3, 9),  # threads take rows of their own
]
KINDS = ["lstm", "gru", "rnn", "rnn_relu", "projected"]


def problem(kind, lengths, below, hidden, carried):
    rng, cell = np.random.default_rng(hidden), kind.replace("projected", "lstm")
    width, gates = hidden // 2 + 1 if kind == "projected" else hidden, GATES[cell] * hidden

    def draw(*shape):
        return rng.normal(scale=min(0.5, 2 * hidden**-0.5), size=shape).astype(np.float32)

    weights = {"i2h_weight": draw(gates, below), "h2h_weight": draw(gates, width)}
    weights |= {"i2h_bias": draw(gates), "h2h_bias": draw(gates)}
    if kind == "projected":
        weights["h2r_weight"] = draw(width, hidden)
    state = [draw(len(lengths), size) * carried for size in (width, hidden)]
    if cell != "lstm":
        del state[1]
    return cell, weights, state, draw(sum(lengths), below), draw(sum(lengths), width)


@pytest.mark.parametrize(("carried", "weight_drop"), [(False, 0), (True, 0.3)])
@pytest.mark.parametrize(("lengths", "below", "hidden"), CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_a_plain_layer_and_its_finite_differences(
    variant, kind, lengths, below, hidden, carried, weight_drop
):
    cell, weights, state, inputs, pull = problem(kind, lengths, below, hidden, carried)
    layout = TokenLayout(np.array(lengths))
    mask = drop_out(np.ones_like(weights["h2h_weight"]), weight_drop, 5)

    def plain(inputs, *arrays):
        named = dict(zip(weights, arrays, strict=True))
        named["h2h_weight"] = named["h2h_weight"] * mask
        return reference.recurrent(cell, inputs, layout.places, named, state)

    layer = PackedRecurrent(cell).set_weights(weights)
    outputs = layer.forward(layout, inputs, state if carried else None, weight_drop, 5)
    for ours, expected in zip(outputs, plain(inputs, *weights.values()), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    gradients = {name: np.zeros_like(weight) for name, weight in weights.items()}
    d_inputs = layer.backward(pull.copy(), gradients)
    reference.assert_gradients(
        lambda *arrays: (plain(*arrays)[0] * pull).sum(),
        [inputs, *weights.values()],
        [d_inputs, *gradients.values()],
        np.random.default_rng(0),
    )


@pytest.mark.parametrize(("lengths", "below", "hidden"), CASES[1::3])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_pass_from_the_last_states_to_the_first(variant, kind, lengths, below, hidden):
    cell, weights, state, inputs, pull = problem(kind, lengths, below, hidden, True)
    layout, d_last = TokenLayout(np.array(lengths)), [np.flip(array).copy() for array in state]

    def plain(inputs, *first):
        outputs, last = reference.recurrent(cell, inputs, layout.places, weights, first), []
        for before, values in zip(first, outputs, strict=True):
            last.append(before.copy())
            last[-1][layout.order] = values[layout.last_tokens]
        return sum((a * b).sum() for a, b in zip([outputs[0], *last], [pull, *d_last], strict=True))

    layer, d_states = PackedRecurrent(cell).set_weights(weights), [array.copy() for array in d_last]
    layer.forward(layout, inputs, state)
    gradients = {name: np.zeros_like(weight) for name, weight in weights.items()}
    d_arrays = [layer.backward(pull.copy(), gradients, d_states), *d_states]
    reference.assert_gradients(plain, [inputs, *state], d_arrays, np.random.default_rng(0))


@pytest.mark.parametrize("kind", KINDS)
def test_threads_change_no_bit_and_rounding_changes_little(precision, kind, monkeypatch):
    lengths = [5, 4, 2] * 7
    cell, weights, state, inputs, pull = problem(kind, lengths, 30, 150, True)

    def results(precision, threads):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        layer = PackedRecurrent(cell, precision).set_weights(weights)
        gradients = {name: np.zeros_like(weight) for name, weight in weights.items()}
        outputs = layer.forward(TokenLayout(np.array(lengths)), inputs, state)
        return [*outputs, layer.backward(pull.copy(), gradients), *gradients.values()]

    alone = results(precision, 1)
    np.testing.assert_equal([results(precision, 2), results(precision, 4)], [alone, alone])
    if precision != "float32":
        share = {"bf16": 0.03, "int16": 1e-3}[precision]
        if kind == "rnn_relu":  # rounding may turn a unit on or off
            share = 0.1
        for rounded, exact in zip(alone, results("float32", 1), strict=True):
            assert 0 < np.linalg.norm(rounded - exact) < share * np.linalg.norm(exact)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_saturated_gates_stay_finite(variant, cell):
    _, weights, state, _, _ = problem(cell, [3], 1, 2, False)
    inputs, layout = np.array([[1e6], [-1e6], [1e30]], np.float32), TokenLayout(np.array([3]))
    outputs = PackedRecurrent(cell).set_weights(weights).forward(layout, inputs)
    expected = reference.recurrent(cell, inputs, layout.places, weights, state)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)


@pytest.mark.parametrize(("rows", "hidden"), [(1, 1), (3, 21), (40, 170)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_one_steps_gates_match_a_plain_cell_and_its_finite_differences(variant, cell, rows, hidden):
    rng = np.random.default_rng(hidden)
    count = 2 if cell == "lstm" else 1
    states, pulls = rng.normal(size=(2, count, rows, hidden)).astype(np.float32)
    i2h, h2h = rng.normal(size=(2, rows, GATES[cell] * hidden)).astype(np.float32)

    def plain(*arrays):
        *states, i2h, h2h = arrays
        return np.array(reference.cell_step(cell, i2h, h2h, *states))

    gates = Gates(cell, states, i2h, h2h)
    arrays = [*states, i2h, h2h]
    np.testing.assert_allclose(gates.states, plain(*arrays), atol=1e-5)
    gradients = [0 * states[0] if own is None else own for own in gates.backward(pulls)]
    reference.assert_gradients(lambda *own: (plain(*own) * pulls).sum(), arrays, gradients, rng)
