"""`export --format hf`. The tests marked `hub` have transformers itself load the folders."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmbucket import LmbucketError, LoadedModel, Model, load_model, pretrain, train
from tests.bert_support import NAMES, ROOT, SAMPLES, TOKENIZER, TOPIC, tiny_network
from tests.gpt_reference import ROTARY_FIXTURES
from tests.hub_heads import make_embedder
from tests.hub_variants import FIXTURES, make_variant
from tests.inference.models import random_model

TEXTS = ["The keeper cleans the lamp.", "bees make  honey, Émile said"]
PAIRS = [("who cleans the lamp", "She does."), (TEXTS[1], TEXTS[0] * 30)]
WORDS = [["The", "ferry", "left", "New", "Haven's", "harbour", "."], ["Oslo"]]
TASKS = {
    "masked_words": {"train": SAMPLES / "documents.txt"},
    "classification": {"train": SAMPLES / "reviews.csv"},
    "tagging": {"train": SAMPLES / "entities.conll"},
    "relevance": {"train": SAMPLES / "relevance.tsv"},
}
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("name", ["gpt2", "distilbert"])
def test_a_checkpoint_comes_back_with_the_same_tensors_and_settings(name, tmp_path):
    source = FIXTURES / f"{name}-hub"
    load_model(source).export(tmp_path, "hf")
    np.testing.assert_equal(
        *(load_file(folder / "model.safetensors") for folder in (tmp_path, source))
    )
    ours, theirs = (
        json.loads((folder / "config.json").read_text()) for folder in (tmp_path, source)
    )
    assert ours == {key: theirs[key] for key in ours}


@pytest.mark.parametrize(
    "name",
    ["start in the config", "another lm_head", "an untied decoder", "RoBERTa with merges alone"],
)
def test_an_odd_checkpoint_scores_the_same_after_its_export(name, tmp_path):
    model = load_model(make_variant(name, tmp_path / "first"))
    model.export(tmp_path / "again", "hf")
    found = load_model(tmp_path / "again").score("the bees make honey").logprob
    assert found == pytest.approx(model.score("the bees make honey").logprob, abs=1e-5)


@pytest.mark.parametrize("model", [{"init": FIXTURES / "gpt2-hub"}, {"model": "gpt", "hidden": 8}])
def test_training_gives_gpt_no_output_bias(model, tmp_path):
    train(out=tmp_path / "run", train=SAMPLES / "valid.txt", max_steps=3, **model)
    trained = load_model(tmp_path / "run")
    trained.export(tmp_path / "hf", "hf")
    found = load_model(tmp_path / "hf").score("the sun is warm").logprob
    assert found == pytest.approx(trained.score("the sun is warm").logprob, abs=1e-5)
    assert trained.block.decoder.bias is None


@pytest.mark.parametrize("tie", [True, False])
def test_a_new_gpt_starts_from_the_words_frequencies_without_one(tie):
    from lmbucket.backend import mx

    plain, primed = (random_model("gpt", tie=tie).block for _ in range(2))
    frequencies, ids = np.log(np.arange(1.0, 11) / 55), mx.nd.array([[3], [4]])
    for block, prior in ((plain, 0 * frequencies), (primed, frequencies)):
        block.initialize_weights(0, [mx.cpu()])
        block.start_from_unigrams(prior)
    gained = (primed(ids)[0] - plain(ids)[0]).asnumpy() - frequencies
    np.testing.assert_allclose(gained, gained[0, 0, 0], atol=1e-4)


def test_a_folder_holds_one_head(tmp_path, cli):
    model = LoadedModel(Model(tiny_network(classifiers=(TOPIC, NAMES)), TOKENIZER))
    with pytest.raises(LmbucketError, match="choose one with --task"):
        model.export(tmp_path, "hf")
    classes = {
        "names": "TokenClassification",
        "masked_words": "MaskedLM",
        "ranking": "SequenceClassification",
    }
    for task, name in classes.items():
        model.export(tmp_path, "hf", task=task)
        assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
            f"BertFor{name}"
        ]
    pair = [("w1", "w2 w3")]
    assert load_model(tmp_path).relevance(pair) == pytest.approx(model.relevance(pair, "ranking"))


def test_gluonnlps_form_keeps_the_classifiers_beside_it(tmp_path):
    model = LoadedModel(Model(tiny_network(classifiers=(TOPIC, NAMES)), TOKENIZER))
    again = load_model(model.export(tmp_path / "model.params")[0])
    for task in ("topic", "names"):
        assert again.predict("w1 w2", task) == model.predict("w1 w2", task)


def test_only_an_earlier_export_is_replaced_and_none_of_it_lingers(tmp_path):
    model, out = load_model(FIXTURES / "bert-hub"), tmp_path / "out"
    load_model(make_embedder("cls", tmp_path / "embedder")).export(out, "hf")
    model.export(out, "hf")
    np.testing.assert_array_equal(load_model(out).embed("bees"), model.embed("bees"))
    before = (tmp_path / "embedder" / "config.json").read_text()
    with pytest.raises(LmbucketError, match="no export wrote it"):
        model.export(tmp_path / "embedder", "hf")
    assert (tmp_path / "embedder" / "config.json").read_text() == before
    with pytest.raises(LmbucketError, match="model folder"):
        model.export(shutil.copytree(FIXTURES / "bert-v1", tmp_path / "own"), "hf", force=True)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [("lstm", {}, "no model of kind"), ("roberta", {"head_activation": "relu"}, "head_activation")],
)
def test_what_transformers_would_compute_otherwise_is_refused(kind, settings, message, tmp_path):
    with pytest.raises(LmbucketError, match=message):
        LoadedModel(random_model(kind, **settings)).export(tmp_path, "hf")


def request_and_answer(model, folder, task):
    """Returns what to ask of transformers, and what we answer."""
    if task == "embedding":
        return {"folder": folder, "head": task, "texts": TEXTS}, model.embed(TEXTS)
    if task in (None, "masked_words"):
        positions = model.block.config.max_length  # past which we slide, and transformers fails
        texts = [text[: positions - 4] for text in TEXTS]
        scores = model.score(texts, **{"pll": "original"} if task else {})
        return {"folder": folder, "head": "logprob", "texts": texts}, [s.logprob for s in scores]
    if task == "tagging":
        chances = [answer["probabilities"] for answer in model.predict(WORDS, task)]
        return {"folder": folder, "head": "words", "words": WORDS}, np.concatenate(chances)
    if task == "relevance":
        request = {"folder": folder, "head": "score", "texts": [], "pairs": PAIRS}
        return request, np.array(model.relevance(PAIRS))[:, None]
    chances = [list(answer["probabilities"].values()) for answer in model.predict(TEXTS, task)]
    return {"folder": folder, "head": "texts", "texts": TEXTS, "pairs": []}, chances


def assert_transformers_agrees(cases, tmp_path):
    requests, ours = zip(*cases, strict=True)
    path = tmp_path / "requests.json"
    path.write_text(json.dumps(requests, default=str))
    environment = {**os.environ, "PYTHONPATH": os.environ.get("LMBUCKET_TRANSFORMERS", "")}
    command = [sys.executable, "-m", "tests.transformers_export", path]
    subprocess.run(command, env=environment, cwd=ROOT, check=True)
    for request, found, theirs in zip(requests, ours, json.loads(path.read_text()), strict=True):
        expected = np.max(theirs, axis=1) if request["head"] == "words" else theirs
        print(f"{request['folder']}: differs by {np.abs(np.subtract(found, expected)).max():.1e}")
        np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=str(request["folder"]))


@pytest.mark.hub
def test_transformers_loads_every_family_head_and_tokenizer_without_a_warning(tmp_path):
    sizes = {"layers": 1, "units": 16, "heads": 2, "hidden": 16, "lr": 0.01}
    encoders = {
        "words": sizes | {"lowercase": True, "split_punctuation": True},
        "pieces": sizes | {"model": "distilbert", "tokenizer": "wordpiece"},
        "bytes": sizes | {"model": "roberta_12_768_12", "tokenizer": "byte-bpe"},
        "bpe": sizes | {"model": "xlm-roberta", "tokenizer": "bpe"},
        "xlm": {"init": FIXTURES / "xlm-roberta-hub"},
        "untied": {"init": make_variant("an untied decoder", tmp_path / "start")},
        "roberta-base": {"init": "hf:FacebookAI/roberta-base", "batch_size": 4},
    }
    decoders = {
        name: {"model": "gpt", "hidden": 32, "tokenizer": name, "network": {"max_length": 64}}
        for name in ("word", "char", "bpe")
    }
    decoders |= {
        "odd": {"init": FIXTURES / "odd-gpt2-hub"},
        "real": {"init": "hf:distilbert/distilgpt2"},
        "fresh llama": decoders["bpe"] | {"model": "llama", "heads": 4, "kv_heads": 2},
        "fresh qwen3": decoders["word"] | {"model": "llama", "network": {"qk_norm": True}},
        "smol": {"init": "hf:HuggingFaceTB/SmolLM2-135M"},
    }
    decoders |= {kind: {"init": FIXTURES / f"{kind}-hub"} for kind in ROTARY_FIXTURES}
    cases = []

    def add(model, name, task):
        folder = tmp_path / f"{name} {task}"
        model.export(folder, "hf", task=None if task == "embedding" else task)
        cases.append(request_and_answer(model, folder, task))

    for name, settings in encoders.items():
        pretrain(out=tmp_path / name, tasks=TASKS, sampler="round_robin", max_steps=4, **settings)
        for task in TASKS:
            add(load_model(tmp_path / name), name, task)
        text = "the [MASK] cleans the lamp"
        chances = [row["probability"] for row in load_model(tmp_path / name).fill_mask(text)[0]]
        request = {"folder": tmp_path / f"{name} masked_words", "head": "mask", "text": text}
        cases.append((request, chances))
    for name, settings in decoders.items():
        run, text = tmp_path / f"gpt-{name}", SAMPLES / "documents.txt"
        train(out=run, train=text, max_steps=3, batch_size=4, **settings)
        add(load_model(run), name, None)
    add(load_model("hf:sentence-transformers/all-MiniLM-L6-v2"), "minilm", "embedding")
    add(LoadedModel(random_model("roberta", trained_heads=(), spread=0.2)), "bare", "embedding")
    assert_transformers_agrees(cases, tmp_path)


@pytest.mark.hub
def test_published_classifiers_and_embedders_match_transformers(tmp_path):
    tasks = {
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classification",
        "dslim/bert-base-NER": "tagging",
        "sentence-transformers/all-MiniLM-L6-v2": "embedding",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embedding",
    }
    cases = [request_and_answer(load_model(f"hf:{name}"), name, tasks[name]) for name in tasks]
    assert_transformers_agrees(cases, tmp_path)
    answer = load_model("hf:dslim/bert-base-NER").predict("Ada Lovelace's notes reached London.")
    found = [(entity["type"], entity["text"]) for entity in answer["entities"]]
    assert found == [("PER", "Ada Lovelace"), ("LOC", "London")]
