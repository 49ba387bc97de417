"""Stored graphs on long texts, against the Gluon blocks that they were traced from."""

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.inference.loaded import LoadedModel
from lmbucket.kernels import fused_softmax
from lmbucket.models.folder import Model
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.models.graphs.inputs import GraphInputs
from lmbucket.models.own.network import OwnConfig, OwnLM
from lmbucket.models.weights import get_weights, named_parameters, set_weights
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

nn = mx.gluon.nn
TOKENIZER = Tokenizer(Vocabulary(["<pad>", "<unk>", "<eos>", *"abcdefgh"]), TextRules())
WORDS, WIDTH, POSITIONS, EOS = 11, 4, 20, 2


class Block(mx.gluon.HybridBlock):
    """Time-major. `place` gives what is added to the embeddings, and `end` the logits."""

    def __init__(self, place=None, end=None, words=WORDS):
        super().__init__()
        self.place, self.end = place, end
        with self.name_scope():
            self.embedding = nn.Embedding(words, WIDTH)
            self.table = self.params.get("table", shape=(POSITIONS, WIDTH))
            self.rnn = mx.gluon.rnn.GRU(WIDTH, input_size=WIDTH)
            self.out = nn.Dense(WORDS, flatten=False, in_units=WIDTH)
        self.initialize(mx.init.Normal(0.7))

    def hybrid_forward(self, F, ids, table):
        embedded = self.embedding(ids)
        if self.place:
            embedded = F.broadcast_add(embedded, self.place(F, ids, embedded, table))
        hidden = self.rnn(embedded)
        return self.end(F, self.out, hidden, embedded, table) if self.end else self.out(hidden)


def stored(block, lengths=(0,)):
    parameters, weights = named_parameters(block), get_weights(block)
    names = {"data": "data"} | {parameter.name: name for name, parameter in parameters.items()}
    graph = SymbolGraph.parse(block(mx.sym.var("data")).tojson(), names)
    shapes = {name: array.shape for name, array in weights.items() if name in graph.variables}
    graphs = dict.fromkeys(lengths, graph.text)
    copy = OwnLM(OwnConfig(WORDS, GraphInputs("TN", "float32", []), 0, None, False, shapes, graphs))
    set_weights(copy, weights, "test", [mx.cpu()])
    return LoadedModel(Model(copy, TOKENIZER))


def text_of(length):
    return " ".join(np.random.default_rng(length).choice(list("abcdefgh"), length))


def gluon_losses(block, text, window=None):
    ids = [EOS, *TOKENIZER.encode(text), EOS]
    inputs, window = mx.nd.array(ids[:-1]).reshape((-1, 1)), window or len(ids)
    pieces = [block(inputs[start : start + window]) for start in range(0, len(inputs), window)]
    logits = mx.nd.concat(*(piece.reshape((-1, WORDS)) for piece in pieces), dim=0)
    return -logits.log_softmax().asnumpy()[range(len(inputs)), ids[1:]]


def assert_scores(model, block, texts, window=None):
    for text, score in zip(texts, model.score(texts, per_token=True), strict=True):
        losses = [loss for _, loss in score.per_token]
        np.testing.assert_allclose(losses, gluon_losses(block, text, window), atol=1e-4)


def steps(F, embedded):
    return F.contrib.arange_like(embedded, axis=0).expand_dims(1)


PLACES = {
    "Embedding": lambda F, _, e, table: F.Embedding(steps(F, e), table, POSITIONS, WIDTH),
    "take": lambda F, _, e, table: table.take(steps(F, e)),
    "take from the end": lambda F, _, e, table: table.take(POSITIONS - 1 - steps(F, e)),
    "slice": lambda F, _, e, table: F.slice_like(table, e, axes=0).expand_dims(1),
    "counted": lambda F, ids, _, table: table.take(F.cumsum(ids > 0, axis=0) - 1),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_text_is_read_in_windows_that_fit_the_positions(name, caplog):
    block = Block(PLACES[name])
    model = stored(block)
    assert_scores(model, block, [text_of(17), text_of(19)])
    assert "pieces" not in caplog.text
    assert_scores(model, block, [text_of(60), text_of(3), text_of(20)], POSITIONS)
    assert caplog.text.count("texts over 20 tokens are read in pieces") == 1


def test_generation_past_the_positions_reads_the_same_windows(caplog):
    block, text = Block(PLACES["Embedding"]), text_of(25)
    scorer, losses = stored(block).scorer(), []
    logprobs, state = scorer.start(1)
    for word in [*TOKENIZER.encode(text), EOS]:
        losses.append(-logprobs[0, word])
        logprobs, state = scorer.step(state, [word])
    np.testing.assert_allclose(losses, gluon_losses(block, text, POSITIONS), atol=1e-4)
    assert "read in pieces" in caplog.text


@pytest.mark.parametrize("lengths", [(0,), (8, 16)])
def test_a_graph_that_looks_ahead_gives_no_score(lengths):
    model = stored(Block(lambda F, _, embedded, table: F.reverse(embedded, 0)), lengths)
    for use in (lambda: model.score("a b"), lambda: model.generate("a")):
        with pytest.raises(LmbucketError, match="looks ahead"):
            use()


def test_a_bucket_that_overruns_the_positions_is_not_used():
    block = Block(PLACES["Embedding"])
    assert_scores(stored(block, (8, 16, 32)), block, [text_of(40)], 16)


def test_a_table_that_is_too_small_for_the_words_is_an_error():
    with pytest.raises(LmbucketError, match=r"embedding\.weight has 5 rows"):
        stored(Block(words=5)).score("h")


def tied(F, out, hidden, embedded, table):
    return F.dot(hidden, table.slice_axis(0, 0, WORDS), transpose_b=True)


def with_a_bias(F, out, hidden, embedded, table):
    bias = table.reshape((-1,)).slice_axis(0, 0, WORDS)
    return F.broadcast_add(out(hidden), bias.reshape((1, 1, -1)))


ENDS = {
    "halved": lambda F, out, h, *_: out(h) / 2,
    "capped": lambda F, out, h, *_: F.tanh(out(h) / 3).reshape((-1, WORDS)) * 3,
    "normalised": lambda F, out, h, *_: F.log(F.softmax(out(h), axis=2)),
    "turned": lambda F, out, h, *_: (out(h.swapaxes(0, 1)) * 2).swapaxes(0, 1),
    "two products": lambda F, out, h, e, _: out(h) + out(e.swapaxes(0, 1)).swapaxes(0, 1),
    "gated": lambda F, out, h, e, _: F.broadcast_mul(out(h), e.mean(axis=2, keepdims=True)),
    "tied": tied,
    "with a bias": with_a_bias,
}


@pytest.fixture
def logit_rows(monkeypatch):
    """The rows of each array of logits that one of MXNet's cached graphs returns."""
    rows, call = [], mx.nd.CachedOp.__call__

    def counted(*arguments):
        outputs = call(*arguments)
        for array in outputs if isinstance(outputs, list) else [outputs]:
            if array.shape[-1] == WORDS:
                rows.append(array.size // WORDS)
        return outputs

    monkeypatch.setattr(mx.nd.CachedOp, "__call__", counted)
    monkeypatch.setattr(fused_softmax, "BLOCK_TOKENS", 16)
    return rows


@pytest.mark.parametrize("name", ENDS)
def test_logits_are_made_a_few_rows_at_a_time(name, logit_rows):
    block = Block(end=ENDS[name])
    model = stored(block)
    assert_scores(model, block, [text_of(100), text_of(97), "a"])
    assert 0 < max(logit_rows) <= 16
    assert model.generate("a", max_length=3)


def test_logits_that_cannot_be_cut_are_made_whole_or_refused(monkeypatch):
    block = Block(end=lambda F, out, h, *_: F.cumsum(out(h), axis=0) / 9)
    model = stored(block)
    assert_scores(model, block, [text_of(30), text_of(28)])
    monkeypatch.setattr("lmbucket.resources.free_memory", lambda: 50_000)
    with pytest.raises(LmbucketError, match=r"reading 1,000 tokens .* shorter lines"):
        model.score(text_of(999))


def test_weights_in_new_arrays_are_read():
    model = stored(Block())
    before = model.score("a b").logprob
    model.block.collect_params().reset_ctx(mx.cpu())
    model.block.params["out.bias"].set_data(mx.nd.arange(WORDS))
    assert model.score("a b").logprob != before


@pytest.mark.parametrize("end", [None, ENDS["halved"], tied])
def test_each_weight_is_packed_once_for_each_change(end, packings):
    block, texts = Block(end=end), [text_of(3), text_of(30)]
    model = stored(block)
    theirs = named_parameters(block)
    for name, parameter in named_parameters(model.block).items():
        for changed in (parameter, theirs[name]):
            changed.data()[:] *= -1.2
        assert_scores(model, block, texts)
        assert packings
        packings.clear()
        assert_scores(model, block, texts[::-1])
        assert not packings


def test_a_scorer_that_is_held_never_mixes_old_and_new_weights():
    model = stored(Block())
    scorer = model.scorer()
    scorer.read([[3, 4, 5]])
    for parameter in model.block.collect_params().values():
        parameter.data()[:] *= -1.2
    held, _ = scorer.read([[3, 4, 5]])
    assert np.array_equal(held, model.scorer().read([[3, 4, 5]])[0])


def test_a_weight_that_the_graph_works_out_is_packed_at_each_pass():
    def from_the_batch(F, out, hidden, embedded, table):
        weight = F.broadcast_mul(table.slice_axis(0, 0, WORDS), F.ones_like(hidden).sum() / 99)
        return F.FullyConnected(hidden, weight, num_hidden=WORDS, no_bias=True, flatten=False)

    block = Block(end=from_the_batch)
    model = stored(block)
    for length in (7, 15, 7):  # which fill their windows
        assert_scores(model, block, [text_of(length)])
