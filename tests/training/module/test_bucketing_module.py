import numpy as np
import pytest

from lmbucket import Vocabulary, word_tokenizer
from lmbucket.backend import mx
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.iterators.bucket_iter import BucketSentenceIter
from lmbucket.iterators.dummy import DummyIter
from lmbucket.iterators.language_iter import WindowIter
from lmbucket.models.weights import get_weights
from lmbucket.training.module.bucketing_module import BucketingModule
from tests.training.module.blocks import Unrolled

nn, rnn = mx.gluon.nn, mx.gluon.rnn
from_sentences = BucketSentenceIter.from_sentences
SEVEN = [list(np.random.default_rng(n).integers(1, 10, n)) for n in (2, 3, 3, 5, 8, 9, 12)]
SGD = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 0.5}}


class Model(mx.gluon.HybridBlock):
    def __init__(self, layout="TN", outputs=10, dropout=0.0):
        super().__init__()
        with self.name_scope():
            self.embedding, self.dropout = nn.Embedding(10, 8), nn.Dropout(dropout)
            self.lstm = rnn.LSTM(8, layout=layout + "C")
            self.decoder = nn.Dense(outputs, flatten=False)

    def hybrid_forward(self, F, ids, *states):
        flow = self.dropout(self.embedding(ids))
        if not states:
            return self.decoder(self.lstm(flow))
        flow, states = self.lstm(flow, list(states))
        return self.decoder(flow), states


def started(**options):
    block = Model(**options)
    mx.random.seed(0)
    block.initialize(mx.init.Normal(0.7))
    block(mx.nd.ones((1, 1)))
    return block


def nll_alone(block, sentence):
    chances = block(mx.nd.array(sentence[:-1]).reshape((-1, 1))).softmax().asnumpy()[:, 0]
    return -np.log(chances[np.arange(len(chances)), sentence[1:]]).sum()


def assert_same_weights(one, other):
    for name, weights in get_weights(one).items():
        np.testing.assert_allclose(weights, get_weights(other)[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("block", "options"),
    [
        (Model, {}),
        (lambda: Model("NT"), {"layout": "NT"}),
        (Unrolled, {"init_states": [("h", (4, 8))]}),
    ],
)
def test_a_users_block_learns(block, options):
    data = from_sentences([range(1, n) for n in (3, 4, 6, 9, 10)] * 4, 4, [3, 9], **options)
    history = BucketingModule(block()).fit(
        data, data, num_epoch=5, optimizer_params={"learning_rate": 0.1}, clip=1
    )
    assert [epoch["tokens"] for epoch in history] == [88] * 5
    assert history[0]["perplexity"] > 3 and history[-1]["valid_perplexity"] < 1.2


@pytest.mark.parametrize(
    ("batch_size", "buckets", "ctx"),
    [(1, None, "cpu:0,cpu:1"), (4, [4, 12, 20], "cpu:1"), (64, [15], "cpu:0,cpu:1,cpu:2")],
)
def test_scores_are_those_of_each_sentence_alone(batch_size, buckets, ctx):
    block = started()
    nll = sum(nll_alone(block, sentence) for sentence in SEVEN)
    data = from_sentences(SEVEN, batch_size, buckets)
    next(data)
    scores = BucketingModule(block, ctx).score(data, mx.metric.CrossEntropy())
    assert scores["tokens"] == 35
    assert scores["perplexity"] == pytest.approx(np.exp(nll / 35), rel=1e-5)
    assert scores["cross-entropy"] == pytest.approx(nll / 35, rel=1e-5)


def test_mxnets_own_iterator_is_scored_without_its_padding():
    module = BucketingModule(started())
    stock = mx.rnn.BucketSentenceIter(SEVEN, 1, [5, 12], layout="TN")
    assert module.score(stock) == pytest.approx(module.score(from_sentences(SEVEN, 4)), rel=1e-5)


def test_a_uniform_model_over_ten_outcomes_has_perplexity_ten():
    block = started()
    block.decoder.weight.set_data(mx.nd.zeros((10, 8)))
    # Here the end of a sentence is 0, like the padding, and still counts.
    data = BucketSentenceIter.from_corpus(Store.from_sentences([[1], [1, 2, 3]]), 4)
    scores = BucketingModule(block).score(data)
    assert (scores["tokens"], scores["perplexity"]) == (6, pytest.approx(10, rel=1e-5))


@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_step_follows_the_mean_loss_of_the_real_labels(clip):
    by_hand, block = started(), started()
    parameters = by_hand.collect_params().values()
    with mx.autograd.record():
        loss = 0
        for sentence in SEVEN:
            ids = mx.nd.array(sentence).reshape((-1, 1))
            loss = loss - by_hand(ids[:-1]).log_softmax().pick(ids[1:]).sum() / 35
    loss.backward()
    norm = np.sqrt(sum((p.grad() ** 2).sum().asscalar() for p in parameters))
    for parameter in parameters:
        parameter.set_data(parameter.data() - parameter.grad() * 0.5 * (clip / norm if clip else 1))
    BucketingModule(block, "cpu:0,cpu:1").fit(from_sentences(SEVEN, 9, [20]), clip=clip, **SGD)
    assert_same_weights(block, by_hand)


def test_several_contexts_match_one_even_with_fewer_rows_than_contexts():
    one, three = Model(), Model()
    for block, ctx in ((one, "cpu"), (three, "cpu:0,cpu:1,cpu:2")):
        data = from_sentences(SEVEN, 1, [3, 6, 12], batch_tokens=12)
        BucketingModule(block, ctx).fit(data, num_epoch=2, **SGD)
    assert_same_weights(one, three)


def test_the_seed_decides_weights_and_dropout():
    def trained(seed):
        module = BucketingModule(Model(dropout=0.5), seed=seed)
        return module.fit(from_sentences(SEVEN, 4), **SGD)

    assert trained(1) == trained(1) != trained(2)


def test_a_hybrid_block_is_checked_once_and_traced_once_an_epoch():
    calls = []

    class Counted(Model):
        def hybrid_forward(self, F, ids):
            calls.append("symbols" if F is mx.sym else ids.shape[1])
            return super().hybrid_forward(F, ids)

    data = from_sentences([[1] * length for length in range(5, 201, 5)], 8, num_buckets=4)
    block = Counted()
    block.initialize()
    block(mx.nd.ones((1, 1)))
    BucketingModule(block).fit(data, num_epoch=3)
    assert calls == [1, "symbols", 3, *["symbols"] * 3]  # one an epoch, and Gluon's own for export


def test_predictions_leave_out_filler_rows():
    block = started()
    alone = [block(mx.nd.array(ids).reshape((-1, 1))).asnumpy()[:, 0] for ids in SEVEN]
    module, data = BucketingModule(block, "cpu:0,cpu:1"), from_sentences(SEVEN, 3, [5, 12])
    assert sum(logits.shape[1] for logits in module.predict(data)) == 7
    for logits, batch in module.iter_predict(data):
        for row, number in enumerate(batch.index[: logits.shape[1]]):
            own = logits.asnumpy()[: len(SEVEN[number]), row]
            np.testing.assert_allclose(own, alone[number], atol=1e-5)


def test_states_are_carried_from_window_to_window():
    block, text = started(), np.concatenate(SEVEN)[:41]
    nll = nll_alone(block, text[:21]) + nll_alone(block, text[20:])
    data = WindowIter(text, 2, 6, init_states=[(name, (1, 2, 8)) for name in "hc"])
    module = BucketingModule(block, "cpu:0,cpu:1")
    assert module.score(data)["nll"] == pytest.approx(nll, rel=1e-5)
    assert module.fit(data, num_epoch=3, **SGD)[-1]["nll"] < 0.95 * nll


def test_an_endless_dummy_needs_a_limit():
    module, dummy, seen = BucketingModule(Model()), DummyIter(from_sentences(SEVEN, 4)), []
    with pytest.raises(LmbucketError, match="endless"):
        module.fit(dummy)
    module.fit(dummy, num_batch=3, batch_end_callback=lambda place: seen.append(place.nbatch))
    assert seen == [0, 1, 2]


def test_ids_that_the_block_would_clip_are_refused():
    with pytest.raises(LmbucketError, match="id 10 is outside the block's 10 embeddings"):
        BucketingModule(Model()).fit(from_sentences([[10, 1]], 1))
    with pytest.raises(LmbucketError, match="label 7 is outside the block's 5 outputs"):
        BucketingModule(Model(outputs=5)).fit(from_sentences([[1, 7]], 1))


def test_a_loss_that_is_not_finite_changes_no_weight():
    block = started()
    block.decoder.bias.set_data(mx.nd.full((10,), np.nan))
    before = get_weights(block)["embedding.weight"]
    with pytest.raises(LmbucketError, match="loss at step 1 is nan"):
        BucketingModule(block).fit(from_sentences(SEVEN, 4))
    assert np.array_equal(get_weights(block)["embedding.weight"], before)


def test_blocks_that_cannot_serve():
    data = from_sentences(SEVEN, 4)
    with pytest.raises(LmbucketError, match="no values yet"):
        BucketingModule(Model()).score(data)
    flattening = nn.HybridSequential()
    flattening.add(nn.Embedding(10, 4), nn.Dense(10))
    with pytest.raises(LmbucketError, match="flatten=False"):
        BucketingModule(flattening).fit(data)


def test_a_misspelt_optimizer_gets_the_choices():
    with pytest.raises(LmbucketError, match="did you mean 'adam'"):
        BucketingModule(Model()).fit(from_sentences(SEVEN, 4), optimizer="adamm")


def test_dropout_that_mxnet_would_ignore_gets_a_warning(caplog):
    def fit(layer, **options):
        block = nn.HybridSequential()
        block.add(nn.Embedding(10, 4), layer, nn.Dense(10, flatten=False))
        BucketingModule(block, **options).fit(from_sentences(SEVEN, 4))

    decoder = nn.Dropout(0.5)
    decoder._num_layers, decoder._dropout = 2, 0.5  # as GluonNLP's decoders of cells have
    fit(decoder, kernels=False)
    fit(rnn.LSTM(4, num_layers=2), kernels=False)
    fit(rnn.LSTM(4, num_layers=2, dropout=0.5))
    assert "dropout" not in caplog.text
    fit(rnn.LSTM(4, num_layers=2, dropout=0.5), kernels=False)
    assert caplog.text.count("ignores the dropout") == 1


@pytest.mark.gpu
def test_a_gpu_scores_as_the_cpu_does():
    block, data = started(), from_sentences(SEVEN, 4)
    on_cpu = BucketingModule(block).score(data)
    assert BucketingModule(block, "gpu:0").score(data) == pytest.approx(on_cpu, rel=1e-4)


def test_fit_takes_a_metric_and_a_list_of_callbacks_as_the_stock_module_does():
    data, seen = from_sentences(SEVEN, 4, [12]), []
    module = BucketingModule(started())
    (result,) = module.fit(data, data, eval_metric="acc", batch_end_callback=[seen.append] * 2)
    assert [step.nbatch for step in seen] == [0, 0, 1, 1]
    assert result["valid_accuracy"] == module.score(data, "acc")["accuracy"]


def test_callbacks_see_a_training_metric():
    data, seen = from_sentences(SEVEN, 4, [12]), []

    def note(place):
        seen.append(place.eval_metric.get_name_value())

    speedometer = mx.callback.Speedometer(4, 1)  # which resets the metric's recent values
    (plain,) = BucketingModule(started()).fit(data, batch_end_callback=note)
    (asked,) = BucketingModule(started()).fit(
        data, eval_metric="ce", batch_end_callback=speedometer
    )
    assert seen[-1] == [("perplexity", pytest.approx(plain["perplexity"]))]
    assert asked["cross-entropy"] == pytest.approx(asked["nll"] / 35, rel=1e-4)


def test_the_trainer_is_there_before_fit_and_may_be_ones_own():
    data, one, other = from_sentences(SEVEN, 4), started(), started()
    module = BucketingModule(one)
    module.trainer.set_learning_rate(0.2)
    module.fit(data)
    BucketingModule(other).fit(from_sentences(SEVEN, 4), optimizer_params={"learning_rate": 0.2})
    assert_same_weights(one, other)
    before = get_weights(one)
    module.trainer = mx.gluon.Trainer(one.decoder.collect_params(), "sgd")
    module.fit(data)
    changed = [name for name, now in get_weights(one).items() if (now != before[name]).any()]
    assert changed == ["decoder.weight", "decoder.bias"]


def test_a_vocabulary_without_padding_trains(tmp_path):
    (tmp_path / "text").write_text("a b c\nb\n" * 4)
    words = word_tokenizer(Vocabulary("abc", pad=None))
    data = BucketSentenceIter.from_corpus(tmp_path / "text", 3, tokenizer=words)
    block = nn.HybridSequential()
    block.add(nn.Embedding(data.vocab_size, 8), rnn.GRU(8), nn.Dense(5, flatten=False))
    last = BucketingModule(block).fit(data, num_epoch=9, optimizer_params={"learning_rate": 0.1})[
        -1
    ]
    assert (data.invalid_label, last["tokens"]) == (-1, 24) and last["perplexity"] < 1.5
