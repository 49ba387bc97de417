"""What is read from the config of a checkpoint with rotary positions, and what is refused."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from lmbucket import (
    BucketingModule,
    BucketSentenceIter,
    LmbucketError,
    LoadedModel,
    Store,
    load_model,
    load_tokenizer,
    train,
)
from lmbucket.models.decoders.rope import Rope
from lmbucket.models.folder import save_model
from lmbucket.models.hub.files import Checkpoint
from lmbucket.models.sources import open_model
from tests.gpt_reference import ROTARY_FIXTURES, TEXTS
from tests.hub_variants import FIXTURES, config, in_json, tensor
from tests.inference.models import random_model
from tests.training.support import TRAIN

SLIDING = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}


def altered(kind, tmp_path, *edits):
    folder = shutil.copytree(FIXTURES / f"{kind}-hub", tmp_path / "model")
    for edit in edits:
        edit(folder)
    return folder


def scores(folder):
    return [score.logprob for score in load_model(folder).score(TEXTS)]


@pytest.mark.parametrize("kind", ROTARY_FIXTURES)
def test_a_checkpoint_is_the_same_after_our_folder_and_an_export(kind, tmp_path):
    source, again = FIXTURES / f"{kind}-hub", tmp_path / "again"
    model = open_model(source, [])
    save_model(tmp_path / "ours", model)
    load_model(tmp_path / "ours").export(again, "hf")
    assert open_model(again, []).block.config == model.block.config
    assert json.loads((again / "config.json").read_text())["model_type"] == kind
    np.testing.assert_equal(*(load_file(path / "model.safetensors") for path in (again, source)))
    assert scores(again) == scores(tmp_path / "ours") == scores(source)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 2}}, "longrope"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "positive factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 9}}, "alpha"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"num_key_value_heads": 3}, "multiple of kv_heads"),
        ("llama", {"hidden_size": "wide"}, "hidden"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen2", SLIDING | {"max_window_layers": 1}, "sliding_window"),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.4}, "cannot turn 3"),
    ],
)
def test_what_cannot_be_heeded_is_refused_before_the_weights_are_fetched(
    kind, change, message, tmp_path, monkeypatch
):
    monkeypatch.delattr(Checkpoint, "tensors")
    with pytest.raises(LmbucketError, match=f"config.json.*{message}|{message}.*config.json"):
        load_model(altered(kind, tmp_path, config(**change)))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("qwen2", SLIDING),  # in no layer
        ("qwen2", SLIDING | {"max_window_layers": 0, "sliding_window": 48}),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 10000}),
        (
            "qwen3",
            {
                "rope_parameters": None,
                "rope_theta": 100,
                "rope_scaling": {"type": "linear", "factor": 2},
            },
        ),
    ],
)
def test_other_spellings_of_the_same_model_score_the_same(kind, change, tmp_path):
    assert scores(altered(kind, tmp_path, config(**change))) == scores(FIXTURES / f"{kind}-hub")


def test_tensors_that_do_not_fit_the_config_are_named(tmp_path, caplog):
    name = "model.layers.0.self_attn.q_proj.bias"
    load_model(altered("llama", tmp_path / "1", tensor(name, "model.norm.weight")))
    assert "no place for 1 tensors, such as 'layers.0.self_attn.q_proj.bias'" in caplog.text
    with pytest.raises(LmbucketError, match=r"q_proj\.bias is missing"):
        load_model(altered("llama", tmp_path / "2", config(attention_bias=True)))
    with pytest.raises(LmbucketError, match=r"embed_in\.weight has shape"):
        load_model(altered("gpt_neox", tmp_path / "3", config(hidden_size=32)))


@pytest.mark.parametrize(
    ("edit", "start", "ends"),
    [
        (config(), 263, {261, 263}),  # no start token
        (config(bos_token_id=262), 262, {261, 263}),
        (config(bos_token_id=261), 261, {261, 263}),
        (in_json("generation_config.json", eos_token_id=[263, 262, 7]), 263, {7, 262, 263}),
        (config(eos_token_id=[7, 50256]), 263, {263}),  # left over from another vocabulary
    ],
)
def test_start_and_end_tokens_come_from_the_checkpoint(edit, start, ends, tmp_path):
    model = load_model(altered("qwen2", tmp_path, edit))
    assert model.scorer().end_ids == ends and model.tokenizer.vocabulary.eos_id == 263
    assert (model.block.config.start_id or 263) == start


def test_any_end_token_ends_a_text_and_is_not_written():
    model = random_model("llama", spread=0.1, end_ids=[3, 4])
    results = LoadedModel(model).generate("c", count=40, max_length=999, logprobs=True)
    assert {result.per_token[-1][0] for result in results} == {"<eos>", "a", "b"}
    assert not {"a", "b"} & {word for result in results for word in result.text.split()}


def as_older_llama(folder):
    """Its normalizer puts a space before every text."""
    document = json.loads((folder / "tokenizer.json").read_text())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, spaces]
    document |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (folder / "tokenizer.json").write_text(json.dumps(document))


@pytest.mark.parametrize("edits", [(), (as_older_llama,)])
@pytest.mark.parametrize(
    ("settings", "expected"),  # as in transformers 5
    [
        ({}, "▁the </s> the ▁ ▁the"),
        ({"legacy": True}, "▁the </s> ▁the ▁ ▁the"),
        ({"add_prefix_space": False}, "the </s> the ▁ ▁the"),
    ],
)
def test_llamas_settings_say_where_a_space_is_added(edits, settings, expected, tmp_path):
    folder = altered("llama", tmp_path, *edits, in_json("tokenizer_config.json", **settings))
    assert load_model(folder).tokenizer.tokenize("the</s>the  the") == expected.split()


def test_a_long_text_gets_its_first_space_once(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(altered("llama", tmp_path, as_older_llama))
    monkeypatch.setattr("lmbucket.tokenization.splitting.SLICE", 5)
    assert tokenizer.tokenize("the the  the the") == ["▁the", "▁the", "▁", "▁the", "▁the"]


def test_a_space_that_the_two_files_disagree_on_is_refused(tmp_path):
    with pytest.raises(LmbucketError, match="add_prefix_space is not that of"):
        load_model(
            altered("qwen2", tmp_path, in_json("tokenizer_config.json", add_prefix_space=True))
        )


def test_a_module_reads_texts_after_the_start_token_or_refuses(tmp_path):
    source = altered("qwen2", tmp_path, config(bos_token_id=262))
    model, text = load_model(source), tmp_path / "text.txt"
    text.write_text("the bees\nthen the honey\n")
    module = BucketingModule(model.block)
    with pytest.raises(LmbucketError, match="after token 262, and the iterator puts 261"):
        module.fit(BucketSentenceIter.from_corpus(text, 2, tokenizer=load_tokenizer(source)))
    data = BucketSentenceIter.from_corpus(text, 2, tokenizer=model.tokenizer)
    module.fit(data, out=tmp_path / "run")
    stored = load_model(tmp_path / "run")
    assert module.score(data)["nll"] == pytest.approx(model.evaluate(text)["nll"], 1e-5)
    assert stored.evaluate(text)["nll"] == pytest.approx(model.evaluate(text)["nll"], 1e-5)
    assert stored.generate("the", beam=1, max_length=5) == model.generate(
        "the", beam=1, max_length=5
    )
    assert stored.scorer().end_ids == {261, 263}


def test_a_stray_byte_leaves_the_characters_beside_it():
    tokenizer = load_tokenizer(FIXTURES / "llama-hub")
    assert tokenizer.decode(tokenizer.encode("a\n東京")[:-1]) == "a\n東\ufffd"


def test_a_model_that_no_family_can_state_is_not_exported_as_one(tmp_path):
    model = LoadedModel(random_model("llama", parallel_residual=True))
    with pytest.raises(LmbucketError, match="llama, cannot have this parallel_residual"):
        model.export(tmp_path, "hf")
    with pytest.raises(LmbucketError, match="another tokenizer"):
        LoadedModel(random_model("llama", qkv_bias=True)).export(tmp_path, "hf")


def test_settings_of_rotary_positions_are_heeded_or_refused_in_a_run(tmp_path, no_report):
    run = {"train": TRAIN, "model": "llama", "hidden": 8, "out": tmp_path, "max_steps": 1}
    with pytest.raises(LmbucketError, match="theta"):
        train(**run, network={"rope": {"theta": 50}})
    train(**run, network={"rope": {"rope_theta": 50}})
    assert load_model(tmp_path).block.config.rope == Rope(rope_theta=50)
    with pytest.raises(LmbucketError, match="rope_theta"):
        train(**run | {"max_steps": 2}, network={"rope": {"rope_theta": 60}})


def test_memory_follows_the_text_and_not_the_positions():
    def peak(positions, length):
        loaded = LoadedModel(random_model("llama", max_length=positions))
        store = Store.from_sentences([[3] * length, [4]], loaded.tokenizer)
        tracemalloc.start()
        loaded.evaluate(store)
        loaded.evaluate(store, context="stream")
        loaded.generate("a", max_length=5)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(10**8, 20) < 1.2 * peak(32, 20) + 100_000
    assert peak(10**8, 4000) < 4.5 * peak(10**8, 1000)


def test_a_stored_llama_opens_and_its_run_resumes(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(FIXTURES.parent.parent)
    run = shutil.copytree(FIXTURES / "llama-run-v1" / "run", tmp_path / "run")
    recorded = json.loads((FIXTURES / "llama-run-v1" / "expected.json").read_text())
    assert load_model(run).score("the sun").logprob == pytest.approx(recorded["logprob"], 1e-4)
    result = train(out=run, **recorded["settings"])
    assert result["valid_perplexity"] == pytest.approx(recorded["perplexity"], 1e-4)
