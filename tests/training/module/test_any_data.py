"""Loaders and plain iterables as data, labels of every form, and answers in the data's order."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, DataLoader, LmbucketError, load_model
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights, set_weights
from tests.training.module.blocks import Hybrid, nn, plain, rnn
from tests.training.module.test_kept_fit import SAMPLE, WORDS, Stop, text

pytestmark = pytest.mark.usefixtures("no_report")
from_sentences = BucketSentenceIter.from_sentences
IDS = [np.random.default_rng(n).integers(1, 10, 1 + n * 5 % 7).tolist() for n in range(11)]
TAGS = [[word % 3 for word in ids] for ids in IDS]


def tagger(layout="NT"):
    block = Hybrid(plain, rnn=rnn.GRU(8, layout=layout + "C"), decoder=nn.Dense(3, flatten=False))
    mx.random.seed(0)
    block.initialize(mx.init.Normal(0.7))
    block(mx.nd.ones((1, 1)))
    return block


def alone(block, ids):
    return block(mx.nd.array([ids])).asnumpy()[0]


def padded(examples):
    width = max(len(ids) for ids, _ in examples)
    columns = zip(*examples, strict=True)
    return tuple(np.array([[*row, *[-1] * (width - len(row))] for row in rows]) for rows in columns)


def gluon_loader(**options):
    examples = list(zip(IDS, TAGS, strict=True))
    return mx.gluon.data.DataLoader(examples, 4, shuffle=True, batchify_fn=padded, **options)


def listed():
    examples = list(zip(IDS, TAGS, strict=True))
    return [padded(examples[start : start + 4]) for start in range(0, len(IDS), 4)]


# The data, and what the module must be told of its padding.
SOURCES = {
    "Gluon's loader": (gluon_loader, -1),
    "with threads": (lambda: gluon_loader(num_workers=2, thread_pool=True, auto_reload=True), -1),
    "our loader": (lambda: DataLoader(list(zip(IDS, TAGS, strict=True)), 4), None),
    "a list": (listed, -1),
    "a DataIter": (lambda: from_sentences(IDS, 4, [3, 9], labels=TAGS, layout="NT"), None),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_label_is_scored_once_and_answers_come_in_order(name):
    (make, padding), block = SOURCES[name], tagger()
    expected = [alone(block, ids) for ids in IDS]
    chances = mx.nd.array(np.vstack(expected)).log_softmax().asnumpy()
    tags = np.concatenate(TAGS)
    module = BucketingModule(block, "cpu:0,cpu:1", invalid_label=padding)
    scores = module.score(make())
    assert scores["tokens"] == len(tags)
    assert scores["nll"] == pytest.approx(-chances[range(len(tags)), tags].sum(), rel=1e-5)
    answers = module.predict(make(), in_order=True, has_labels=name != "a DataIter" or None)
    for found, wanted in zip(answers, expected, strict=True):
        np.testing.assert_allclose(found.asnumpy(), wanted, atol=1e-5)


@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("name", SOURCES)
def test_a_fit_resumes_bit_for_bit_however_the_process_is_seeded(name, accumulate, tmp_path):
    make, padding = SOURCES[name]

    def fit(out, stop=None):
        np.random.seed(stop or 0)
        module = BucketingModule(tagger(), invalid_label=padding)

        def callback(_):
            np.random.rand()
            if module.steps == stop:
                raise Stop

        options = {"out": out, "checkpoint_every": 1} if out else {}
        options |= {"num_epoch": 3, "accumulate": accumulate, "batch_end_callback": callback}
        return module.fit(make(), make(), **options), get_weights(module.block)

    for stop in (2, 3, 4, 5):
        with pytest.raises(Stop):
            fit(tmp_path, stop)
    history, weights = fit(None)
    np.testing.assert_equal(fit(tmp_path, 1), (history, weights))
    assert [epoch["tokens"] for epoch in history] == [sum(map(len, IDS))] * 3


def test_a_loader_is_shuffled_anew_in_each_epoch_and_each_fit():
    module, orders = BucketingModule(tagger(), invalid_label=-1), []
    for _ in range(2):
        module.fit(
            gluon_loader(),
            num_epoch=2,
            batch_end_callback=lambda place: orders.extend(place.locals["batch"].index),
        )
    epochs = np.reshape(orders, (4, -1))
    assert (np.sort(epochs) == range(11)).all() and len(set(map(tuple, epochs))) == 4


def test_data_that_cannot_serve_is_named():
    module = BucketingModule(tagger(), invalid_label=-1)
    assert module.fit(iter(listed()))[0]["tokens"] == sum(map(len, IDS))
    for data, message in [
        (iter(listed()), "serves its batches only once"),
        ([], "has no batch"),
        (3, "must be a DataIter"),
        ([{"ids": np.ones((2, 3))}], "holds a dict"),
        ([(np.ones((3, 2)), np.ones(2))], "rows first"),
        ([np.ones((3, 2))], "0 arrays of labels"),
        ([(np.ones((3, 2)),) * 3], r"takes \(ids\), and the data gives it 2"),
    ]:
        block = nn.HybridLambda(lambda F, ids: ids)
        block.hybrid_forward = lambda F, ids: ids
        with pytest.raises(LmbucketError, match=message):
            BucketingModule(block).fit(data, num_epoch=2)


def test_prediction_does_not_guess_whether_the_last_array_is_a_label():
    class Scaled(mx.gluon.Block):
        def forward(self, x, scale=None):
            return x if scale is None else mx.nd.broadcast_mul(x, scale.reshape((-1, 1)))

    module, data = BucketingModule(Scaled()), [(np.ones((2, 3)), np.array([2, 3]))]
    with pytest.raises(LmbucketError, match="has_labels"):
        module.predict(data)
    sums = [module.predict(data, has_labels=flag)[0].sum().asscalar() for flag in (True, False)]
    assert sums == [6, 15]


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_sentences_without_labels_are_answered_whole_and_in_order(layout):
    block, module = tagger(), BucketingModule(tagger(layout))
    set_weights(module.block, get_weights(block), "its twin")
    data = from_sentences(IDS, 3, [3, 9], labels=False, layout=layout)
    for found, ids in zip(module.predict(data, in_order=True), IDS, strict=True):
        np.testing.assert_allclose(found.asnumpy(), alone(block, ids), atol=1e-5)
    with pytest.raises(LmbucketError, match="0 arrays of labels"):
        module.score(data)
    short = from_sentences(IDS, 3, [3], labels=False, layout=layout, overlong="drop")
    with pytest.raises(LmbucketError, match="example 1 was served 0 times"):
        module.predict(short, in_order=True)
    with pytest.raises(
        LmbucketError, match="has no label, and so no answer"
    ):  # one id has no next id
        module.predict(from_sentences(IDS, 3, layout=layout), in_order=True)


def test_several_inputs_and_several_labels_a_row():
    def body(self, F, flow, second, first_length, second_length):
        ends = [
            F.SequenceLast(self.rnn(x), length, use_sequence_length=True)
            for x, length in ((flow, first_length), (self.embedding(second), second_length))
        ]
        return self.decoder(F.concat(*ends, dim=1))

    seconds = [[*ids, 1 + n % 9] for n, ids in enumerate(IDS[::-1])]
    labels = [[one[-1] % 2, other[-1] % 2, 1] for one, other in zip(IDS, seconds, strict=True)]
    options = {"inputs": {"second": seconds}, "labels": labels, "label_width": 3}
    data = from_sentences(IDS, 3, with_lengths=True, num_buckets=2, **options)
    block = Hybrid(body, rnn=rnn.GRU(8), decoder=nn.Dense(3))
    module = BucketingModule(block, "cpu:0,cpu:1", loss=mx.gluon.loss.SigmoidBCELoss())
    history = module.fit(data, num_epoch=12, optimizer_params={"learning_rate": 0.1})
    assert history[-1]["tokens"] == 33
    answers = np.array([answer.asnumpy() for answer in module.predict(data, in_order=True)])
    assert np.array_equal(answers > 0, labels)


def test_class_0_counts_where_the_ids_are_padded_with_0():
    block = Hybrid(lambda self, F, flow: self.decoder(flow.mean(axis=1)))
    data = [(np.array([[1, 2, 0], [3, 0, 0]]), np.array([0, 1]))]
    assert BucketingModule(block, invalid_label=0).fit(data)[0]["tokens"] == 2


def test_an_ignored_label_counts_nowhere():
    tags = [[-100 if n % 2 else tag for n, tag in enumerate(row)] for row in TAGS]
    block, data = tagger(), from_sentences(IDS, 4, [3, 9], labels=tags, layout="NT")
    with pytest.raises(LmbucketError, match="ignore_label=-100"):
        BucketingModule(block).score(data)
    chances = mx.nd.array(np.vstack([alone(block, ids)[::2] for ids in IDS])).log_softmax()
    counted = np.concatenate([row[::2] for row in TAGS])
    module = BucketingModule(block, ignore_label=-100)
    scores = module.score(data, "acc")
    assert scores["tokens"] == len(counted) == module.fit(data)[0]["tokens"]
    assert scores["nll"] == pytest.approx(
        -chances.pick(mx.nd.array(counted)).sum().asscalar(), 1e-5
    )
    assert scores["accuracy"] == pytest.approx(np.mean(chances.asnumpy().argmax(1) == counted))
    assert [len(answer) for answer in module.predict(data, in_order=True)] == list(map(len, IDS))


def smoothed(outputs, labels):
    targets = labels.one_hot(outputs.shape[1]) * 0.9 + 0.1 / outputs.shape[1]
    return -(outputs.log_softmax() * targets).sum(axis=1)


def test_label_smoothing_leaves_a_perplexity_and_a_model(tmp_path):
    block = Hybrid(plain, WORDS, rnn=rnn.GRU(8))
    still = {"optimizer_params": {"learning_rate": 0}, "initializer": mx.init.Normal(0.7)}
    (epoch,) = BucketingModule(block, loss=smoothed).fit(text(), text(), out=tmp_path, **still)
    expected = BucketingModule(block).score(text())["perplexity"]
    found = epoch["perplexity"], epoch["valid_perplexity"]
    assert found == pytest.approx([expected] * 2, rel=1e-5)
    assert load_model(tmp_path).evaluate(SAMPLE)["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert np.exp(epoch["loss"]) != pytest.approx(expected, rel=1e-4)


def test_a_loss_of_probabilities_gets_no_perplexity():
    block = Hybrid(lambda self, F, flow: self.decoder(flow).softmax(), WORDS)
    module = BucketingModule(block, loss=lambda outputs, labels: -outputs.pick(labels).log())
    assert module.fit(text())[0].keys() == {"tokens", "loss"}
