"""Our own blocks on symbols, against the same blocks on arrays."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights
from tests.inference.models import random_model

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type")
KINDS = ["lstm", "projected", "gru", "awd", "big_rnn", "gpt", "llama"]
RNG = np.random.default_rng(0)
IDS = mx.nd.array(RNG.integers(10, size=(5, 3)))
SENTENCES = [RNG.integers(1, 10, length).tolist() for length in (3, 4, 5, 5, 2, 4, 3, 5)]


def as_graph(block, states):
    inputs = [mx.sym.var(f"input{number}") for number in range(1 + states)]
    logits, after = block(inputs[0], inputs[1:])
    return mx.gluon.SymbolBlock(mx.sym.Group([logits, *after]), inputs, block.collect_params())


@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_block_gives_the_logits_and_states_of_arrays(kind, with_states):
    block = random_model(kind).block
    states = block(IDS[:2])[1] if with_states else []
    logits, after = block(IDS, states)
    outputs = as_graph(block, len(states))(IDS, *states)
    for output, expected in zip(outputs, [logits, *after], strict=True):
        np.testing.assert_allclose(output.asnumpy(), expected.asnumpy(), atol=1e-5)


def test_awd_drops_words_in_training_whatever_mode_it_was_traced_in():
    rates = {"dropout": 0.0, "weight_drop": 0.0, "drop_h": 0.0, "drop_i": 0.0, "drop_e": 0.9}
    graph = as_graph(random_model("awd", **rates).block, 0)
    with mx.autograd.train_mode():
        dropped = graph(IDS)[0].asnumpy()
    assert not np.allclose(dropped, graph(IDS)[0].asnumpy())


def test_kept_keys_count_against_gpts_positions():
    block = random_model("gpt").block
    states = block(mx.nd.ones((20, 3)))[1]
    with pytest.raises(mx.MXNetError, match="24_positions"):
        as_graph(block, len(states))(IDS, *states)[0].wait_to_read()


def test_bert_refuses_arrays_past_its_positions():
    ids = mx.nd.ones((1, 25))
    with pytest.raises(LmbucketError, match="24 positions"):
        random_model("bert").block(ids, ids, mx.nd.array([25]))


@pytest.mark.parametrize(
    ("kind", "with_states"),
    [*((kind, False) for kind in KINDS), *((kind, True) for kind in ("lstm", "awd", "big_rnn"))],
)
def test_the_module_trains_them_on_the_kernels_as_on_arrays(kind, with_states):
    def trained(**options):
        block = random_model(kind, dropout=0.0).block
        states = [(f"state{n}", (4, width)) for n, width in enumerate(block.state_widths)]
        data = BucketSentenceIter.from_sentences(
            SENTENCES, 4, buckets=[5], layout="TN", init_states=states if with_states else []
        )
        module = BucketingModule(block, **options)
        module.fit(data, optimizer="sgd", optimizer_params={"learning_rate": 0.5})
        return {swap.operator for swap in module.swaps if swap.swapped}, get_weights(block)

    swapped, weights = trained(kernels=True)
    assert swapped == {
        "Embedding",
        "Transformer" if kind in ("gpt", "llama") else "RNN",
        "FullyConnected",
    }
    for name, expected in trained(kernels=False, hybridize=False)[1].items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-4, err_msg=name)
