import json
import os
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmbucket import LmbucketError, load_model, train
from lmbucket.backend import mx
from lmbucket.models.weights import named_parameters
from tests import gpt_reference
from tests.gpt_reference import NEW_TOKENS, PENALTY, PROMPTS, ROTARY_FIXTURES, TEXTS
from tests.training.support import ROOT, TRAIN, VALID, assert_same_run

TINY = ROOT / "tests" / "fixtures" / "gpt2-hub"


def normalised(logits):
    return logits - np.logaddexp.reduce(logits.astype(float), axis=-1, keepdims=True)


def assert_agrees(model, expected, folder, tolerance):
    """On the kernels, on stock operators and as ONNX."""
    end = model.tokenizer.vocabulary.eos_id
    start = end if model.tokenizer.start_id is None else model.tokenizer.start_id
    is_nfc = '"NFC"' in json.dumps(json.loads(model.tokenizer.document).get("normalizer"))

    def texts(name):
        """GPT-2's fixtures hold texts, and the others ids."""
        answers = (expected[f"{name} {number}"] for number in range(len(PROMPTS)))
        return [model.tokenizer.decode(ids) if ids.ndim else str(ids) for ids in answers]

    if "end" in expected:
        assert end == expected["end"]
        penalised = texts("penalised")
        options = {"temperature": 0, "repetition_penalty": PENALTY}
        assert model.generate(PROMPTS, max_length=NEW_TOKENS, **options) == penalised
    greedy = texts("greedy")
    for options in ({"temperature": 0}, {"beam": 1}):
        assert model.generate(PROMPTS, max_length=NEW_TOKENS, **options) == greedy
    assert [model.generate(p, max_length=NEW_TOKENS, temperature=0)[0] for p in PROMPTS] == greedy
    session = pytest.importorskip("onnxruntime").InferenceSession(model.export(folder)[0])
    for number, score in enumerate(model.score(TEXTS, per_token=True)):
        ids, logits = expected[f"ids {number}"], expected[f"logits {number}"]
        assert [start, *model.tokenizer.encode(score.text)] == ids.tolist()
        text = unicodedata.normalize("NFC", score.text) if is_nfc else score.text
        assert model.tokenizer.decode(ids[1:]) == text
        costs = -normalised(logits)[np.arange(len(ids)), [*ids[1:], end]]
        assert [cost for _, cost in score.per_token] == pytest.approx(costs, abs=tolerance)
        stepped = model.scorer().read([ids[1:]])[0][0]
        np.testing.assert_allclose(stepped, normalised(logits[-1]), atol=tolerance)
        stock = model.block(mx.nd.array(ids[:, None]))[0].asnumpy()
        for found in (stock, session.run(None, {"ids": ids[:, None]})[0]):
            np.testing.assert_allclose(found[:, 0], logits, atol=tolerance)


@pytest.mark.parametrize("kind", [*gpt_reference.FIXTURES, *ROTARY_FIXTURES])
def test_a_folder_gives_the_answers_of_transformers(kind, tmp_path):
    folder = TINY.with_name(f"{kind}-hub")
    model = load_model(folder)
    assert model.tokenizer.vocabulary.eos == ("</s>" if kind == "llama" else "<|endoftext|>")
    assert_agrees(model, np.load(folder / "expected.npz"), tmp_path, 1e-4)


def assert_learns_alike(start, expected, folder):
    (folder / "text").write_text(TEXTS[0])
    run = {"optimizer": "adam", "lr": gpt_reference.RATE, "epochs": gpt_reference.STEPS}
    run |= {"schedule": "constant", "warmup": 0, "clip": 0, "dropout": 0}
    train(init=start, train=folder / "text", out=folder / "run", **run)
    before, after = (-load_model(name).score(TEXTS[0]).logprob for name in (start, folder / "run"))
    print(f"{start}: from {before:.4f} to {after:.4f}; transformers to {expected['learnt']:.4f}")
    assert before - after == pytest.approx(before - expected["learnt"], rel=0.01)


@pytest.mark.parametrize("kind", ROTARY_FIXTURES)
def test_fine_tuning_learns_as_transformers_does(kind, tmp_path, no_report):
    folder = TINY.with_name(f"{kind}-hub")
    assert_learns_alike(folder, np.load(folder / "expected.npz"), tmp_path)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.mark.parametrize("name", [TINY, ROOT / "tests" / "fixtures" / "bert-hub"])
def test_scoring_and_exporting_make_no_second_copy_of_the_weights(name, tmp_path):
    folder = shutil.copytree(name, tmp_path / "model")
    model = load_model(folder)
    before, parameters = model.score("the bees").logprob, named_parameters(model._model.block)
    shutil.rmtree(folder)
    model.export(tmp_path / "out", "symbol")
    assert all(parameter._data is None for parameter in parameters.values())
    assert model.block and all(parameter.list_data() for parameter in parameters.values())
    assert model.score("the bees").logprob == before


def test_weights_that_were_overwritten_in_place_are_not_read(copy):
    model, path = load_model(copy), copy / "model.safetensors"
    before = model.score("the").logprob
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    os.utime(path, ns=(1, 1))
    assert model.score("the").logprob == before
    with pytest.raises(LmbucketError, match="written to after it was opened"):
        _ = model.block


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 1}, "more layers"),
        ({"n_layer": 3}, "h.2.ln_1.weight is missing"),
        ({"n_positions": 9}, "wpe.weight has shape"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"activation_function": "unheard_of"}, "activation_function"),
        ({"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, change, message):
    (copy / "config.json").write_text(
        json.dumps(json.loads((TINY / "config.json").read_text()) | change)
    )
    with pytest.raises(LmbucketError, match=message):
        load_model(copy)


def test_half_precision_weights_under_bare_names_load(copy):
    tensors = load_file(TINY / "model.safetensors").items()
    halves = {name.removeprefix("transformer."): own.astype(np.float16) for name, own in tensors}
    save_file(halves, copy / "model.safetensors")
    found, exact = (load_model(each).score(TEXTS[0]).logprob for each in (copy, TINY))
    assert found == pytest.approx(exact, abs=0.1) and found != exact


@pytest.mark.parametrize(
    ("kind", "kernels"), [("gpt2", True), ("gpt2", False), ("qwen3", True), ("llama", False)]
)
def test_fine_tuning_resumes_exactly_and_keeps_the_tokenizer(tmp_path, no_report, kind, kernels):
    start = TINY.with_name(f"{kind}-hub")
    run = {
        "train": TRAIN,
        "valid": VALID,
        "init": start,
        "epochs": 2,
        "kernels": kernels,
        "lr": 0.02,
    }
    result = train(**run, out=tmp_path / "whole")
    train(**run, out=tmp_path / "paused", max_steps=3)
    train(**run, out=tmp_path / "paused")
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    before, after = load_model(start), load_model(tmp_path / "whole")
    assert after.evaluate(VALID)["perplexity"] == pytest.approx(result["valid_perplexity"], 1e-4)
    assert result["valid_perplexity"] < before.evaluate(VALID)["perplexity"] / 2
    assert after.tokenizer.vocabulary == before.tokenizer.vocabulary
    assert after.tokenizer.encode_batch(TEXTS) == before.tokenizer.encode_batch(TEXTS)


def ask_transformers(*arguments):
    path = os.environ.get("LMBUCKET_TRANSFORMERS") or pytest.skip("run `make test-hub`")
    command = [sys.executable, gpt_reference.__file__, *arguments]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "EleutherAI/pythia-70m",
    ],
)
def test_real_weights_match_transformers(name, tmp_path):
    ask_transformers("answers", name, tmp_path / "out.npz")
    expected = np.load(tmp_path / "out.npz")
    print(f"{name}: transformers' own rounding reaches {expected['rounding']:.1e}")
    assert_agrees(load_model(f"hf:{name}"), expected, tmp_path, 4 * float(expected["rounding"]))
    assert_learns_alike(f"hf:{name}", expected, tmp_path)


@pytest.mark.hub
def test_checkpoints_with_drawn_settings_match_transformers(tmp_path):
    ask_transformers("drawn", tmp_path, "32")
    for number in range(32):
        folder = tmp_path / str(number)
        model, expected = load_model(folder), np.load(folder / "expected.npz")
        model.export(folder / "again", "hf")
        for loaded in (model, load_model(folder / "again")):
            assert_agrees(loaded, expected, folder, 2e-3)


@pytest.mark.hub
def test_the_published_surprisals():
    costs = [
        cost for _, cost in load_model("gpt2_117m").score("Hello world!", per_token=True).per_token
    ]
    assert len(costs) == 4 and costs[:3] == pytest.approx([8.2939, 6.3876, 1.3139], abs=1e-3)
