import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmbucket import load_model, pretrain
from lmbucket.backend import mx
from lmbucket.batching.pairs.framing import encode_sequence
from lmbucket.errors import LmbucketError
from lmbucket.inference.loaded import LoadedModel
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.bert.runner import Rows
from lmbucket.models.hub.loading import load_hf
from tests import bert_reference
from tests.bert_support import ROOT, SAMPLES

CPU = mx.cpu()
TINY = ROOT / "tests" / "fixtures" / "bert-hub"


def largest_difference(model, reference, use_kernels=True):
    """Between our log-probabilities and those of transformers, if the inputs agree."""
    ids, real = reference["input_ids"], reference["attention_mask"]
    runner, segments = (
        model.block.runner(CPU, use_kernels, "float32"),
        reference.get("token_type_ids"),
    )
    assert not real.all()
    for row, pair in zip(ids, bert_reference.PAIRS, strict=True):
        first = model.tokenizer.encode(pair[0])
        assert row[1 : len(first) + 2].tolist() == [*first, model.tokenizer.vocabulary.eos_id]
    head = "" if model.block.config.roberta else "next_sentence"
    features, pairs = runner.body.encode(
        Rows(ids, segments if head else real, real.sum(1)), np.nonzero(real), head
    )
    logits = reference["prediction_logits" if head else "logits"][real > 0].astype(float)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    difference = np.abs(log_softmax(runner.head.logits(features)) - expected).max()
    if not head:
        return difference
    rows = [encode_sequence(a, b, ids.shape[1], model.tokenizer) for a, b in bert_reference.PAIRS]
    np.testing.assert_array_equal(np.swapaxes(rows, 0, 1), [ids, real, segments])
    return max(difference, *np.abs(pairs - reference["seq_relationship_logits"]).ravel())


@pytest.fixture
def edited(tmp_path):
    def edit(change=lambda tensors: tensors, **config):
        folder = shutil.copytree(TINY, tmp_path / "model")
        save_file(change(load_file(TINY / "model.safetensors")), folder / "model.safetensors")
        settings = json.loads((TINY / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | config))
        return folder

    return edit


def without(*prefixes):
    return lambda tensors: {n: t for n, t in tensors.items() if not n.startswith(prefixes)}


def old_names(tensors):
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("change", [dict, old_names])
def test_a_local_folder_gives_the_logits_of_transformers(edited, change):
    model = load_hf(edited(change), [CPU])
    assert largest_difference(model, np.load(TINY / "expected.npz")) < 1e-4
    assert model.block.config.trained_heads == ("masked_words", "next_sentence")


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("kind", bert_reference.FIXTURES)
def test_each_family_gives_the_logits_of_transformers(kind, use_kernels):
    folder = TINY.with_name(f"{kind}-hub")
    assert (
        largest_difference(load_hf(folder, [CPU]), np.load(folder / "expected.npz"), use_kernels)
        < 1e-4
    )


@pytest.mark.parametrize("kind", ["distilbert", "xlm-roberta"])
def test_each_family_fills_rescores_fine_tunes_and_exports(kind, tmp_path):
    first, text = load_model(TINY.with_name(f"{kind}-hub")), "honey honey honey"
    (tmp_path / "text.txt").write_text(f"{text}\n" * 16)
    settings = {"train": tmp_path / "text.txt", "epochs": 40, "lr": 0.03, "dropout": 0.0}
    pretrain(init=TINY.with_name(f"{kind}-hub"), out=tmp_path / "run", **settings)
    model = load_model(tmp_path / "run")
    assert model.block.kind == kind
    assert model.score(text).logprob > -1 > -5 > first.score(text).logprob
    assert model.fill_mask("honey [MASK]", 1)[0][0]["token"].lstrip("▁") == "honey"
    assert model.rescore({"a": [("bees of honey", 0), (text, 0)]}).best[0].text == text
    ids = np.array([[model.tokenizer.vocab.get("[CLS]", 0), *model.tokenizer.encode(text)]])
    expected = model.block.bert.decoder(model.block(*map(mx.nd.array, (ids, ids, [4])))).asnumpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(model.export(tmp_path)[0])
    found = session.run(["logits"], {"ids": ids, "lengths": np.array([4])})[0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_attention_keeps_a_dropout_rate_of_its_own(edited, tmp_path):
    folder = edited(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5)
    block, rows = (
        load_hf(folder, [CPU]).block,
        Rows(*np.array([[[5, 6, 7]], [[0] * 3]]), np.array([3])),
    )
    for use_kernels in (True, False):
        runner = block.runner(CPU, use_kernels, "float32")
        plain, dropped = (
            runner.body.encode(rows, None, "next_sentence", seed).logits for seed in (None, 1)
        )
        assert abs(plain - dropped).max() > 1e-3
    tasks = {"relevance": {"train": SAMPLES / "relevance.tsv"}}
    pretrain(init=folder, tasks=tasks, dropout=0, max_steps=1, out=tmp_path / "run")
    assert load_model(tmp_path / "run").block.config.spec.attention_dropout == 0


def test_heads_that_a_checkpoint_lacks_count_as_untrained(edited):
    model = load_hf(edited(without("cls.", "bert.pooler.")), [CPU])
    with pytest.raises(LmbucketError, match="masked_words head was never trained"):
        LoadedModel(model).scorer().fill_mask("[MASK]", 1)


def test_a_cross_encoders_score_is_the_relevance_head(edited):
    head = {"classifier.weight": np.zeros((1, 8), "f"), "classifier.bias": np.log([3], dtype="f")}
    model = load_hf(edited(lambda tensors: tensors | head), [CPU])
    assert LoadedModel(model).scorer().relevance([("bees", "honey")]) == pytest.approx([0.75])


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (without("bert.encoder.layer.1.output.dense.b"), {}, r"1\.output\.dense\.bias is missing"),
        (without("cls.predictions.bias"), {}, r"predictions\.decoder\.bias is missing"),
        (dict, {"intermediate_size": 9}, r"has shape \(12, 8\).*\(9, 8\)"),
        (dict, {"num_hidden_layers": 1}, "more layers"),
        (dict, {"hidden_size": "wide"}, r"config\.json"),
    ],
)
def test_missing_misshapen_and_foreign_weights_are_named(edited, change, config, message):
    with pytest.raises(LmbucketError, match=message):
        load_hf(edited(change, **config), [CPU])


def test_damaged_and_pickled_weights_are_refused(edited):
    weights = edited() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(LmbucketError, match="cannot read"):
        load_hf(weights.parent, [CPU])
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(LmbucketError, match="Pickled weights are never read"):
        load_hf(weights.parent, [CPU])


ENCODERS = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]


def from_transformers(what, name, folder):
    # transformers may need another release of tokenizers, so it can have a folder of its own.
    environment = {**os.environ, "PYTHONPATH": os.environ.get("LMBUCKET_TRANSFORMERS", "")}
    command = [sys.executable, bert_reference.__file__, what, name, folder / f"{what}.npz"]
    subprocess.run(command, env=environment, check=True)
    return np.load(command[-1])


@pytest.mark.hub
@pytest.mark.parametrize("name", ENCODERS)
def test_real_weights_match_transformers(name, tmp_path):
    model = load_hf(f"hf:{name}", [CPU])
    difference = largest_difference(model, from_transformers("logits", name, tmp_path))
    print(f"{name}: log-probabilities differ by at most {difference:.1e}")
    assert difference < 1e-3
    loaded = LoadedModel(model)
    for pll, expected in from_transformers("scores", name, tmp_path).items():
        found = [score.logprob for score in loaded.score(bert_reference.SENTENCES, pll=pll)]
        assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.hub
def test_a_real_cross_encoder_matches_transformers_and_so_does_its_export(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, expected = load_model(f"hf:{name}@main"), from_transformers("scores", name, tmp_path)
    rows = [encode_sequence(*pair, 32, model.tokenizer) for pair in bert_reference.PAIRS]
    ids, real, segments = np.swapaxes(rows, 0, 1)
    session = pytest.importorskip("onnxruntime").InferenceSession(model.export(tmp_path)[0])
    (exported,) = session.run(None, {"ids": ids, "segments": segments, "lengths": real.sum(1)})
    for chances in (np.array(model.relevance(bert_reference.PAIRS)), exported):
        assert np.log(chances / (1 - chances)) == pytest.approx(expected["logits"], abs=1e-3)


@pytest.mark.hub
def test_the_published_pseudo_log_likelihood(cli, tmp_path):
    (tmp_path / "text").write_text("Hello world!\n")
    outcome = cli("score", "hf:google-bert/bert-base-cased", tmp_path / "text", "--pll", "original")
    assert float(outcome.out.split()[0]) == pytest.approx(-12.4107, abs=1e-3)


@pytest.mark.hub
def test_a_rare_words_pieces_no_longer_give_it_away():
    model, text = load_model("hf:google-bert/bert-base-uncased"), "he plays the glockenspiel."
    alone, by_words = (
        sum(cost for _, cost in model.score(text, per_token=True, pll=pll).per_token[3:-1])
        for pll in ("original", None)
    )
    assert alone < 0.1 and by_words > 5


@pytest.mark.hub
def test_xlm_roberta_fills_a_mask_in_another_language():
    model = load_model("hf:FacebookAI/xlm-roberta-base")
    assert model.fill_mask("Die Hauptstadt von Frankreich ist <mask>.")[0][0]["token"] == "▁Paris"


@pytest.mark.hub
def test_the_capital_of_france(cli):
    text = "the capital of france is [MASK]."
    outcome = cli("fill-mask", "hf:google-bert/bert-base-uncased", text, "--json")
    best = json.loads(outcome.out)["predictions"][0][0]
    probability = pytest.approx(0.4168, abs=1e-4)
    assert best == {"token": "paris", "text": "paris", "probability": probability}
