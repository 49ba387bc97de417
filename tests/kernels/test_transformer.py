from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from lmbucket.kernels.attention import Attention, AttentionLayout, starts_of
from lmbucket.kernels.native import Workspace
from lmbucket.kernels.product import Linear, PackedMatrix
from lmbucket.kernels.recording import Recording
from lmbucket.models.transformer.activations import ACTIVATIONS
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.packed import PackedTransformer
from lmbucket.models.transformer.spec import TransformerSpec
from tests.kernels import reference

BERT = TransformerSpec(layers=2, width=0, inner_width=0, heads=2, activation="gelu", epsilon=1e-5)
GPT = replace(BERT, activation="approx_gelu", causal=True, norm_first=True)
LLAMA = replace(GPT, heads=6, group=3, head_dim=4, rms_norm=True, gated=True, activation="silu")
LLAMA = replace(LLAMA, rotary_frequencies=(1.0, 0.125), rotary_scale=1.25)
# More pairs than any vector has lanes, and features that do not turn.
QWEN = replace(LLAMA, heads=2, group=2, head_dim=37, qk_norm=True)
QWEN = replace(QWEN, rotary_frequencies=tuple(0.5 ** np.arange(17)))
NEOX = replace(GPT, parallel_residual=True, rotary_frequencies=(0.5,))
SPECS = [BERT, GPT, replace(BERT, causal=True, heads=1), replace(GPT, causal=False, layers=1)]
SPECS += [LLAMA, QWEN, NEOX]
# Lengths, units, and the tokens that are read.
CASES = [
    ([1], 4, None),
    ([3, 1, 18, 5], 6, [0, 2, 9, 21]),  # two sequences are not read at all
    ([7, 2], 70, None),
    ([101, 4], 10, None),  # several blocks of queries
    ([101, 4], 10, list(range(1, 105, 2))),
]


def has_bias(spec, name):
    """Beside RMSNorm, only some projections have one."""
    return not spec.rms_norm or name == "value"


def draw_arrays(spec, units, rng):
    """Each part's arrays, in one flat list."""
    spec, inner = replace(spec, width=units), units + 3
    shapes = {"query": (spec.query_width, units), "attention_output": (units, spec.query_width)}
    shapes |= dict.fromkeys(("key", "value"), (spec.key_width, units))
    shapes |= {"gate": (inner, units), "up": (inner, units), "down": (units, inner)}
    arrays = []
    for name, _ in spec.parts():
        if name in shapes:
            weight = rng.normal(0, shapes[name][1] ** -0.5, shapes[name])
        else:
            weight = rng.normal(1, 0.3, spec.head_width if name in spec.head_norms else units)
        arrays.append(weight.astype(np.float32))
        if has_bias(spec, name):
            arrays.append(rng.normal(0, 0.3, len(weight)).astype(np.float32))
    return arrays


def by_part(spec, arrays):
    rest = iter(arrays)
    return {
        part: [next(rest) for _ in range(1 + has_bias(spec, part.name))] for part in spec.parts()
    }.get


def problem(spec, lengths, units, precision="float32", scratch=None):
    rng = np.random.default_rng(units)
    arrays = draw_arrays(spec, units, rng)
    stack = PackedTransformer(replace(spec, width=units), precision, scratch)
    stack.set_weights(by_part(spec, arrays))
    return stack, arrays, rng.normal(size=(sum(lengths), units)).astype(np.float32), rng


def plain(spec, lengths, embedded, arrays):
    sequences = np.split(embedded, np.cumsum(lengths)[:-1])
    weights = by_part(spec, arrays)
    return np.vstack([reference.transformer(spec, sequence, weights) for sequence in sequences])


def gradients_of(spec, stack, arrays, pull):
    gradients = [np.zeros_like(array) for array in arrays]
    return [stack.backward(pull, by_part(spec, gradients)).copy(), *gradients]


@pytest.mark.parametrize(("lengths", "units", "read"), CASES)
@pytest.mark.parametrize("spec", SPECS)
def test_matches_plain_layers_and_their_finite_differences(variant, spec, lengths, units, read):
    stack, arrays, embedded, rng = problem(spec, lengths, units, scratch=PackedMatrix())
    given = np.array(lengths), read and np.array(read)

    def expected(embedded, *arrays):
        return plain(spec, lengths, embedded, arrays)[read or slice(None)]

    scored = stack.forward(embedded.copy(), *given).copy()
    np.testing.assert_allclose(scored, expected(embedded, *arrays), atol=3e-5)
    np.testing.assert_array_equal(stack.forward(embedded.copy(), *given, seed=0), scored)
    pull = rng.normal(size=scored.shape).astype(np.float32)
    reference.assert_gradients(
        lambda *own: (expected(*own) * pull).sum(),
        [embedded, *arrays],
        gradients_of(spec, stack, arrays, pull),
        rng,
        floor=1e-4,  # the keys' biases have no gradient, but for rounding
    )


@pytest.mark.parametrize("rates", [(0.3, 0), (0, 0.3)])
@pytest.mark.parametrize("spec", [BERT, GPT, LLAMA, NEOX])
def test_the_backward_pass_drops_what_the_forward_one_did(variant, spec, rates):
    lengths, read = np.array([60, 5]), np.arange(0, 65, 3)
    spec = replace(spec, dropout=rates[0], embedding_dropout=rates[0], attention_dropout=rates[1])
    stack, arrays, embedded, rng = problem(spec, lengths, 12)
    pull = rng.normal(size=(len(read), 12)).astype(np.float32)

    def loss(embedded, *arrays, seed=7):
        stack.set_weights(by_part(spec, arrays))
        features = stack.forward(embedded.copy(), lengths, read, seed)
        return (features * pull).sum(dtype=float)

    assert loss(embedded, *arrays, seed=70) != loss(embedded, *arrays) == loss(embedded, *arrays)
    point, gradients = [embedded, *arrays], gradients_of(spec, stack, arrays, pull)
    for number, gradient in enumerate(gradients):
        if (norm := np.linalg.norm(gradient)) > 0.01:  # the keys' biases have none
            ends = [list(point), list(point)]
            for end, step in zip(ends, (0.01, -0.01), strict=True):
                end[number] = point[number] + step / norm * gradient
            assert (loss(*ends[0]) - loss(*ends[1])) / 0.02 == pytest.approx(norm, 0.01, 0.005)


def test_attention_drops_each_weight_on_its_own(variant):
    lengths, zeros = np.array([64, 64]), np.zeros((128, 128), np.float32)
    values = np.tile(np.eye(64, dtype=np.float32), (2, 2))  # so that the output is the weights
    inputs, reach = (zeros, zeros, values), AttentionLayout(lengths, lengths)
    weights = Attention(2, Workspace()).forward(inputs, reach, zeros.copy(), 0.25, 1) * 64
    assert np.unique(weights) == pytest.approx([0, 4 / 3])
    assert weights.mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(weights.reshape(-1, 64), axis=0)) == 256


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_their_slopes_hold_far_into_the_tails(variant, activation):
    """The C function against the formula that the Gluon and ONNX forms follow from."""
    points = np.append(np.linspace(-8, 8, 70), [-1e4, 1e4]).astype(np.float32).reshape(-1, 3)
    out, slopes = points * 0, points * 0
    function = partial(ACTIVATIONS[activation].formula, reference.Functions)
    Linear().set_weights(np.eye(3, dtype=np.float32)).forward(points, out, activation, slopes)
    exact = points.astype(float)
    np.testing.assert_allclose(out, function(exact), 1e-6, 1e-6)
    expected = (function(exact + 1e-5) - function(exact - 1e-5)) / 2e-5
    np.testing.assert_allclose(slopes, expected, atol=3e-6)


@pytest.mark.parametrize("spec", [GPT, LLAMA, NEOX])
def test_kept_keys_continue_a_sequence_and_may_be_shared(variant, spec):
    stack, arrays, embedded, _ = problem(spec, [63], 8)
    tables = [np.full((70, 16), np.nan, np.float32) for _ in range(spec.layers)]
    rows = np.random.default_rng(0).permutation(70)
    start, one, other = np.arange(58), np.arange(58, 62), np.array([62])

    def feed(*sequences):
        new = np.concatenate([own for _, own in sequences])
        seen = [np.concatenate(own).astype(int) for own in sequences]
        cache = KVView(
            tables, rows[new], np.array(list(map(len, seen))), rows[np.concatenate(seen)]
        )
        lengths = np.array([len(own) for _, own in sequences])
        return stack.forward(embedded[new], lengths, starts_of(lengths)[1:] - 1, cache=cache)

    feed(([], start))
    wholes = [embedded[np.append(start, own)] for own in (one, other)]
    expected = [plain(spec, [len(whole)], whole, arrays)[-1] for whole in wholes]
    np.testing.assert_allclose(feed((start, one), (start, other)), expected, atol=3e-5)


@pytest.mark.parametrize("spec", [GPT, replace(LLAMA, qk_norm=True)])
def test_replayed_steps_give_the_bits_of_plain_ones(variant, spec, monkeypatch):
    """Through all that ends a recording: more keys than it has room for, new tables, another
    number of sequences, a longer pass between two steps, and new weights."""
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replays.append(replay(self)))

    def features(replayed):
        stack, arrays, embedded, rng = problem(spec, [300], 8)
        tables = [np.full((300, 16), np.nan, np.float32) for _ in range(spec.layers)]
        free, histories, steps = iter(rng.permutation(300)), [[], [], []], []
        for step in range(100):
            if step == 70:
                tables = [table.copy() for table in tables]
            if step == 76:
                histories.pop(0)
            if step == 82:
                stack.forward(embedded.copy(), np.array([300]))
            if step == 88:
                stack.set_weights(by_part(spec, [array * 2 for array in arrays]))
            if step == 94:
                histories[0] = histories[1][:-3]  # as a beam's rows do
            new = np.array([next(free) for _ in histories])
            histories = [[*history, row] for history, row in zip(histories, new, strict=True)]
            cache = KVView(
                tables, new, np.array(list(map(len, histories))), np.concatenate(histories)
            )
            read = None if replayed else np.arange(len(new))
            steps.append(
                stack.forward(embedded[new], np.ones(len(new), int), read, cache=cache).copy()
            )
        return np.concatenate(steps)

    expected = features(replayed=False)
    assert not replays and np.isfinite(expected).all()
    np.testing.assert_array_equal(features(replayed=True), expected)
    assert len(replays) == 100 - 6


def learnt(spec, precision, lengths=(70, 30, 9, 55) * 2):
    spec = replace(spec, dropout=0.1, embedding_dropout=0.1, attention_dropout=0.1)
    stack, arrays, embedded, _ = problem(spec, lengths, 64, precision)
    features = stack.forward(embedded.copy(), np.array(lengths), seed=3).copy()
    return np.concatenate(
        [own.ravel() for own in [features, *gradients_of(spec, stack, arrays, embedded)]]
    )


@pytest.mark.parametrize("spec", [BERT, replace(LLAMA, qk_norm=True, head_dim=16)])
def test_the_number_of_threads_changes_no_bit(variant, spec, precision, monkeypatch):
    several = learnt(spec, precision)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(learnt(spec, precision), several)
    if precision != "float32":
        exact, most = learnt(spec, "float32"), {"bf16": 2e-2, "int16": 1e-3}[precision]
        assert most / 200 < np.linalg.norm(several - exact) / np.linalg.norm(exact) < most


@pytest.mark.parametrize(
    "arguments", [([2], [0]), ([2], [3], [1, 4]), ([2], [3], [0, 1]), ([1], [2], None, [0, -1])]
)
def test_a_reach_outside_the_keys_is_refused(arguments):
    with pytest.raises(ValueError, match="each"):
        AttentionLayout(*(own and np.array(own) for own in arguments))


@pytest.mark.parametrize("length", [1, 5, 19, 70])
def test_a_mask_hides_keys_and_scales_weights_as_gluonnlps_does(variant, length):
    rng = np.random.default_rng(length)
    mask = rng.choice([0, 0, 0.5, 1], (length, length)).astype(np.float32)
    mask[length // 2 :: 7] = 0  # these queries see nothing
    *inputs, pull = rng.normal(size=(4, length, 6)).astype(np.float32)

    def plain(queries, keys, values):
        exponentials = np.exp(np.where(mask, queries @ keys.T / 6**0.5, -300))
        return (exponentials / exponentials.sum(1, keepdims=True) * mask) @ values

    attention, counts = Attention(1, Workspace()), np.array([length])
    out = attention.forward(inputs, AttentionLayout(counts, counts, mask=mask), pull * np.nan)
    np.testing.assert_allclose(out, plain(*np.array(inputs, float)), atol=1e-5)
    gradients = [array * np.nan for array in inputs]
    attention.backward(pull, gradients)
    reference.assert_gradients(
        lambda *own: (plain(*own) * pull).sum(), inputs, gradients, rng, floor=1e-4
    )
