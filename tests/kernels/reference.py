"""The kernels' mathematics in float64 NumPy, written the plain way."""

import math

import numpy as np


def losses(features, weight, bias, labels):
    logits = features.astype(float) @ weight.astype(float).T + bias
    logits -= logits.max(axis=1, keepdims=True)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels]


def rounded(array, precision):
    """In float64, after rounding to bfloat16's 8 significant bits if `precision` says so."""
    fractions, exponents = np.frexp(array.astype(float))
    bits = 8 if precision == "bf16" else 24
    return np.ldexp(np.rint(fractions * 2**bits), exponents - bits)


def _sigmoid(values):
    return 0.5 + np.tanh(values / 2) / 2


def cell_step(cell, i2h, h2h, h, c=None):
    if cell == "rnn":
        return [np.tanh(i2h + h2h)]
    if cell == "rnn_relu":
        return [np.maximum(i2h + h2h, 0)]
    if cell == "gru":
        (reset, update, _), new = np.split(_sigmoid(i2h + h2h), 3, 1), np.s_[:, -h.shape[1] :]
        return [(1 - update) * np.tanh(i2h[new] + reset * h2h[new]) + update * h]
    i, f, g, o = np.split(i2h + h2h, 4, 1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    return [_sigmoid(o) * np.tanh(c), c]


def recurrent(cell, inputs, places, weights, first):
    """Each token's h (and c). `places` are the tokens' rows and times."""
    weights = {name: np.asarray(array, float) for name, array in weights.items()}
    state = [np.array(array, float) for array in first]
    outputs = [np.zeros((len(inputs), array.shape[1])) for array in state]
    for time in range(places[1].max() + 1):
        tokens = places[1] == time
        rows = places[0][tokens]
        i2h = inputs[tokens] @ weights["i2h_weight"].T + weights["i2h_bias"]
        h2h = state[0][rows] @ weights["h2h_weight"].T + weights["h2h_bias"]
        after = cell_step(cell, i2h, h2h, *(array[rows] for array in state))
        if "h2r_weight" in weights:
            after[0] = after[0] @ weights["h2r_weight"].T
        for kept, listed, values in zip(state, outputs, after, strict=True):
            kept[rows] = listed[tokens] = values
    return outputs


def assert_gradients(function, arrays, gradients, rng, floor=1e-6):
    """Compare with central differences in float64, along random directions."""
    arrays = [array.astype(float) for array in arrays]
    for at, gradient in enumerate(gradients):
        for _ in range(2):
            step = rng.normal(size=gradient.shape) * 1e-6
            up, down = (
                function(*arrays[:at], arrays[at] + sign * step, *arrays[at + 1 :])
                for sign in (1, -1)
            )
            tolerance = (2e-4 * np.linalg.norm(gradient) + floor) * 1e-6
            assert abs((up - down) / 2 - (gradient * step).sum()) < tolerance, f"array {at}"


ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "approx_gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


class Functions:
    """Gluon's `F` for an activation's formula, in NumPy."""

    erf = staticmethod(np.vectorize(math.erf))
    relu = staticmethod(lambda x: np.maximum(x, 0))
    sigmoid = staticmethod(lambda x: (1 + np.tanh(x / 2)) / 2)
    tanh, exp, log, sqrt, abs = np.tanh, np.exp, np.log, np.sqrt, np.abs


def transformer(spec, flow, weights):
    """One sequence, without dropout. `weights` gives the arrays for a (name, layer)."""

    def dense(flow, weight, bias=0):
        return flow @ weight.astype(float).T + bias

    def norm(flow, gamma, beta=0, rms=spec.rms_norm):
        centred = flow if rms else flow - flow.mean(axis=-1, keepdims=True)
        squares = (centred**2).mean(axis=-1, keepdims=True)
        return centred / np.sqrt(squares + spec.epsilon) * gamma + beta

    def heads(flow, name, layer):
        count = spec.heads if name == "query" else spec.heads // spec.group
        split = np.stack(np.split(dense(flow, *weights((name, layer))), count, axis=1))
        if spec.qk_norm and name != "value":
            split = norm(split, *weights((f"{name}_norm", layer)), rms=True)
        if name != "value":  # as complex numbers
            pairs = len(spec.rotary_frequencies)
            angles = np.outer(np.arange(len(flow)), spec.rotary_frequencies)
            turned = split[..., :pairs] + 1j * split[..., pairs : 2 * pairs]
            turned *= spec.rotary_scale * np.exp(1j * angles)
            split = np.dstack([turned.real, turned.imag, split[..., 2 * pairs :]])
        return split.repeat(spec.heads // count, axis=0)

    def attend(flow, layer):
        queries, keys, values = (heads(flow, name, layer) for name in ("query", "key", "value"))
        shares = np.exp(queries @ keys.swapaxes(1, 2) / queries.shape[2] ** 0.5)
        shares = np.tril(shares) if spec.causal else shares
        return dense(
            np.hstack(shares / shares.sum(axis=2, keepdims=True) @ values),
            *weights(("attention_output", layer)),
        )

    def feed(flow, layer):
        activation, up = ACTIVATIONS[spec.activation], dense(flow, *weights(("up", layer)))
        if spec.gated:
            inner = activation(dense(flow, *weights(("gate", layer)))) * up
        else:
            inner = activation(up)
        return dense(inner, *weights(("down", layer)))

    flow = flow.astype(float)
    if not spec.norm_first:
        flow = norm(flow, *weights(("embedding_norm", None)))
    for layer in range(spec.layers):
        first = flow
        for branch, name in ((attend, "attention_norm"), (feed, "feed_forward_norm")):
            if spec.norm_first:
                source = first if spec.parallel_residual else flow
                flow = flow + branch(norm(source, *weights((name, layer))), layer)
            else:
                flow = norm(flow + branch(flow, layer), *weights((name, layer)))
    return norm(flow, *weights(("final_norm", None))) if spec.norm_first else flow
