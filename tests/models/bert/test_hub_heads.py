"""Checkpoints with classifiers or poolings, against the answers recorded by tests/hub_heads.py."""

import json
import logging
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmbucket import LmbucketError, load_model
from lmbucket.models.bert.metrics import entity_scores
from lmbucket.models.entities import find_entities
from tests import hub_heads
from tests.hub_heads import LABELS, PAIRS, TEXTS, WORDS, make_classifier, make_embedder
from tests.hub_variants import FIXTURES, config, in_json, tensor
from tests.inference.test_export import runner

RECORDED = json.loads((FIXTURES / "hub-heads.json").read_text())


def assert_recorded(model, name):
    head, expected = name.split()[1].rstrip(","), np.array(RECORDED[name])
    if head == "words":
        answers = model.predict(WORDS)
        chances = np.concatenate([answer["probabilities"] for answer in answers])
        np.testing.assert_allclose(chances, expected.max(axis=1), atol=1e-5)
        tags = [tag for answer in answers for tag in answer["tags"]]
        assert tags == [LABELS[head][best] for best in expected.argmax(axis=1)]
        return
    labels = ["relevant"] if head == "score" else LABELS[head]
    answers = model.predict([*TEXTS, *PAIRS])
    chances = [[answer["probabilities"][label] for label in labels] for answer in answers]
    np.testing.assert_allclose(chances, expected, atol=1e-5)
    if head == "score":
        assert model.relevance(PAIRS) == pytest.approx(expected[len(TEXTS) :, 0], abs=1e-5)
    else:
        assert [answer["label"] for answer in answers] == [labels[n] for n in expected.argmax(1)]


@pytest.mark.parametrize("name", hub_heads.CLASSIFIERS)
def test_a_classifier_answers_as_in_transformers_and_goes_back_there(name, tmp_path):
    first = make_classifier(name, tmp_path / "first")
    model = load_model(first)
    assert_recorded(model, name)
    model.export(tmp_path / "again", "hf")
    assert_recorded(load_model(tmp_path / "again"), name)
    theirs, ours = (load_file(tmp_path / side / "model.safetensors") for side in ("first", "again"))
    assert {key: ours[key].shape for key in ours if "token_type" not in key} == {
        key: theirs[key].shape for key in theirs if "token_type" not in key
    }


@pytest.mark.parametrize("name", hub_heads.TEMPLATES)
def test_a_tokenizers_own_template_comes_before_its_familys(name, tmp_path):
    model = load_model(hub_heads.make_with_template(name, tmp_path / "first"))
    assert_recorded(model, name)
    model.export(tmp_path / "again", "hf")
    assert_recorded(load_model(tmp_path / "again"), name)


@pytest.mark.parametrize("form", ["onnx", "symbol"])
@pytest.mark.parametrize("name", ["bert texts", "distilbert multi-label", "xlm-roberta score"])
def test_a_graph_with_its_own_tokenizer_answers_as_transformers(name, form, tmp_path):
    model = load_model(make_classifier(name, tmp_path / "model"))
    run = runner(model._model, form, tmp_path)
    (found,) = run(framed(model, PAIRS[0], tmp_path))
    np.testing.assert_allclose(found.ravel(), RECORDED[name][len(TEXTS)], atol=1e-5)


def framed(model, text, folder):
    import tokenizers

    document = model.export(folder / "other", "symbol")[-2] / "tokenizer.json"
    alone = tokenizers.Tokenizer.from_file(str(document))
    (encoded,) = (alone.compile() if hasattr(alone, "compile") else alone).encode_batch([text])
    ids, segments = ([[*row, 0, 0]] for row in (encoded.ids, encoded.type_ids))
    lengths = [len(encoded.ids)]
    return {"ids": np.array(ids), "segments": np.array(segments), "lengths": np.array(lengths)}


@pytest.mark.parametrize("form", ["onnx", "symbol"])
def test_a_taggers_graph_has_each_tokens_probabilities(form, tmp_path):
    model = load_model(make_classifier("bert words", tmp_path / "model"))
    (found,) = runner(model._model, form, tmp_path)(framed(model, " ".join(WORDS[0]), tmp_path))
    np.testing.assert_allclose(found[0, 1:5], RECORDED["bert words"][:4], atol=1e-5)


@pytest.mark.parametrize("name", hub_heads.EMBEDDERS)
def test_embeddings_are_those_of_sentence_transformers(name, tmp_path):
    model = load_model(make_embedder(name, tmp_path / "model"))
    model.export(tmp_path / "again", "hf")
    for loaded in (model, load_model(tmp_path / "again")):
        np.testing.assert_allclose(loaded.embed(TEXTS), RECORDED[name], atol=1e-5)


@pytest.mark.parametrize("form", ["onnx", "symbol"])
@pytest.mark.parametrize("name", ["mean", "cls", "max"])
def test_an_embedders_graph_pools_the_real_tokens(name, form, tmp_path):
    model = load_model(make_embedder(name, tmp_path / "model"))
    (found,) = runner(model._model, form, tmp_path)(framed(model, TEXTS[0], tmp_path))
    np.testing.assert_allclose(found[0], RECORDED[name][0], atol=1e-5)


def test_an_export_keeps_the_settings_that_only_sentence_transformers_uses(tmp_path):
    folder, name = make_embedder("cls", tmp_path / "model"), "config_sentence_transformers.json"
    in_json(name, prompts={"query": "bees "}, similarity_fn_name="dot")(folder)
    load_model(folder).export(tmp_path / "again", "hf")
    assert json.loads((tmp_path / "again" / name).read_text()) == json.loads(
        (folder / name).read_text()
    )


def test_options_overrule_the_checkpoints_pooling(tmp_path):
    model = load_model(make_embedder("mean", tmp_path / "model"))
    found = model.embed(TEXTS, pooling="cls", normalize=False, max_length=32)
    np.testing.assert_allclose(found, RECORDED["cls"], atol=1e-5)
    with pytest.raises(LmbucketError, match="32 positions"):
        model.embed(TEXTS, max_length=33)


def test_a_step_that_we_lack_is_refused_only_where_it_counts(tmp_path):
    folder = make_embedder("mean", tmp_path / "model")
    modules = folder / "modules.json"
    modules.write_text(modules.read_text().replace("models.Normalize", "models.Dense"))
    model = load_model(folder)
    with pytest.raises(LmbucketError, match="Transformer, Pooling, Dense"):
        model.embed("bees")
    for form in ("onnx", "hf"):
        with pytest.raises(LmbucketError, match="Transformer, Pooling, Dense"):
            model.export(tmp_path / "out", form)
    np.testing.assert_allclose(model.embed(TEXTS, pooling="cls"), RECORDED["cls"], atol=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (config(architectures=None), "may label texts or tag words"),
        (config(architectures=["BertWithCrfForTokenClassification"]), "may label texts or tag"),
        (config(id2label={"0": "a", "1": "b"}), "does not name its 3 outputs"),
        (config(id2label={"0": "a", "1": "b", "2": "a"}), "all different"),
        (config(problem_type="regression"), "regression"),
    ],
)
def test_a_classifier_that_cannot_be_trusted_is_left_out_aloud(edit, message, tmp_path, caplog):
    edit(folder := make_classifier("bert texts", tmp_path / "model"))
    model = load_model(folder)
    assert message in caplog.text
    with pytest.raises(LmbucketError, match="no classifier"):
        model.predict("bees")


def test_another_kind_of_head_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = make_classifier("bert texts", tmp_path / "model")
    in_json("config.json", id2label=None)(folder)
    assert list(load_model(folder).predict("bees")["probabilities"])[-1] == "LABEL_2"
    assert "left out" not in caplog.text
    tensor("qa_outputs.weight", "classifier.weight")(folder)
    load_model(folder)
    assert "qa_outputs.weight" in caplog.text


def test_a_classifier_goes_to_another_process_only_with_the_same_head(tmp_path):
    folder = make_classifier("bert texts", tmp_path / "model")
    sent = pickle.dumps(load_model(folder))
    tensor("classifier.weight", "classifier.weight")(folder)
    with pytest.raises(LmbucketError, match="not the model that was loaded"):
        pickle.loads(sent)


def test_entity_scores_are_seqevals():
    for seed, expected in enumerate(RECORDED["seqeval"]):
        wanted, chosen = hub_heads.drawn_tags(seed)
        assert list(entity_scores(chosen, wanted).values())[:3] == pytest.approx(expected, abs=1e-6)
    assert find_entities(["B-a", "L-a", "U-a", "I", "O"]) == [("a", 0, 2), ("a", 2, 3), ("", 3, 4)]
