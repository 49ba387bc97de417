import json

import numpy as np
import pytest

from lmbucket.backend import gluonnlp, mx
from lmbucket.batching.language.sentences import BucketOptions, SentenceStream
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.models.folder import read_model, save_model
from lmbucket.models.language.task import LanguageTask
from lmbucket.models.recurrent.awd import DROP_RATES
from lmbucket.models.registry import preset_block, preset_config
from lmbucket.models.weights import get_weights, named_parameters, set_weights
from lmbucket.models.zoo.loading import get_model, zoo
from tests.inference.models import SMALL_BERT, random_model

IDS = np.random.default_rng(0).integers(1, 10, (6, 4))
THEIR_NAMES = {
    "embed_size": ("embed", "units"),
    "hidden_size": ("hidden",),
    "projection_size": ("projection",),
    "num_layers": ("layers",),
    "num_heads": ("heads",),
    "tie_weights": ("tie",),
    "embed_dropout": ("dropout",),
    "encode_dropout": ("dropout",),
    "token_type_vocab_size": ("segments",),
}


@pytest.mark.parametrize("name", [name for name, preset in zoo().items() if not preset.hub])
def test_each_name_has_gluonnlp_s_settings(name):
    module = gluonnlp().model.bert if "bert" in name else gluonnlp().model.language_model
    ours = vars(preset_config(name, 10))
    for setting, value in getattr(module, f"{name}_hparams").items():
        if setting not in ("mode", "word_embed"):
            assert [ours[n] for n in THEIR_NAMES.get(setting, [setting]) if n in ours] == [value]


def test_standard_lstms_take_the_packed_path():
    block, _ = get_model("standard_lstm_lm_200", {"a": 0, "b": 4})
    assert block.decoder.weight.shape == (5, 200)
    assert not block.runner(mx.cpu()).uses_operators


def test_get_model_takes_gluonnlp_s_vocabulary_and_spellings():
    vocab = gluonnlp().Vocab({"a": 1})
    sizes = {"embed_size": 4, "hidden_size": 5, "num_layers": 2, "hparam_allow_override": True}
    blocks = [get_model("awd_lstm_lm_600", vocab=vocab, seed=s, **sizes)[0] for s in (0, 0, 1)]
    first, again, other = (block(mx.nd.ones((3, 2)))[0].asnumpy() for block in blocks)
    assert first.shape == (3, 2, 5)
    assert (first == again).all() and (first != other).any()
    bert, returned = get_model("roberta_24_1024_16", vocab, tie=True, dropout=None, **SMALL_BERT)
    assert returned is vocab and isinstance(bert.bert, gluonnlp().model.RoBERTaModel)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("awd_lstm_lm_60", {}, "did you mean 'awd_lstm_lm_600'.*roberta_24_1024_16"),
        ("awd_lstm_lm_600", {"heads": 2}, "weight_drop"),
        ("awd_lstm_lm_600", {"weight_drop": 1}, "weight_drop"),
        ("big_rnn_lm_2048_512", {"tie": True}, "always has tie=False"),
    ],
)
def test_mistakes_list_the_choices(name, overrides, message):
    with pytest.raises(LmbucketError, match=message):
        preset_block(name, 10, **overrides)


def training_outputs(block, seed):
    mx.random.seed(seed)
    with mx.autograd.train_mode():
        return block(mx.nd.array(IDS))[0].asnumpy()


@pytest.mark.parametrize(
    ("kind", "rate"), [("big_rnn", "dropout"), *(("awd", rate) for rate in DROP_RATES)]
)
def test_each_dropout_acts_in_training_alone_and_follows_the_seed(kind, rate):
    plain = random_model(kind, dropout=0).block
    rates = dict.fromkeys(DROP_RATES if kind == "awd" else (), 0) | {rate: 0.5}
    block, expected = random_model(kind, **rates).block, training_outputs(plain, 0)
    np.testing.assert_allclose(block(mx.nd.array(IDS))[0].asnumpy(), expected, atol=1e-5)
    first, again, other = (training_outputs(block, seed) for seed in (1, 1, 2))
    assert (first == again).all()
    assert min(abs(first - expected).max(), abs(first - other).max()) > 1e-2


def test_dropout_acts_between_the_layers_of_a_standard_lstm():
    block = random_model("lstm", dropout=0.5).block
    block.embedding.weight.data()[:] = 0  # leaves its own dropout nothing to change
    states = [mx.nd.ones((4, 6))] * 4
    expected = block.features(mx.nd.array(IDS), states)[1]
    with mx.autograd.train_mode():
        found = block.features(mx.nd.array(IDS), states)[1]
    changed = [(a - b).abs().max().asscalar() > 1e-4 for a, b in zip(found, expected, strict=True)]
    assert changed == [False, False, True, True]


def test_awd_penalties_cover_real_tokens_alone():
    block, lengths = random_model("awd", dropout=0, alpha=2, beta=3).block, [6, 4, 1, 0]
    real = mx.nd.array(np.arange(6)[:, None] < lengths)
    features, _, penalty = block.training_features(mx.nd.array(IDS), block.begin_state(4), real)
    rows = [features.asnumpy()[:length, row] for row, length in enumerate(lengths)]
    expected = sum(2 * (row**2).sum() + 3 * (np.diff(row, axis=0) ** 2).sum() for row in rows) / 4
    assert penalty.asscalar() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["awd", "big_rnn"])
def test_gradients_match_finite_differences_under_dropout(kind):
    block = random_model(kind).block
    start = get_weights(block)

    def loss():
        mx.random.seed(5)
        with mx.autograd.record():
            features, _, penalty = block.training_features(
                mx.nd.array(IDS), block.begin_state(4), mx.nd.ones(IDS.shape)
            )
            return block.decoder(features).sin().sum() + (0 if penalty is None else penalty)

    loss().backward()
    gradients = {name: p.grad().asnumpy() for name, p in named_parameters(block).items()}
    for name, gradient in gradients.items():
        size, ends = np.linalg.norm(gradient), []
        for step in (0.01, -0.01):
            set_weights(block, start | {name: start[name] + step * gradient / size}, "test")
            ends.append(loss().asscalar())
        assert (ends[0] - ends[1]) / 0.02 == pytest.approx(size, rel=0.03, abs=2e-3), name


@pytest.mark.parametrize("kind", ["awd", "big_rnn"])
def test_models_learn_from_a_stream_and_survive_their_folder(kind, tmp_path):
    model = random_model(kind, spread=0.3)
    store = Store.from_sentences([[3, 4, 5], [3, 4], [3, 4, 5, 6]] * 2, model.tokenizer)
    batch = SentenceStream(store, BucketOptions(batch_size=8, buckets=(5,))).batch_at(0)
    task = LanguageTask(model.block, True, "float32", None)
    parameters = model.block.collect_params()
    parameters.setattr("grad_req", "add")
    adam = mx.optimizer.get_updater(mx.optimizer.Adam(learning_rate=0.1))
    before = task.measure(batch, mx.cpu())["nll"]
    for step in range(30):
        parameters.zero_grad()
        mx.nd.waitall()
        task.accumulate(batch, mx.cpu(), {"next_token": 1 / task.tokens(batch)}, step)
        for number, parameter in enumerate(parameters.values()):
            adam(number, parameter.grad(), parameter.data())
        mx.nd.waitall()
    after = task.measure(batch, mx.cpu())["nll"]
    assert after < 0.6 * before
    save_model(tmp_path, model)
    again = LanguageTask(read_model(tmp_path, [mx.cpu()]).block, True, "float32", None)
    assert again.measure(batch, mx.cpu())["nll"] == after


def test_the_command_lists_every_model(cli):
    models = json.loads(cli("zoo", "list", "--json").out)["models"]
    assert tuple(model["name"] for model in models) == tuple(zoo())
    assert models[0]["datasets"] == ["wikitext-2"] and all(model["datasets"] for model in models)
    assert set(zoo()) <= set(cli("zoo", "list").out.split())
