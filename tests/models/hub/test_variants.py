"""Checkpoints whose files disagree or take an older form, against transformers' answers."""

import json
import shutil

import numpy as np
import pytest

from lmbucket import LmbucketError, load_model, pretrain, train
from lmbucket.backend import mx
from lmbucket.models.folder import save_model
from lmbucket.models.sources import open_model
from lmbucket.models.weights import get_weights
from tests.hub_variants import (
    CLOSER,
    END_OF_TEXT,
    FIXTURES,
    OPENER,
    TEXT,
    VARIANTS,
    config,
    in_json,
    make_variant,
    text_of,
)
from tests.training.support import records

EXPECTED = json.loads((FIXTURES / "hub-variants.json").read_text())


@pytest.mark.parametrize("name", VARIANTS)
def test_it_answers_as_transformers_does_and_so_does_its_model_folder(name, tmp_path):
    folder, expected = make_variant(name, tmp_path / "theirs"), EXPECTED[name]
    save_model(tmp_path / "ours", open_model(folder, []))
    for model in map(load_model, (folder, tmp_path / "ours")):
        how = {} if "greedy" in expected else {"pll": "original"}
        score = model.score(text_of(name), **how)
        assert score.logprob == pytest.approx(expected["logprob"], abs=1e-3)
        if greedy := expected.get("greedy"):
            prompt, whole = map(model.tokenizer.decode, (greedy[:3], greedy))
            assert model.generate(prompt, max_length=6, temperature=0) == [whole]


def test_every_text_is_read_after_the_start_token_and_ends_with_the_end_token(tmp_path):
    model = load_model(make_variant("start in the config", tmp_path / "model"))
    (tmp_path / "text").write_text("the bees\nhoney\n")
    first, second = model.tokenizer.encode_batch(["the bees", "honey"])

    def losses(inputs, labels):
        logprobs = model.block(mx.nd.array(inputs)[:, None])[0].log_softmax().asnumpy()
        return -logprobs[range(len(labels)), 0, labels]

    alone = [losses([OPENER, *ids], [*ids, END_OF_TEXT]) for ids in (first, second)]
    joined = losses([OPENER, *first, OPENER, *second], [*first, END_OF_TEXT, *second, END_OF_TEXT])
    for context, expected in [("sentence", sum(map(sum, alone))), ("stream", joined.sum())]:
        report = model.evaluate(tmp_path / "text", context=context)
        assert report["nll"] == pytest.approx(expected, abs=1e-3)
    after_prefix = model.score("bees", prefix="the").logprob
    assert after_prefix == pytest.approx(-alone[0][1:].sum(), abs=1e-3)


@pytest.mark.parametrize("context", ["sentence", "stream"])
def test_fine_tuning_reads_the_start_token_and_keeps_it(context, tmp_path, no_report):
    folder, text = make_variant("start in the config", tmp_path / "model"), tmp_path / "text"
    text.write_text(f"{TEXT}\n")
    run = {"train": text, "valid": text, "context": context, "batch_size": 1, "epochs": 1}
    result = train(init=folder, out=tmp_path / "run", dropout=0, lr=1e-30, **run)
    nll = -EXPECTED["start in the config"]["logprob"]
    assert result["valid"]["text"]["nll"] == pytest.approx(nll, abs=1e-3)
    (epoch,) = records(tmp_path / "run", "epoch")
    assert epoch["train"]["next_token"] * result["tokens"] == pytest.approx(nll, abs=1e-3)
    assert load_model(tmp_path / "run").score(TEXT).logprob == pytest.approx(-nll, abs=1e-3)


def test_a_run_goes_on_with_its_checkpoint_as_it_read_it(tmp_path, monkeypatch, no_report):
    """The release that paused this run ignored the start token and the lm_head, and took a word
    piece for the end token."""
    shutil.copytree(FIXTURES / "misread-run-v1", tmp_path, dirs_exist_ok=True)
    config(bos_token_id=OPENER, eos_token_id=2)(make_variant("another lm_head", tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    run = {"batch_size": 2, "optimizer": "sgd", "lr": 0.1, "epochs": 2}
    train(train="text.txt", init="model", out="run", max_steps=4, **run)
    total = sum(float(abs(array).sum()) for array in get_weights(load_model("run").block).values())
    expected = json.loads((tmp_path / "expected.json").read_text())["sum at step 4"]
    assert total == pytest.approx(expected, 1e-6)


def test_an_end_token_that_nothing_names_is_refused(tmp_path):
    folder = make_variant("a list of ends", tmp_path / "model")
    config(eos_token_id=[OPENER, CLOSER])(folder)
    with pytest.raises(LmbucketError, match=r"might be </s> or <pad>.*eos_token"):
        load_model(folder)
    in_json("tokenizer_config.json", eos_token="</s>")(folder)
    assert load_model(folder).tokenizer.vocabulary.eos_id == OPENER


def test_an_untied_encoder_trains_and_exports_with_its_own_decoder(tmp_path, no_report):
    folder = make_variant("another decoder", tmp_path / "model")
    (tmp_path / "text").write_text(f"{TEXT}\n" * 8)
    pretrain(init=folder, train=tmp_path / "text", out=tmp_path / "run", max_steps=1)
    model, ids = load_model(tmp_path / "run"), np.array([[2, 7, 9, 3]])
    before, after = (m.block.decoder.weight.data().asnumpy() for m in (load_model(folder), model))
    assert 0 < abs(after - before).max() < 0.01
    inputs = {"ids": ids, "segments": ids * 0, "lengths": np.array([4])}
    expected = model.block.bert.decoder(model.block(*map(mx.nd.array, inputs.values()))).asnumpy()
    with pytest.raises(LmbucketError, match="always shares the embedding"):
        model.export(tmp_path / "model.params")
    session = pytest.importorskip("onnxruntime").InferenceSession(model.export(tmp_path)[0])
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)
