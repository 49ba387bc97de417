"""The hub's own client, against a hub on loopback."""

import sys

import pytest
from huggingface_hub import constants

from lmbucket import LmbucketError, get_model, load_model
from lmbucket.backend import mx
from lmbucket.files import downloads
from tests.hub_variants import FIXTURES

NAME = "hf:owner/tiny"


def score(name):
    return load_model(name).score("bees make honey").logprob


def test_a_revision_is_asked_for_and_all_files_come_from_its_commit(hub):
    assert score(f"{NAME}@v2") == score(hub.folder)
    assert "/api/models/owner/tiny/revision/v2" in hub.paths
    asked = {path.partition("/resolve/")[2] for path in hub.paths if "/resolve/" in path}
    assert "v2/config.json" in asked  # whose answer names the commit, and has the cache note it
    assert {path.split("/")[0] for path in asked - {"v2/config.json"}} == {hub.commit}


def test_a_cached_model_shows_no_bar_on_a_terminal(hub, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    score(NAME)
    assert "model.safetensors" in capsys.readouterr().err
    score(NAME)
    assert capsys.readouterr().err == ""


def test_a_cached_model_follows_its_branch(hub):
    before = score(NAME)
    hub.folder, hub.commit = FIXTURES / "relu-bert-hub", "beef0002" * 5
    assert score(NAME) == score(hub.folder) != before


def test_a_cached_model_loads_after_one_question_to_a_silent_hub(hub, monkeypatch):
    expected = score(NAME)
    hub.state, hub.paths = "silent", []
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    assert score(NAME) == expected
    assert len(hub.paths) == 1


def test_a_silent_hub_is_given_up_for_a_model_that_the_cache_lacks(hub, monkeypatch):
    hub.state = "silent"
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(LmbucketError, match=r"timed out.*connection"):
        load_model(NAME)


@pytest.mark.parametrize(
    ("state", "message"),
    [("gated", "gated.*Ask for access.*log in"), ("private", "Check the name.*private, log in")],
)
def test_a_closed_repository_says_to_log_in(hub, state, message):
    hub.state = state
    with pytest.raises(LmbucketError, match=message):
        load_model(NAME)


def test_the_zoo_takes_gpt2_from_the_hub(hub, cli):
    hub.folder = FIXTURES / "gpt2-hub"
    block, vocabulary = get_model("gpt2_345m", dataset_name="openai_webtext", dropout=0)
    assert all("openai-community/gpt2-medium" in path for path in hub.paths)
    assert block.config.spec.attention_dropout == 0
    assert block(mx.nd.array([[1], [2]]))[0].shape == (2, 1, len(vocabulary))
    assert load_model("gpt2_117m").score("a") == load_model(hub.folder).score("a")
    fresh, _ = get_model("gpt2_117m", pretrained=False, num_layers=1, hidden=24)
    assert (fresh.config.vocab_size, fresh.config.max_length) == (len(vocabulary), 1024)
    assert "gpt2_117m" in cli("zoo", "list").out
