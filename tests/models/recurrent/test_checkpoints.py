"""Checkpoints that stock MXNet wrote give the probabilities that stock MXNet gives."""

import json

import numpy as np
import pytest

from lmbucket import LmbucketError, load_model, train
from lmbucket.backend import mx

LINES = ["a b c d", "c", "d a a"]
WORDS = {"\n": 0, "a": 1, "b": 2, "c": 3, "d": 4}
cells = mx.rnn


def stacked(*layers):
    stack = cells.SequentialRNNCell()
    for layer in layers:
        stack.add(layer)
    return stack


CELLS = {
    "lstm": lambda: stacked(*(cells.LSTMCell(6, f"lstm_l{n}_") for n in range(11))),
    "gru": lambda: stacked(*(cells.GRUCell(6, f"gru_l{n}_") for n in range(2))),
    "relu": lambda: cells.RNNCell(6, "relu", "rnn_l0_"),
    "fused lstm": lambda: cells.FusedRNNCell(6, 2, "lstm"),
    "fused gru": lambda: cells.FusedRNNCell(6, 3, "gru"),
    "fused tanh": lambda: cells.FusedRNNCell(6, 2, "rnn_tanh"),
    "stacked": lambda: stacked(*(cells.FusedRNNCell(6, prefix=f"lstm_l{n}_") for n in range(2))),
}


def checkpoint(folder, cell, words=WORDS, unpacked=True):
    """The model's name, and a function from ids to each next id's log-probability."""

    def symbol(length):
        flow = mx.sym.Embedding(
            mx.sym.var("data"), input_dim=len(words), output_dim=4, name="embed"
        )
        cell.reset()
        flow, _ = cell.unroll(length, flow, merge_outputs=True)
        width = -1, 12 if getattr(cell, "_bidirectional", False) else 6
        logits = mx.sym.FullyConnected(flow.reshape(width), num_hidden=len(words), name="pred")
        return logits.log_softmax(), ["data"], None

    module, rng = mx.mod.BucketingModule(symbol, 5), np.random.default_rng(0)
    module.bind([("data", (1, 5))], for_training=False)
    module.init_params(mx.init.Zero())
    weights = {
        n: mx.nd.array(rng.normal(0, 0.7, a.shape)) for n, a in module.get_params()[0].items()
    }
    module.set_params(weights, {})
    cells.save_rnn_checkpoint([cell] * unpacked, str(folder / "lm"), 3, symbol(5)[0], weights, {})
    (folder / "words.json").write_text(json.dumps(words))

    def stock(ids):
        data = mx.nd.array([ids[:-1]])
        module.forward(
            mx.io.DataBatch([data], bucket_key=data.size, provide_data=[("data", data.shape)])
        )
        return module.get_outputs()[0].asnumpy()[range(data.size), ids[1:]]

    return f"{folder}/lm-0003.params:{folder}/words.json", stock


@pytest.mark.parametrize("unpacked", [True, False])
@pytest.mark.parametrize("kind", CELLS)
def test_a_bucketing_checkpoint_scores_as_the_stock_module(kind, unpacked, tmp_path):
    name, stock = checkpoint(tmp_path, CELLS[kind](), unpacked=unpacked)
    for line, score in zip(LINES, load_model(name).score(LINES, per_token=True), strict=True):
        targets, losses = zip(*score.per_token, strict=True)
        assert targets == (*line.split()[1:], "\n")
        np.testing.assert_allclose(losses, -stock([*map(WORDS.get, line.split()), 0]), atol=1e-4)


@pytest.mark.parametrize(
    ("words", "ids"),
    [
        ({"\n": 0, "a": 1, "a\n": 2, "c": 3, "d\n": 4}, [[3, 1, 2, 0], [1, 4, 0]]),
        ({"\n": -1, "a": 0, "b": 1, "c": 2, "d": 3}, [[2, 0, 0], [0, 3]]),
        ({" ": 0, "a": 1, "<eos>": 2, "c": 3, "d": 4}, [[3, 1, 1, 0], [1, 4, 0]]),
    ],
)
def test_text_is_framed_as_the_vocabulary_shows_that_it_was(words, ids, tmp_path):
    name, stock = checkpoint(tmp_path, CELLS["gru"](), words)
    model = load_model(name)
    found = [(score.logprob, score.tokens) for score in model.score(["c a a", "a d"])]
    assert found == [(pytest.approx(stock(own).sum(), abs=1e-4), len(own) - 1) for own in ids]
    assert not any("\n" in text for text in model.generate(["a", "c"], count=9, max_length=5))


def test_every_command_and_init_take_it_and_keep_its_framing(tmp_path, cli):
    name, stock = checkpoint(tmp_path, CELLS["fused lstm"]())
    (text := tmp_path / "text").write_text("\n".join(LINES))
    nll = -sum(stock([*map(WORDS.get, line.split()), 0]).sum() for line in LINES)
    assert cli("export", name, "--out", tmp_path / "copy.params").code == 0
    still = train(init=name, train=text, valid=text, out=tmp_path / "run", epochs=1, lr=1e-30)
    assert (still["tokens"], still["valid"]["text"]["nll"]) == (8, pytest.approx(nll))
    for own in (name, tmp_path / "run", tmp_path / "copy.params"):
        result = json.loads(cli("eval", own, text, "--json").out)
        assert (result["tokens"], result["nll"]) == (8, pytest.approx(nll))
    scorer, found = load_model(name).scorer(), []
    logprobs, state = scorer.start(1)
    for word in (4, 1, 0):
        found.append(logprobs[0, word])
        logprobs, state = scorer.step(state, [word])
    np.testing.assert_allclose(found, [0, *stock([4, 1, 0])], atol=1e-4)


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (lambda: cells.RNNCell(6, "relu", "rnn_l0_"), "rnn_relu"),
        (lambda: cells.RNNCell(6, "tanh", "rnn_l0_"), "rnn"),
        (lambda: cells.FusedRNNCell(6, 4, "rnn_relu", prefix="body_"), "rnn_relu"),
    ],
)
def test_without_its_symbol_a_plain_cell_must_be_named(cell, name, tmp_path):
    path, stock = checkpoint(tmp_path, cell(), unpacked=False)
    with pytest.raises(LmbucketError, match=f"its cells are {name}, not"):
        load_model(f"{'rnn' if name == 'rnn_relu' else 'rnn_relu'}:{path}")
    (tmp_path / "lm-symbol.json").unlink()
    with pytest.raises(LmbucketError, match="tanh or relu"):
        load_model(path)
    expected = stock([*map(WORDS.get, LINES[0].split()), 0]).sum()
    assert load_model(f"{name}:{path}").score(LINES[0]).logprob == pytest.approx(expected, 1e-4)


def test_a_fused_vector_that_fits_two_cells_must_be_named(tmp_path):
    shapes = {"embed_weight": (5, 6), "pred_weight": (5, 6), "pred_bias": (5,)}
    shapes["body_parameters"] = (12 * 6 * 14,)  # three layers of four gates, or four of three
    mx.nd.save(str(tmp_path / "lm.params"), {n: mx.nd.ones(shape) for n, shape in shapes.items()})
    (tmp_path / "words.json").write_text(json.dumps(["\n", *"abcd"]))
    path = f"{tmp_path}/lm.params:{tmp_path}/words.json"
    with pytest.raises(LmbucketError, match="fits the cells lstm and gru"):
        load_model(path)
    assert [load_model(f"{cell}:{path}").block.config.layers for cell in ("lstm", "gru")] == [3, 4]


def test_a_plain_cell_with_another_activation_is_refused(tmp_path):
    with pytest.raises(LmbucketError, match="its cells use softrelu"):
        load_model(checkpoint(tmp_path, cells.RNNCell(6, "softrelu", "rnn_l0_"))[0])


def time_major_checkpoint(folder, mode="lstm", saved_state=None, **settings):
    """As the time-major example: the bare operator, whose states are data."""
    words = {" ": 0, "a": 1, "<eos>": 2, "c": 3, "d": 4}
    embedded = mx.sym.Embedding(mx.sym.var("data"), input_dim=5, output_dim=4, name="embed")
    vector = mx.sym.var("LSTM_bias")
    hidden = mx.sym.RNN(
        embedded, vector, state_size=6, num_layers=2, mode=mode, name="LSTM", **settings
    )
    logits = mx.sym.FullyConnected(hidden.reshape((-3, 0)), num_hidden=5, name="pred")
    symbol = mx.sym.SoftmaxOutput(logits.reshape((-1, 1, 5)), preserve_shape=True, name="softmax")
    executor, rng = symbol.simple_bind(mx.cpu(), "null", data=(3, 1)), np.random.default_rng(0)
    weights = {n: a for n, a in executor.arg_dict.items() if n.endswith(("weight", "bias"))}
    for array in weights.values():
        array[:] = rng.normal(0, 0.7, array.shape)
    if saved_state is not None:
        weights["LSTM_state"] = mx.nd.full((2, 1, 6), saved_state)
    mx.model.save_checkpoint(str(folder / "lm"), 2, symbol, weights, {})
    (folder / "words.json").write_text(json.dumps(words))
    chances = executor.forward(data=mx.nd.array([[3], [1], [4]]))[0].asnumpy()
    logprob = np.log(chances[range(3), 0, [1, 4, 0]]).sum()
    return f"{folder}/lm-0002.params:{folder}/words.json", logprob


@pytest.mark.parametrize("settings_key", ["attrs", "attr", "param"])
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_relu"])
def test_a_fused_vector_is_found_by_its_place_in_the_symbol(mode, settings_key, tmp_path):
    name, logprob = time_major_checkpoint(tmp_path, mode)
    symbol = tmp_path / "lm-symbol.json"
    symbol.write_text(symbol.read_text().replace('"attrs"', f'"{settings_key}"'))
    assert load_model(name).score("c a d").logprob == pytest.approx(logprob, abs=1e-4)


def test_a_time_major_checkpoint_needs_its_symbol_one_direction_and_zero_states(tmp_path):
    name, logprob = time_major_checkpoint(tmp_path, saved_state=0)
    assert load_model(name).score("c a d").logprob == pytest.approx(logprob, abs=1e-4)
    (tmp_path / "lm-symbol.json").unlink()
    with pytest.raises(LmbucketError, match=r"LSTM_bias .* PREFIX-symbol\.json"):
        load_model(name)
    with pytest.raises(LmbucketError, match="holds LSTM_state"):
        load_model(time_major_checkpoint(tmp_path, saved_state=1)[0])
    with pytest.raises(LmbucketError, match="bidirectional"):
        load_model(time_major_checkpoint(tmp_path, bidirectional=True)[0])


def test_a_symbol_with_a_damaged_link_is_named(tmp_path):
    name, _ = time_major_checkpoint(tmp_path)
    symbol = json.loads((tmp_path / "lm-symbol.json").read_text())
    symbol["nodes"][2]["inputs"][0][0] = None
    (tmp_path / "lm-symbol.json").write_text(json.dumps(symbol))
    with pytest.raises(LmbucketError, match=r"lm-symbol\.json is not a symbol"):
        load_model(name)


class WordModel(mx.gluon.Block):
    def __init__(self, layer, tied):
        super().__init__()
        with self.name_scope():
            self.encoder, self.rnn = mx.gluon.nn.Embedding(5, 6), layer()
            shared = self.encoder.params if tied else None
            self.decoder = mx.gluon.nn.Dense(5, in_units=6, params=shared)

    def forward(self, ids):
        return self.decoder(self.rnn(self.encoder(ids)).reshape((-1, 6)))


@pytest.mark.filterwarnings("ignore:save_params")
@pytest.mark.parametrize("save", ["save_parameters", "save_params"])
@pytest.mark.parametrize(
    ("layer", "tied", "cell"), [("LSTM", True, ""), ("GRU", False, ""), ("RNN", False, "rnn_relu:")]
)
def test_gluons_word_model_is_read_as_a_stream(layer, tied, cell, save, tmp_path):
    block = WordModel(lambda: getattr(mx.gluon.rnn, layer)(6, 2), tied)
    block.initialize(mx.init.Normal(0.5))
    ids = np.array([0, 1, 2, 0, 3, 0])
    logprobs = block(mx.nd.array(ids[:-1, None])).log_softmax().asnumpy()
    getattr(block, save)(str(tmp_path / "model.params"))
    words = {word.replace("\n", "<eos>"): number for word, number in WORDS.items()}
    (tmp_path / "words.json").write_text(json.dumps(words))
    (tmp_path / "text").write_text("a b\nc\n")
    model = load_model(f"{cell}{tmp_path}/model.params:{tmp_path}/words.json")
    nll = -logprobs[range(5), ids[1:]].sum()
    assert model.evaluate(tmp_path / "text")["nll"] == pytest.approx(nll, rel=1e-5)
    assert model.block.config.tie == tied


def test_what_would_score_wrongly_is_refused(tmp_path):
    residual = stacked(cells.LSTMCell(6, "l0_"), cells.ResidualCell(cells.LSTMCell(6, "l1_")))
    for cell, message in [
        (cells.FusedRNNCell(6, bidirectional=True), "bidirectional"),
        (residual, "path round"),
    ]:
        with pytest.raises(LmbucketError, match=message):
            load_model(checkpoint(tmp_path, cell)[0])
    name, _ = checkpoint(tmp_path, CELLS["gru"]())
    for words in ({"a": 1}, WORDS | {"e": 4}, WORDS | {"e": 5}, {"a": "1"}):
        (tmp_path / "words.json").write_text(json.dumps(words))
        with pytest.raises(LmbucketError, match=r"words\.json"):
            load_model(name)


def test_the_oldest_examples_hand_written_lstm_keeps_its_order_of_gates(tmp_path):
    shapes = {"embed_weight": (4, 2), "cls_weight": (4, 3), "cls_bias": 4}
    shapes |= {
        "l0_i2h_weight": (12, 2),
        "l0_h2h_weight": (12, 3),
        "l0_i2h_bias": 12,
        "l0_h2h_bias": 12,
    }
    rng = np.random.default_rng(0)
    own = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    mx.nd.save(
        str(tmp_path / "lm-0001.params"), {f"arg:{n}": mx.nd.array(a) for n, a in own.items()}
    )
    (tmp_path / "words.json").write_text(json.dumps({"\n": 0, "a": 1, "b": 2, "c": 3}))
    h, c, expected = np.zeros(3), np.zeros(3), 0.0
    for word, label in [(1, 2), (2, 3), (3, 0)]:
        gates = own["l0_i2h_weight"] @ own["embed_weight"][word] + own["l0_h2h_weight"] @ h
        gates += own["l0_i2h_bias"] + own["l0_h2h_bias"]
        enter, _, forget, leave = np.split(1 / (1 + np.exp(-gates)), 4)
        c = forget * c + enter * np.tanh(gates[3:6])
        h = leave * np.tanh(c)
        logits = own["cls_weight"] @ h + own["cls_bias"]
        expected += logits[label] - np.logaddexp.reduce(logits)
    model = load_model(f"{tmp_path}/lm-0001.params:{tmp_path}/words.json")
    assert model.score("a b c").logprob == pytest.approx(expected, abs=1e-5)
