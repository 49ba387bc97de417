import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, Store, load_model, train
from lmbucket.backend import mx
from lmbucket.models.decoders import sliding_window
from lmbucket.models.registry import preset_block
from lmbucket.models.weights import named_parameters
from tests.inference.models import random_model, time_major
from tests.training.support import TINY, TRAIN, VALID, assert_same_run, unigram_perplexity

EOS, WINDOW = 2, 6
SENTENCES = [np.random.default_rng(n).integers(3, 10, n).tolist() for n in (1, 5, 6, 7, 19, 12)]


@pytest.fixture(params=["packed gpt", "stock gpt", "packed llama", "stock llama"])
def model(request, monkeypatch):
    monkeypatch.setattr(sliding_window, "_PASS_TOKENS", 14)
    monkeypatch.setattr("lmbucket.models.decoders.bodies._QUERY_BLOCK", 4)
    form, kind = request.param.split()
    if form == "stock":
        monkeypatch.setattr("lmbucket.models.transformer.block.runs_kernels", lambda *_: False)
    return random_model(kind, max_length=WINDOW)


def next_logprobs(model, text, stride=3):
    """From a plain pass over the window that the last token is in."""
    while len(text) > WINDOW:
        text = text[stride:]
    return model.block(time_major([text]))[0][-1, 0].log_softmax().asnumpy()


def plain_losses(model, text, stride=3):
    return [-next_logprobs(model, text[:n], stride)[text[n]] for n in range(1, len(text))]


@pytest.mark.parametrize("stride", [1, 4, 6, None])
def test_long_texts_are_scored_in_windows_each_token_once(model, stride, monkeypatch):
    monkeypatch.setattr("lmbucket.batching.language.held_out.STREAM_WINDOW", 11)
    loaded, texts = LoadedModel(model), list(map(model.tokenizer.decode, SENTENCES))
    for ids, score in zip(
        SENTENCES, loaded.score(texts, per_token=True, stride=stride), strict=True
    ):
        expected = plain_losses(model, [EOS, *ids, EOS], stride or 3)
        assert [cost for _, cost in score.per_token] == pytest.approx(expected, abs=1e-4)
    store = Store.from_sentences(SENTENCES, model.tokenizer)
    report = loaded.evaluate(store, context="stream", stride=stride)
    expected = plain_losses(
        model, [EOS, *(n for ids in SENTENCES for n in (*ids, EOS))], stride or 3
    )
    assert report["nll"] == pytest.approx(sum(expected), 1e-5)
    assert (report["tokens"], report["window"], report["stride"]) == (56, WINDOW, stride or 3)


def test_a_stride_is_heeded_or_refused():
    for kind, stride, message in (
        ("gpt", 25, "skip"),
        ("gpt", 0, "at least 1"),
        ("lstm", 2, "none"),
    ):
        with pytest.raises(LmbucketError, match=message):
            LoadedModel(random_model(kind)).score("a", stride=stride)


def test_steps_slide_and_old_states_survive_the_reuse_of_rows(model, monkeypatch):
    monkeypatch.setattr("lmbucket.models.transformer.kv_cache._SPARE_ROWS_A_SEQUENCE", 0)
    scorer, rng = LoadedModel(model).scorer(), np.random.default_rng(0)
    texts = [[EOS, *ids] for ids in (SENTENCES[0], [], SENTENCES[4], SENTENCES[0])]
    logprobs, state = scorer.read([text[1:] for text in texts])
    early, expected_later = state, scorer.step(state, [3] * 4)[0]
    for _ in range(30):
        expected = [next_logprobs(model, text) for text in texts]
        np.testing.assert_allclose(logprobs, expected, atol=1e-4)
        rows, ids = rng.integers(4, size=4), rng.integers(3, 10, 4)
        texts = [[*texts[row], own] for row, own in zip(rows, ids, strict=True)]
        logprobs, state = scorer.step(scorer.select(state, rows), ids)
    np.testing.assert_array_equal(scorer.step(early, [3] * 4)[0], expected_later)
    assert len(state.states.cache.tables[0]) < 100  # of some 200 tokens read


def test_a_prompt_past_the_window_is_not_cut_in_silence(caplog):
    loaded = LoadedModel(random_model("gpt", max_length=WINDOW))
    assert loaded.generate("a b c")[0] and not caplog.text
    assert loaded.generate("a b c d e f a")[0].startswith("a b c d e f a")
    assert "7 tokens and the model sees 6" in caplog.text


def test_the_block_goes_on_from_its_states_up_to_its_positions():
    block, ids = random_model("gpt", max_length=WINDOW).block, time_major([[2, 3, 4, 5, 6]] * 2)
    later, states = block(ids[3:], block(ids[:3])[1])
    np.testing.assert_allclose(later.asnumpy(), block(ids)[0][3:].asnumpy(), atol=1e-5)
    with pytest.raises(LmbucketError, match="7 tokens are more than the model's 6"):
        block(ids[:2], states)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt", {}),
        ("gpt", {"tie": False, "activation": "relu", "inner": 5}),
        ("llama", {"heads": 4, "kv_heads": 2, "head_dim": 6, "qk_norm": True, "qkv_bias": True}),
        ("llama", {"parallel_residual": True, "rms_norm": False, "mlp_bias": True}),
        ("llama", {"gated": False, "rope": {"partial_rotary_factor": 0.5}}),
    ],
)
def test_the_kernels_give_the_gradients_of_autograd(kind, settings):
    inputs, labels = np.random.default_rng(0).integers(10, size=(2, 4, 7), dtype=np.int32)
    found = []
    for use_kernels in (True, False):
        block = random_model(kind, dropout=0, **settings).block
        block.collect_params().setattr("grad_req", "add")
        rows = inputs, labels, np.array([3, 7, 1, 0], np.int32)
        loss, _ = block.runner(mx.cpu(), use_kernels).learn(rows, None, 0.5, 0, None)
        found.append([loss, *(p.grad().asnumpy() for p in named_parameters(block).values())])
    for ours, stock in zip(*found, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("rate", ["dropout", "attention_dropout", "embedding_dropout"])
def test_each_dropout_rate_acts_in_training(rate, use_kernels):
    rates = {"dropout": 0, "attention_dropout": 0, "embedding_dropout": 0, rate: 0.5}
    ids = np.array([SENTENCES[4]], np.int32)
    runner, rows = (
        random_model("gpt", **rates).block.runner(mx.cpu(), use_kernels),
        (ids, ids, np.array([19])),
    )
    assert abs(runner.learn(rows, None, 1, 0, None)[0] - runner.losses(rows)[0].sum()) > 0.01


@pytest.mark.parametrize(
    ("more", "positions"),
    [
        ({}, 16),
        ({"model": "llama", "kv_heads": 2}, 16),
        ({"max_length": 5}, 5),
        ({"context": "stream", "window": 9, "batch_size": 8}, 9),
    ],
)
def test_a_fresh_model_learns_resumes_and_has_the_positions_that_it_trained(
    tmp_path, no_report, more, positions
):
    run = TINY | {"model": "gpt", "hidden": 32, "heads": 4, "epochs": 5, "batch_size": 8} | more
    result = train(**run, out=tmp_path / "whole")
    train(**run, out=tmp_path / "paused", max_steps=5)
    train(**run, out=tmp_path / "paused")
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    assert result["valid_perplexity"] < 0.7 * unigram_perplexity(tmp_path / "whole", TRAIN, VALID)
    report = load_model(tmp_path / "whole").evaluate(VALID)
    assert report["perplexity"] == pytest.approx(result["valid_perplexity"], 1e-5)
    longest = 1 + max(len(line.split()) for line in TRAIN.read_text().splitlines())
    assert report["window"] == min(positions, longest)


def test_rows_keep_within_a_trained_models_positions(tmp_path, no_report, caplog):
    run = {"train": TRAIN, "epochs": 1}
    first = train(**run, model="gpt", hidden=8, max_length=4, out=tmp_path / "a")
    assert train(**run, init=tmp_path / "a", out=tmp_path / "b")["tokens"] == first["tokens"]
    for wrong in ({"buckets": [5]}, {"max_length": 5}, {"context": "stream", "window": 5}):
        with pytest.raises(LmbucketError, match="do not fit the model's 4 positions"):
            train(**run, init=tmp_path / "a", out=tmp_path / "c", **wrong)
    with pytest.raises(LmbucketError, match="add --model gpt"):
        train(**run, heads=2, out=tmp_path / "c")
    with pytest.raises(LmbucketError, match="one setting"):
        train(**run, model="gpt", hidden=8, embed=4, out=tmp_path / "c")


@pytest.mark.slow
def test_the_defaults_learn_penn_treebank(corpora, tmp_path, no_report):
    lines = (corpora / "ptb.train.txt").read_text().splitlines(keepends=True)
    (tmp_path / "part.txt").write_text("".join(lines[:6000]))
    texts = {"train": tmp_path / "part.txt", "valid": corpora / "ptb.valid.txt"}
    result = train(**texts, model="gpt", hidden=128, layers=2, epochs=3, out=tmp_path / "run")
    assert result["valid_perplexity"] < 300


@pytest.mark.parametrize("settings", [{}, {"tie": False}, {"rms_norm": False}])
def test_a_new_llama_starts_near_the_words_frequencies(settings):
    block = preset_block("llama", 500, hidden=128, **settings)
    block.initialize_weights(0, [mx.cpu()])
    shares = 1 / np.arange(1, 501) / np.sum(1 / np.arange(1, 501))
    ids = np.random.default_rng(0).choice(500, (20, 8), p=shares)

    def loss():
        return -(block(mx.nd.array(ids))[0].log_softmax().asnumpy() @ shares).mean()

    before, entropy = loss(), -shares @ np.log(shares)
    block.start_from_unigrams(np.log(shares))
    assert loss() - entropy < (before - entropy) / 2
