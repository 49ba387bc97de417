"""After `npx.set_np()`, everything gives what it gives without, as `mx.np` arrays."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

import lmbucket
from lmbucket import BucketSentenceIter, LmbucketError, get_model, load_model
from lmbucket.backend import mx
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.folder import save_model
from lmbucket.models.weights import get_weights
from tests.bert_support import ROOT, SAMPLES
from tests.contracts.subjects import Run, plain, subjects, write_files
from tests.inference.models import KINDS, WORDS, random_model

IDS = np.array([[2, 2], [3, 5], [4, 6]], np.int32)
STORE = lmbucket.Store.from_sentences([[5, 6], [7]])


@contextmanager
def numpy_mode():
    mx.npx.set_np()
    try:
        yield
        assert mx.util.is_np_array() and mx.util.is_np_shape()
    finally:
        mx.npx.reset_np()


def arrays_in(value):
    if isinstance(value, mx.io.DataBatch):
        value = [value.data, value.label]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [array for member in value for array in arrays_in(member)]
    return [value] if isinstance(value, mx.nd.NDArray) else []


def classes_in(value):
    return set(map(type, arrays_in(value)))


def test_every_iterator_and_loader_serves_the_same_batches_as_np_arrays(tmp_path):
    write_files(tmp_path)
    for name, subject in subjects(tmp_path).items():
        classic = list(islice(Run(subject).one_pass(), 8))
        with numpy_mode():
            batches = list(islice(Run(subject).one_pass(), 8))
            assert plain(batches) == plain(classic), name
        assert classes_in(batches) == ({mx.np.ndarray} if arrays_in(classic) else set()), name


@pytest.mark.parametrize("given_states", [None, np.ones, mx.nd.ones, mx.np.ones])
@pytest.mark.parametrize("labels", [None, False])
def test_the_mode_at_the_time_of_serving_decides(labels, given_states):
    data = BucketSentenceIter.from_sentences(
        [[1, 2]] * 9, 2, labels=labels, init_states=[("h", (2, 3))]
    )
    if given_states:
        data.init_state_arrays = [given_states((2, 3))]
    stock = mx.io.NDArrayIter(np.zeros((9, 2)), batch_size=2)
    mixed = lmbucket.MultiTaskIter({"stock": stock}, lmbucket.EvalBatchSampler())
    for source in (data, lmbucket.DummyIter(data), mixed):
        assert classes_in(next(source)) == {mx.nd.NDArray}
        with numpy_mode():
            assert classes_in(next(source)) == {mx.np.ndarray}
        assert classes_in(next(source)) == {mx.nd.NDArray}
    with numpy_mode():
        assert next(data).data[1].asnumpy().tolist() == [[bool(given_states)] * 3] * 2
        assert classes_in([to_ndarray(IDS), to_ndarray(np.zeros(2**19))]) == {mx.nd.NDArray}


def test_functions_of_arrays_take_np_arrays_and_give_them_back():
    masker = lmbucket.TokenMasker(10, 1, range(2), probability=0.5)

    def results(ids):
        data = BucketSentenceIter.from_sentences(ids, 2, labels=ids[:, 0], inputs={"more": ids})
        return [
            masker.mask(ids, step=3),
            masker.mask_with_positions(ids, step=3),
            lmbucket.map_to_ndarray_float(ids),
            lmbucket.optimal_buckets(ids[:, 1], 2),
            lmbucket.MinibatchData(ids, 2).next_batch(),
            list(lmbucket.DataLoader(ids, 2)),
            list(data),
        ]

    expected = plain(results(mx.nd.array(IDS, dtype="int32")))
    with numpy_mode():
        served = results(mx.np.array(IDS, dtype="int32"))
        assert plain(served) == expected and classes_in(served) == {mx.np.ndarray}


@pytest.mark.parametrize("kind", ["lstm", "awd", "big_rnn", "gpt", "llama", "bert"])
def test_a_zoo_block_trains_under_a_gluon_trainer(kind, tmp_path):
    name, settings = KINDS[kind]

    def trained(array):
        block, _ = get_model(name, WORDS, dropout=0, **settings)
        trainer = mx.gluon.Trainer(block.collect_params(), "sgd", {"learning_rate": 0.1})
        ids = array(IDS, dtype="int32")
        for _ in range(2):
            arguments = [ids * 0, array([2, 2, 1])] if kind == "bert" else [block.begin_state(2)]
            with mx.autograd.record():
                outputs = block(ids, *arguments)
                logits = arrays_in(outputs)[0]
                loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, ids.astype("float32"))
            loss.backward()
            trainer.step(2, ignore_stale_grad=True)
        block.save_parameters(str(tmp_path / "block.params"))
        again, _ = get_model(name, WORDS, dropout=0, seed=1, **settings)
        again.load_parameters(str(tmp_path / "block.params"))
        return get_weights(again), outputs

    expected, _ = trained(mx.nd.array)
    with numpy_mode():
        weights, outputs = trained(mx.np.array)
    assert classes_in(outputs) == {mx.np.ndarray}
    fresh = get_weights(get_model(name, WORDS, **settings)[0])
    assert any((weights[key] != fresh[key]).any() for key in fresh)
    for key in expected:
        np.testing.assert_allclose(weights[key], expected[key], atol=1e-6, err_msg=key)


class Classifier(mx.gluon.Block):
    def __init__(self):
        super().__init__()
        self.body = get_model("standard_lstm_lm_200", WORDS, embed=6, hidden=6, dropout=0)[0]
        self.head = mx.gluon.nn.Dense(2, in_units=2 * len(WORDS))
        self.head.initialize(mx.init.One())

    def forward(self, ids):
        return self.head(self.body(ids)[0])


def test_a_zoo_block_is_clipped_and_saved_as_part_of_the_callers_own(tmp_path):
    def trained(array):
        block, again = Classifier(), Classifier()
        parameters = block.collect_params()
        trainer = mx.gluon.Trainer(parameters, "sgd", {"learning_rate": 1, "momentum": 0.9})
        for _ in range(2):
            with mx.autograd.record():
                loss = block(array(IDS)).sum()
            loss.backward()
            gradients = [parameter.grad() for parameter in parameters.values()]
            norm = sum((gradient**2).sum() for gradient in gradients) ** 0.5
            for gradient in gradients:
                gradient[:] /= norm
            trainer.step(1)
        block.save_parameters(str(tmp_path / "block.params"))
        again.load_parameters(str(tmp_path / "block.params"))
        return again(array(IDS)).asnumpy()

    expected = trained(mx.nd.array)
    with numpy_mode():
        np.testing.assert_allclose(trained(mx.np.array), expected, rtol=1e-5)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gpt", "bert"])
def test_a_loaded_model_gives_the_same_numbers(kind, kernels, tmp_path, monkeypatch):
    if not kernels:  # stock operators, as on a GPU
        monkeypatch.setattr("lmbucket.kernels.output_layer.is_host", lambda ctx: False)
    save_model(tmp_path, random_model(kind))
    texts = ["a b c", "d", "e f"]
    (tmp_path / "text.txt").write_text("\n".join(texts))

    def results(array):
        model, mode = load_model(tmp_path), mx.util.is_np_array()
        values = [model.score(texts), model.evaluate(tmp_path / "text.txt")["perplexity"]]
        for score in model.score_stream(texts, batch_size=1):
            assert mx.util.is_np_array() == mode
            values.append(score)
        values += [model.pairs([("a b", "b a")]), list(model.select(texts, 2))]
        values.append(model.rescore({"1": [(text, 0.0) for text in texts]}).best)
        values.append([losses for *_, losses in model.scorer().losses(STORE, "sentence", 2)])
        if kind == "bert":
            values.append(model.fill_mask("a [MASK]"))
        else:
            values.append(model.generate("a", max_length=4, beam=2))
            scorer = model.scorer()
            state = scorer.select(scorer.start(2)[1], [1, 0])
            values.append(scorer.step(state, [3, 4])[0])
            values.append(scorer.read(IDS)[0])
            block = model.block
            values.append(block.decoder(block.features(array(IDS), block.begin_state(2))[0]))
        values.append(
            model.export(tmp_path / "model.params", "gluonnlp" if kind != "gpt" else "symbol")
        )
        return plain(values)

    def in_numpy_mode():
        with numpy_mode():
            return results(mx.np.array)

    expected = results(mx.nd.array)
    assert in_numpy_mode() == expected
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_numpy_mode).result() == expected
    assert not mx.util.is_np_array() and not mx.util.is_np_shape()


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        (lmbucket.train, {"train": SAMPLES / "train.txt", "hidden": 8}),
        (lmbucket.pretrain, {"config": "data/recipes/bert-sample.toml", "layers": 1, "units": 16}),
    ],
)
@pytest.mark.parametrize("kernels", [True, False])
def test_training_ends_at_the_same_weights(
    run, settings, kernels, tmp_path, monkeypatch, no_report
):
    settings = settings | {"kernels": kernels}
    monkeypatch.chdir(ROOT)
    run(out=tmp_path / "classic", max_steps=3, **settings)
    with numpy_mode():
        run(out=tmp_path / "np", max_steps=3, **settings)
    classic, under_np = (get_weights(load_model(tmp_path / out).block) for out in ("classic", "np"))
    np.testing.assert_equal(under_np, classic)


def test_an_error_leaves_the_mode_as_it_was(tmp_path):
    save_model(tmp_path, random_model())
    for fails in (
        lambda: load_model(tmp_path / "missing"),
        lambda: get_model("missing"),
        lambda: lmbucket.train(train=tmp_path / "missing.txt", out=tmp_path / "run"),
        lambda: list(load_model(tmp_path).score_stream(tmp_path / "missing.txt")),
    ):
        with numpy_mode(), pytest.raises((LmbucketError, OSError)):
            fails()
