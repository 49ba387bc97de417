"""An exported .params file, opened again."""

import shutil
from dataclasses import replace

import pytest

from lmbucket import LmbucketError, Tokenizer, Vocabulary, load_model
from lmbucket.inference.loaded import LoadedModel
from lmbucket.models.folder import Model
from tests.bert_support import TOKENIZER, tiny_network
from tests.hub_variants import FIXTURES
from tests.inference.models import WORDS, logprob, random_model

CHARACTERS = Tokenizer(Vocabulary([*WORDS[:-1], " "]), characters=True)
MODEL, TEXT = replace(random_model("relu"), tokenizer=CHARACTERS), "a bad cafe"


@pytest.fixture(autouse=True)
def exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return LoadedModel(MODEL).export("a.params")


@pytest.mark.parametrize("name", ["", ":a.params.vocab", ":a.params.tokenizer/tokenizer.json"])
def test_it_keeps_its_tokenizer_under_any_name(name):
    assert load_model(f"a.params{name}").score(TEXT).logprob == pytest.approx(logprob(MODEL, TEXT))


def test_its_files_may_be_renamed_together(exported):
    for path in exported:
        path.rename("b" + path.name[1:])
    assert load_model("b.params").score(TEXT).logprob == pytest.approx(logprob(MODEL, TEXT))


@pytest.mark.parametrize("file", ["a.params", "a.params.tokenizer/tokenization.json"])
def test_a_changed_byte_is_refused(file, tmp_path):
    content = bytearray((tmp_path / file).read_bytes())
    content[100] ^= 1
    (tmp_path / file).write_bytes(content)
    with pytest.raises(LmbucketError, match=f"{file} has changed since it was exported"):
        load_model("a.params")


def test_without_its_tokenizer_it_is_not_split_by_words(exported):
    *_, folder, description = exported
    shutil.rmtree(folder)
    with pytest.raises(LmbucketError, match="copy the whole export"):
        load_model("a.params")
    description.unlink()
    with pytest.raises(LmbucketError, match="may list characters"):
        load_model("rnn_relu:a.params")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.params:other.txt", "differs from the vocabulary"), ("rnn:a.params", "cell=rnn_relu")],
)
def test_a_name_that_contradicts_it_is_refused(name, message, tmp_path):
    (tmp_path / "other.txt").write_text("\n".join(WORDS))
    with pytest.raises(LmbucketError, match=message):
        load_model(name)


def test_a_pair_model_keeps_its_heads_and_gains_none():
    model = LoadedModel(Model(tiny_network(trained_heads=("relevance",)), TOKENIZER))
    assert model.export("b.params")[1].name == "b.params.heads"
    again, pairs = load_model("b.params"), [("w1 w2", "w3")]
    assert again.relevance(pairs) == pytest.approx(model.relevance(pairs))
    with pytest.raises(LmbucketError, match="masked_words head was never trained"):
        again.score("w1")


def test_a_distilbert_keeps_its_settings(tmp_path):
    folder = shutil.copytree(FIXTURES / "distilbert-hub", tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("_new", ""))
    model = load_model(folder)
    assert load_model(model.export("b.params")[0]).block.config == model.block.config
