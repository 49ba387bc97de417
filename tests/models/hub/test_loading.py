import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmbucket import LmbucketError, load_model
from tests.bert_support import ROOT

TINY, TEXT = ROOT / "tests" / "fixtures" / "bert-hub", "bees make honey"
SETTINGS, INDEX = "tokenizer_config.json", "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` in place of the hub's client. Returns the cache, and the revisions asked."""
    cache, revisions = tmp_path / "cache" / "c0ffee", []
    cache.mkdir(parents=True)

    def download(name, revision, allow_patterns, **_):
        assert name == "owner/tiny"
        revisions.append(revision)
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache, revisions


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def score(name):
    return load_model(name).score(TEXT).logprob


def test_a_revision_is_asked_for_and_all_files_come_from_its_commit(hub):
    assert score("hf:owner/tiny@v2") == score(TINY)
    assert hub[1][0] == "v2" and set(hub[1][1:]) == {"c0ffee"}


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        ("config.json", "model_type", "t5"),
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "hidden_act", "silu"),
        ("config.json", "is_decoder", True),
        ("config.json", "tie_word_embeddings", False),
        ("config.json", "pruned_heads", {"0": [1]}),
        ("config.json", "quantization_config", {"bits": 4}),
        ("config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("config.json", "tokenizer_class", "BertJapaneseTokenizer"),
        (SETTINGS, "tokenizer_class", "BertJapaneseTokenizer"),
        (SETTINGS, "do_basic_tokenize", False),
        (SETTINGS, "never_split", ["a.m."]),
        (SETTINGS, "mask_token", "honey"),
    ],
)
def test_what_is_not_heeded_is_refused_by_name_before_the_weights(
    hub, folder, file, setting, value
):
    change(folder / file, **{setting: value})
    with pytest.raises(LmbucketError, match=setting):
        load_model("hf:owner/tiny")
    assert not list(hub[0].glob("*.safetensors"))


def test_added_tokens_that_the_vocabulary_lacks_are_refused(folder):
    change(folder / "added_tokens.json", covid=32)
    with pytest.raises(LmbucketError, match="added token 'covid'"):
        load_model(folder)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, ["bees", "honey", "[UNK]", "[UNK]"]),
        ({"strip_accents": False}, ["bees", "[UNK]", "[UNK]", "[UNK]"]),
        ({"do_lower_case": False}, ["[UNK]"] * 4),
        ({"do_lower_case": False, "strip_accents": True}, ["[UNK]", "honey", "[UNK]", "[UNK]"]),
        ({"tokenize_chinese_chars": False}, ["bees", "honey", "[UNK]"]),
    ],
)
def test_the_tokenizers_settings_are_heeded_and_stored(folder, whole, settings, tokens):
    if whole:
        (folder / "tokenizer.json").write_text(load_model(folder).tokenizer.document)
    change(folder / SETTINGS, tokenizer_class="BertTokenizerFast", **settings)
    model = load_model(folder)
    stored = load_model(model.export(folder.parent / "out.params")[0])
    for own in (model, stored):
        assert own.tokenizer.tokenize("Bees honéy 東京") == tokens


def test_only_the_one_file_or_the_indexed_shards_are_read(hub, folder):
    tensors = load_file(folder / "model.safetensors")
    for stray in ("model-old", "model_v2"):
        save_file({n: t * 0 for n, t in tensors.items()}, folder / f"{stray}.safetensors")
    assert score(folder) == score(TINY)
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    change(folder / INDEX, weight_map=shards)
    (folder / "model.safetensors").unlink()
    assert score(folder) == score("hf:owner/tiny") == score(TINY)
    assert not (hub[0] / "model-old.safetensors").exists()
    change(folder / INDEX, weight_map={"a": "../elsewhere.safetensors"})
    with pytest.raises(LmbucketError, match="outside its folder"):
        load_model(folder)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_weights_in_half_precision_load_as_their_values(folder, dtype):
    path, scores = folder / "model.safetensors", []
    narrow = {name: tensor.astype(dtype) for name, tensor in load_file(path).items()}
    for tensors in (narrow, {name: tensor.astype(np.float32) for name, tensor in narrow.items()}):
        save_file(tensors, path)
        scores.append(score(folder))
    assert scores[0] == scores[1] != score(TINY)
