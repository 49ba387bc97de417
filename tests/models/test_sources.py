"""Files that GluonNLP itself saved, from a loopback mirror of its store and from local paths."""

import hashlib
import socket
import threading
import warnings
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError
from lmbucket.files import downloads
from lmbucket.inference.loaded import load_model
from lmbucket.models.bert.gluonnlp import BertForm
from lmbucket.models.sources import open_model
from lmbucket.models.zoo import store
from lmbucket.models.zoo.loading import get_model, zoo

CPU, IDS = [mx.cpu()], np.array([[4, 2, 5], [3, 3, 1], [1, 5, 4], [2, 4, 4]])
LSTM = "standard_lstm_lm_200"
TRANSFORMER = {"units": 32, "embed_size": 32, "hidden_size": 12, "num_layers": 2, "max_length": 16}
SIZES = {
    LSTM: {"embed_size": 6, "hidden_size": 6},
    "awd_lstm_lm_600": {"embed_size": 4, "hidden_size": 7},
    "big_rnn_lm_2048_512": {"embed_size": 4, "hidden_size": 7, "projection_size": 3},
    "bert_24_1024_16": TRANSFORMER,
    "roberta_24_1024_16": TRANSFORMER,
}


def their_vocabulary(name):
    nlp = gluonnlp()
    if name.startswith("bert"):
        return nlp.vocab.BERTVocab({"the": 3, "cat": 2, "##s": 1})
    if name.startswith("roberta"):
        specials = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
        return nlp.Vocab(dict.fromkeys(["a", "t", "Ġ", "at", "Ġat"], 1), **specials)
    return nlp.Vocab({"the": 4, "cat": 3, "sat": 2, "on": 1}, padding_token=None, bos_token=None)


def logits(block, name):
    ids = mx.nd.array(IDS)
    if "bert" in name:
        inputs = [ids] if "roberta" in name else [ids, ids % 2]
        places = mx.nd.array([[0, 1]] * 4)
        return getattr(block, "bert", block)(*inputs, mx.nd.array([3, 2, 3, 3]), places)[
            -1
        ].asnumpy()
    return block(ids, block.begin_state(batch_size=3))[0].asnumpy()


def their_model(name, folder, **sizes):
    """Random weights, saved as NAME.params and NAME.vocab; returns the model and its logits."""
    vocab, sizes = their_vocabulary(name), SIZES[name] | sizes
    block, _ = gluonnlp().model.get_model(
        name, vocab=vocab, pretrained=False, hparam_allow_override=True, **sizes
    )
    block.initialize()
    logits(block, name)
    generator = np.random.default_rng(0)
    for parameter in block.collect_params().values():
        parameter.set_data(mx.nd.array(generator.normal(0, 0.4, parameter.shape)))
    block.save_parameters(str(folder / f"{name}.params"))
    (folder / f"{name}.vocab").write_text(vocab.to_json())
    return block, logits(block, name)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    root = tmp_path / "mirror"
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MXNET_GLUON_REPO", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MXNET_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield root
        server.shutdown()


@pytest.fixture
def publish(mirror, tmp_path, monkeypatch):
    """Put a model on the mirror, and its hashes in GluonNLP's tables."""

    def upload(section, stem, suffix, content):
        sha1 = hashlib.sha1(content).hexdigest()
        (mirror / section).mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(mirror / section / f"{stem}-{sha1[:8]}.zip", "w") as archive:
            archive.writestr(f"{stem}-{sha1[:8]}{suffix}", content)
        return sha1

    def publish(name):
        nlp, dataset, expected = gluonnlp(), zoo()[name].dataset, their_model(name, tmp_path)[1]
        params, vocab = ((tmp_path / f"{name}.{end}").read_bytes() for end in ("params", "vocab"))
        sha1 = upload("gluon/models", f"{name}_{dataset}", ".params", params)
        monkeypatch.setitem(mx.gluon.model_zoo.model_store._model_sha1, f"{name}_{dataset}", sha1)
        sha1 = upload("gluon/dataset/vocab", dataset, ".vocab", vocab)
        monkeypatch.setitem(nlp.data.utils._vocab_sha1, dataset, [sha1, ".vocab", {}])
        sha1 = upload("gluon/dataset/vocab", "ranks", ".json", "#version\na t\nĠ at\n".encode())
        ranks = (f"ranks-{sha1[:8]}.json", sha1)
        monkeypatch.setattr(nlp.data.GPT2BPETokenizer, "bpe_ranks_file_hash", ranks)
        return expected

    return publish


@pytest.mark.parametrize("name", SIZES)
def test_pretrained_models_give_gluonnlp_s_logits(name, publish, capsys):
    expected = publish(name)
    block, vocabulary = get_model(name)
    np.testing.assert_allclose(logits(block, name), expected, atol=1e-4)
    assert vocabulary.tokens == their_vocabulary(name).idx_to_token
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "text", "tokens"),
    [
        (LSTM, "the cats", ["the", "<unk>", "<eos>"]),
        ("bert_24_1024_16", "The cats", ["the", "cat", "##s"]),
        ("roberta_24_1024_16", "at at t", ["at", "Ġat", "Ġ", "t"]),
    ],
)
def test_pretrained_models_split_text_their_own_way(name, text, tokens, publish):
    publish(name)
    score = load_model(f"{name}:{zoo()[name].dataset}").score(text, per_token=True)
    assert [token for token, _ in score.per_token] == tokens


def test_the_cache_is_shared_with_gluonnlp(publish, mirror, tmp_path):
    expected, root = publish(LSTM), tmp_path / "home" / "models"
    theirs = partial(gluonnlp().model.get_model, LSTM, dataset_name="wikitext-2", pretrained=True)
    theirs(root=str(tmp_path / "other"), hparam_allow_override=True, **SIZES[LSTM])
    assert open_model(LSTM, CPU).context == "stream"
    assert {p.name for p in root.iterdir()} == {p.name for p in (tmp_path / "other").iterdir()}
    mirror.rename(tmp_path / "gone")
    np.testing.assert_allclose(logits(open_model(LSTM, CPU).block, LSTM), expected, atol=1e-4)


def test_a_damaged_cache_is_fetched_again(publish):
    expected, path = publish(LSTM), store.fetch_weights(LSTM, "wikitext-2")
    path.write_bytes(b"cut short")
    np.testing.assert_allclose(logits(open_model(LSTM, CPU).block, LSTM), expected, atol=1e-4)


@pytest.mark.parametrize("fault", ["wrong hash", "not a zip file", "404"])
def test_a_bad_download_says_where_to_put_the_file(fault, publish, mirror, tmp_path, cli):
    publish(LSTM)
    (archive,) = mirror.glob("gluon/models/*.zip")
    archive.unlink()
    if fault == "wrong hash":
        with zipfile.ZipFile(archive, "w") as other:
            other.writestr(f"{archive.stem}.params", "other weights")
    elif fault != "404":
        archive.write_text("<html>")
    outcome = cli("generate", LSTM)
    assert (outcome.code, outcome.out) == (2, "") and fault in outcome.err
    assert str(tmp_path / "home" / "models" / f"{archive.stem}.params") in outcome.err
    assert [path.suffix for path in (tmp_path / "home" / "models").iterdir()] == [".vocab"]


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_closed_or_silent_host_is_given_up(listens, cause, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        monkeypatch.setenv("MXNET_GLUON_REPO", f"http://127.0.0.1:{port.getsockname()[1]}")
        with pytest.raises(LmbucketError, match=f"{cause}.*home/models/wikitext-2-be36dc52.vocab"):
            open_model(LSTM, CPU)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (LSTM, {"mode": "gru", "tie_weights": False, "hidden_size": 5, "num_layers": 3}),
        ("awd_lstm_lm_600", {"tie_weights": False}),
        ("big_rnn_lm_2048_512", {"num_layers": 2}),
        ("big_rnn_lm_2048_512", {"num_layers": 2, "encode_dropout": 0}),
    ],
)
def test_local_files_need_no_name(name, sizes, tmp_path):
    _, expected = their_model(name, tmp_path, **sizes)
    block = open_model(tmp_path / f"{name}.params", CPU).block
    np.testing.assert_allclose(logits(block, name), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "sizes", "prefix", "message"),
    [
        (LSTM, {"mode": "rnn_relu"}, "rnn_relu", "tanh or relu.*rnn_relu:"),
        (LSTM, {"mode": "rnn_tanh"}, "rnn", "tanh or relu.*rnn: "),
        ("bert_24_1024_16", {"num_heads": 4}, "heads=4", "attention heads.*heads=N:"),
        (
            "bert_24_1024_16",
            {"num_heads": 2, "activation": "relu"},
            "heads=2,activation=relu",
            "attention heads",
        ),
    ],
)
def test_what_a_file_does_not_show_must_be_named(name, sizes, prefix, message, tmp_path):
    expected, path = their_model(name, tmp_path, **sizes)[1], tmp_path / f"{name}.params"
    for unnamed in [path] + [f"{LSTM}:{path}"] * (name == LSTM):
        with pytest.raises(LmbucketError, match=message):
            open_model(unnamed, CPU)
    block = open_model(f"{prefix}:{path}", CPU).block
    np.testing.assert_allclose(logits(block, name), expected, atol=1e-3)


def test_a_bert_with_a_zoo_models_sizes_has_its_heads():
    form = BertForm()
    for zoo_name in ("bert_12_768_12", "bert_24_1024_16"):
        theirs = getattr(gluonnlp().model.bert, f"{zoo_name}_hparams")
        shown = {"layers": theirs["num_layers"], "hidden": theirs["hidden_size"]}
        shown |= {"units": theirs["units"], "trained_heads": []}
        assert form.settle(shown, {}, None, "a.params")["heads"] == theirs["num_heads"]


def test_another_byte_level_vocabulary_is_not_split_by_robertas_merges(publish, tmp_path):
    publish(name := "roberta_24_1024_16")
    vocabulary = tmp_path / f"{name}.vocab"
    vocabulary.write_text(vocabulary.read_text().replace("0at", "0ta"))
    with pytest.raises(LmbucketError, match="RoBERTa's merges never make"):
        open_model(f"{name}:{tmp_path}/{name}.params", CPU)


def test_a_file_from_the_old_save_params_loads_under_its_zoo_name(tmp_path):
    block, expected = their_model(LSTM, tmp_path, embed_size=200, hidden_size=200)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        block.save_params(str(tmp_path / "old.params"))
    model = open_model(f"{LSTM}:{tmp_path}/old.params:{tmp_path}/{LSTM}.vocab", CPU)
    np.testing.assert_allclose(logits(model.block, LSTM), expected, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("standard_lstm", "no model folder.*choose from: standard_lstm_lm_200, "),
        (f"{LSTM}:ptb", "choose from: wikitext-2"),
        ("missing.params", "missing.params does not exist"),
        ("other.params", "no vocabulary beside it"),
        (f"cut.params:{LSTM}.vocab", "cut.params is damaged"),
        (f"other.params:{LSTM}.vocab", "does not hold a whole model"),
        (f"{LSTM}.params:short.txt", "short.txt has 4 tokens.*has 6"),
        (f"awd_lstm_lm_600:{LSTM}.params", "kind recurrent"),
        (f"gru:{LSTM}.params", "cells are lstm, not gru"),
        (f"layers=3:{LSTM}.params", "has layers=2, not 3"),
        (f"heads=3:{LSTM}.params", "unknown setting"),
        ("short.txt", "a file, not a model"),
        (".", "model.json"),
    ],
)
def test_mistaken_names_and_files_are_explained(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    their_model(LSTM, tmp_path)
    (tmp_path / "cut.params").write_bytes((tmp_path / f"{LSTM}.params").read_bytes()[:200])
    (tmp_path / "short.txt").write_text("the\n")
    mx.nd.save("other.params", {"dense.weight": mx.nd.ones(1)})
    with pytest.raises(LmbucketError, match=message):
        open_model(name, CPU)
