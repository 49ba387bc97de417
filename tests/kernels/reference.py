"""The kernels' mathematics in float64 NumPy, written the plain way."""

import numpy as np


def losses(features, weight, bias, labels):
    logits = features.astype(float) @ weight.astype(float).T + bias
    logits -= logits.max(axis=1, keepdims=True)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels]


def lstm(inputs, weights, h, c):
    """One row: its (time, width) inputs to each step's h and c."""
    i2h, h2h, i2h_bias, h2h_bias = (np.asarray(each, float) for each in weights)
    hs, cs = [], []
    for x in inputs:
        i, f, g, o = np.split(i2h @ x + h2h @ h + i2h_bias + h2h_bias, 4)
        i, f, o = (0.5 + np.tanh(gate / 2) / 2 for gate in (i, f, o))
        c = f * c + i * np.tanh(g)
        h = o * np.tanh(c)
        hs.append(h)
        cs.append(c)
    return np.array(hs), np.array(cs)


def assert_gradients(function, arrays, gradients, rng):
    """Compare with central differences in float64, along random directions."""
    arrays = [array.astype(float) for array in arrays]
    for at, gradient in enumerate(gradients):
        for _ in range(2):
            step = rng.normal(size=gradient.shape) * 1e-6
            up, down = (
                function(*arrays[:at], arrays[at] + sign * step, *arrays[at + 1 :])
                for sign in (1, -1)
            )
            tolerance = 2e-4 * np.linalg.norm(gradient) * 1e-6 + 1e-12
            assert abs((up - down) / 2 - (gradient * step).sum()) < tolerance, f"array {at}"
