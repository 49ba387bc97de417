import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmbucket import LmbucketError, load_model
from tests.bert_support import ROOT

TINY, TEXT = ROOT / "tests" / "fixtures" / "bert-hub", "bees make honey"
SETTINGS, INDEX = "tokenizer_config.json", "model.safetensors.index.json"


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def score(name):
    return load_model(name).score(TEXT).logprob


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        ("config.json", "model_type", "t5"),
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "hidden_act", "silu"),
        ("config.json", "is_decoder", True),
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
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_added_tokens_that_the_vocabulary_lacks_are_refused(folder):
    change(folder / "added_tokens.json", covid=31)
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
    assert not any("model-old" in path for path in hub.paths)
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
