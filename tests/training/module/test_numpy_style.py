"""After `npx.set_np()`, a block in that style trains as its classic twin does."""

import numpy as np
import pytest

from lmbucket import BucketingModule, WindowIter, get_model, load_model
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights, set_weights
from tests.training.module.blocks import nn, rnn
from tests.training.module.test_kept_fit import SAMPLE, WORDS, Stop, text

pytestmark = pytest.mark.usefixtures("no_report")
SGD = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 0.5, "momentum": 0.5}, "clip": 1}


@pytest.fixture(autouse=True)
def classic_mode_afterwards():
    yield
    mx.npx.reset_np()


class Residual(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(WORDS, 8), rnn.LSTM(8, input_size=8)
        self.decoder = nn.Dense(WORDS, flatten=False, in_units=8)

    def hybrid_forward(self, F, ids):
        flow, functions = self.embedding(ids), F.np if mx.util.is_np_array() else F
        return self.decoder(self.rnn(flow) + 0.5 * functions.tanh(flow))


class Textbook(mx.gluon.Block):
    """On arrays alone, with one-hot inputs and a `begin_state`."""

    def __init__(self):
        super().__init__()
        self.rnn, self.dense = rnn.GRU(8, input_size=WORDS), nn.Dense(WORDS, in_units=8)

    def forward(self, ids, state):
        one_hot = mx.npx.one_hot if mx.util.is_np_array() else mx.nd.one_hot
        flow, state = self.rnn(one_hot(ids, WORDS), state)
        return self.dense(flow.reshape(-1, flow.shape[-1])), state

    def begin_state(self, *arguments, **keywords):
        return self.rnn.begin_state(*arguments, **keywords)


CASES = {
    "kernels": (Residual, text, {}),
    "stock": (Residual, text, {"kernels": False, "ctx": "cpu:0,cpu:1"}),
    "a loss": (Residual, text, {"loss": lambda: mx.gluon.loss.SoftmaxCELoss(weight=2)}),
    "arrays": (Textbook, lambda: WindowIter.from_corpus(SAMPLE, 4, 9), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_resumes_and_predicts_as_in_classic_mode(name, tmp_path):
    make_block, make_data, options = CASES[name]

    def fit(stop=None, **kept):
        loss = options.get("loss", lambda: None)()
        module = BucketingModule(make_block(), **options | {"loss": loss})
        module.block.initialize()
        set_weights(module.block, first_weights, "the test")

        def callback(_):
            if module.steps == stop:
                raise Stop

        metric = "acc" if name == "stock" else None
        module.fit(
            make_data(), make_data(), eval_metric=metric, batch_end_callback=callback, **SGD, **kept
        )
        return module

    twin = make_block()
    twin.initialize(mx.init.Normal(0.5))
    first_weights = get_weights(twin)
    classic = fit()
    expected = classic.predict(make_data())[0].asnumpy()
    mx.npx.set_np()
    with pytest.raises(Stop):
        fit(stop=3, out=tmp_path, checkpoint_every=1)
    module = fit(out=tmp_path)
    assert module.history[0] == pytest.approx(classic.history[0], rel=1e-4)
    if name != "arrays":  # a call on mx.np arrays is not recorded
        assert [swap.swapped for swap in module.swaps] == [swap.swapped for swap in classic.swaps]
    logits = module.predict(make_data())[0]
    assert isinstance(logits, mx.np.ndarray)
    np.testing.assert_allclose(logits.asnumpy(), expected, atol=1e-3)
    make_block().load_parameters(str(tmp_path / "block.params"))
    for _ in range(2) if make_block is Residual else ():
        found = load_model(tmp_path).evaluate(SAMPLE)["nll"]
        assert found == pytest.approx(module.history[0]["valid_nll"], rel=1e-4)
        mx.npx.reset_np()


def test_a_gluon_loader_and_a_block_of_the_zoo_work_too():
    mx.npx.set_np()
    ids = mx.np.array(np.random.default_rng(0).integers(1, 9, (12, 5)))
    loader = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(ids, ids[:, 0] % 2), 4, True)
    block = nn.Sequential()
    block.add(nn.Embedding(9, 4), nn.Dense(2))
    history = BucketingModule(block).fit(
        loader, num_epoch=9, optimizer_params={"learning_rate": 0.1}
    )
    assert history[-1]["nll"] < 0.2 * history[0]["nll"]

    data = text()
    block = get_model("standard_lstm_lm_200", vocab=data.tokenizer.vocabulary, pretrained=False)[0]
    module = BucketingModule(block)
    first, second = module.fit(data, num_epoch=2, optimizer="adamw")
    assert second["nll"] < first["nll"] and all(swap.swapped for swap in module.swaps)
