"""A stored block generates with kept state, and gives what reading the whole text would."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError, WindowIter, load_model
from lmbucket.backend import mx
from lmbucket.kernels.recurrent import PackedRecurrent
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.own.stepping import Way
from lmbucket.models.registry import preset_block
from lmbucket.models.transformer.packed import PackedTransformer
from tests.inference.models import KINDS
from tests.training.module import blocks, fused_blocks
from tests.training.module.blocks import Hybrid, nn, rnn

pytestmark = pytest.mark.usefixtures("no_report")
FIXTURES = Path(__file__).parents[2] / "fixtures"
TEXT = FIXTURES / "run-v1" / "text.txt"


def sentences():
    return BucketSentenceIter.from_corpus(TEXT, 4, [5, 9])


def windows():
    return WindowIter.from_corpus(TEXT, 4, 3, init_states=blocks.lstm_states(2))


WORDS = sentences().vocab_size


def from_the_zoo(kind):
    name, settings = KINDS[kind]
    return preset_block(name, WORDS, **settings)


def positioned(self, F, flow):
    places = self.positions(F.contrib.arange_like(flow, axis=0)).expand_dims(1)
    return self.decoder(self.rnn(F.broadcast_add(flow, places))) / 2


def shifted(self, F, flow):
    """Each output needs the recurrent layer's output before it, which is not kept."""
    flow = self.rnn(flow)
    before = F.concat(F.zeros_like(flow.slice_axis(0, 0, 1)), flow, dim=0).slice_axis(0, 0, -1)
    return self.decoder(flow + before)


def lagged(self, F, flow):
    """It sees the word 12 before, which is further back than a short trial would reach."""
    zeros = F.zeros_like(flow.slice_axis(0, 0, 1))
    return self.decoder(self.rnn(flow + F.concat(*[zeros] * 12, flow, dim=0).slice_axis(0, 0, -12)))


def as_a_list(self, F, flow, lengths):
    outputs, _ = self.cell.unroll(self.bucket_key, flow, None, "TNC", False, lengths)
    return self.decoder(F.stack(*outputs))


# The block, its data, and the way in which it must generate.
CASES = {
    "cells": (lambda: fused_blocks.unrolled(WORDS, 0.2), sentences, Way.NEW_TOKENS),
    "layer": (lambda: Hybrid(blocks.plain, WORDS, rnn=rnn.GRU(8, 2)), sentences, Way.NEW_TOKENS),
    "windows": (lambda: blocks.WordModel(WORDS), windows, Way.NEW_TOKENS),
    "big_rnn": (lambda: from_the_zoo("big_rnn"), sentences, Way.NEW_TOKENS),
    "gpt": (lambda: from_the_zoo("gpt"), sentences, Way.IN_PLACE),
    "llama": (lambda: from_the_zoo("llama"), sentences, Way.IN_PLACE),
    "causal": (lambda: fused_blocks.causal(WORDS, 0.2), sentences, Way.IN_PLACE),
    "positions": (
        lambda: Hybrid(positioned, WORDS, rnn=rnn.LSTM(8), positions=nn.Embedding(20, 8)),
        sentences,
        Way.IN_PLACE,
    ),
    "a list": (
        lambda: fused_blocks.Keyed(as_a_list, WORDS, cell=rnn.LSTMCell(8)),
        sentences,
        Way.IN_PLACE,
    ),
    "lagged": (lambda: Hybrid(lagged, WORDS, rnn=rnn.GRU(8)), sentences, Way.IN_PLACE),
    "shifted": (lambda: Hybrid(shifted, WORDS, rnn=rnn.GRU(8)), sentences, Way.READ_AGAIN),
}


def stored(name, folder):
    make, data, _ = CASES[name]
    block = make()
    BucketingModule(block).fit(data(), out=folder, initializer=mx.init.Normal(0.5))
    return block, load_model(folder)


@pytest.mark.parametrize("name", CASES)
def test_steps_and_selections_give_what_reading_the_whole_texts_does(name, tmp_path, monkeypatch):
    _, model = stored(name, tmp_path)
    scorer, rng = model.scorer(), np.random.default_rng(0)
    assert scorer.way is CASES[name][2]
    texts = [rng.integers(1, WORDS, length).tolist() for length in (0, 2, 7)]
    _, state = scorer.read(texts)
    tokens = []
    for kernel in (PackedRecurrent, PackedTransformer):

        def counting(self, *given, forward=kernel.forward, **options):
            tokens.append(len(next(own for own in given if isinstance(own, np.ndarray))))
            return forward(self, *given, **options)

        monkeypatch.setattr(kernel, "forward", counting)
    for _ in range(30):  # which is past every bucket, and every table of positions
        rows, ids = rng.integers(3, size=3), rng.integers(1, WORDS, 3)
        texts = [[*texts[row], word] for row, word in zip(rows, ids, strict=True)]
        tokens.clear()
        parts = [scorer.select(state, some) for some in (rows[:1], rows[1:])]
        logprobs, state = scorer.step(scorer.join(parts), ids)
        assert (max(tokens) <= 3) == (name != "shifted")
        opened = [np.array([model.tokenizer.vocabulary.eos_id, *text]) for text in texts]
        np.testing.assert_allclose(logprobs, log_softmax(scorer.next_logits(opened)), atol=2e-5)


@pytest.mark.parametrize(("name", "length"), [("cells", 40), ("causal", 20), ("gpt", 20)])
def test_the_fused_graph_scores_as_the_block_does_on_arrays(name, length, tmp_path):
    block, model = stored(name, tmp_path)
    eos, words = model.tokenizer.vocabulary.eos_id, TEXT.read_text().split() * 2
    text = " ".join(words[: length - 1])
    ids = [eos, *model.tokenizer.encode(text), eos]
    block.bucket_key = length
    logits = block(mx.nd.array(ids[:-1]).expand_dims(1))
    logits = logits[0] if name == "gpt" else logits
    expected = logits[:, 0].log_softmax().pick(mx.nd.array(ids[1:])).sum().asscalar()
    assert model.score(text).logprob == pytest.approx(expected, rel=1e-5)


def test_an_export_has_the_plain_graph_or_is_refused(tmp_path):
    block, model = stored("causal", tmp_path / "causal")
    model.export(tmp_path / "net", format="symbol")
    files = str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params")
    ids = mx.nd.array(np.random.default_rng(0).integers(WORDS, size=(6, 2)))
    with pytest.warns(UserWarning, match="Cannot decide type"):
        exported = mx.gluon.SymbolBlock.imports(*files)
    np.testing.assert_allclose(exported(ids).asnumpy(), block(ids).asnumpy(), atol=1e-5)
    with pytest.raises(LmbucketError, match="a graph for each bucket"):
        stored("cells", tmp_path / "cells")[1].export(tmp_path / "net", format="symbol")


def test_only_a_folder_with_fused_layers_needs_version_2(tmp_path):
    for name, version in (("layer", 1), ("cells", 2)):
        stored(name, tmp_path / name)
        assert json.loads((tmp_path / name / "model.json").read_text())["version"] == version


def version_2_fit(out, **options):
    """A cell under `unroll`, a stepped one and a Transformer cell, in one block."""

    def body(self, F, flow, lengths):
        flow, _ = self.cell.unroll(self.bucket_key, flow, None, "TNC", True, lengths)
        rows = flow.reshape((-1, 8))
        flow = self.stepped(rows, [rows])[0].reshape_like(flow)
        return causal_body(self, F, flow, lengths)

    block = fused_blocks.causal(WORDS, 0.2, positions=9)
    causal_body, block.body = block.body, body
    block.cell, block.stepped = rnn.RNNCell(8), rnn.GRUCell(8)
    return BucketingModule(block).fit(sentences(), num_epoch=2, out=out, **options)


def test_a_version_2_folder_scores_as_it_did_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "own-v2", tmp_path / "run")
    assert load_model(folder).evaluate(TEXT)["nll"] == pytest.approx(110.53714, rel=1e-5)
    assert [epoch["nll"] for epoch in version_2_fit(folder)] == pytest.approx(
        [108.8329, 105.8535], rel=1e-4
    )
