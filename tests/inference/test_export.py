import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from lmbucket.backend import gluonnlp, mx
from lmbucket.batching.pairs.framing import encode_sequence
from lmbucket.errors import LmbucketError
from lmbucket.inference.loaded import LoadedModel, load_model
from lmbucket.models.folder import Model
from lmbucket.models.sources import open_model
from lmbucket.tokenization.splitting import TextRules
from tests.bert_support import TOKENIZER, tiny_network
from tests.hub_variants import FIXTURES
from tests.inference.models import KINDS, RECURRENT, random_model


def runner(model, form, tmp_path):
    """Export, and return a function from named NumPy inputs to outputs, without lmbucket."""
    path = tmp_path / "exported"
    LoadedModel(model).export(path, form)
    names = json.loads((tmp_path / "exported.export.json").read_text())["details"]["inputs"]
    if form == "onnx":
        onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
        onnx.checker.check_model(str(path), full_check=True)
        session = onnxruntime.InferenceSession(str(path))
        return lambda inputs: session.run(None, {name: inputs[name] for name in names})
    block = mx.gluon.SymbolBlock.imports(f"{path}-symbol.json", names, f"{path}-0000.params")

    def run(inputs):
        outputs = block(*[mx.nd.array(inputs[name]) for name in names])
        return [own.asnumpy() for own in (outputs if isinstance(outputs, list) else [outputs])]

    return run


@pytest.mark.parametrize("form", ["onnx", "symbol"])
@pytest.mark.parametrize("kind", RECURRENT)
def test_graphs_match_at_any_length_batch_and_state(kind, form, tmp_path):
    model, generator = random_model(kind), np.random.default_rng(0)
    run = runner(model, form, tmp_path)
    for time, batch in [(5, 3), (1, 1), (23, 2)]:
        ids = generator.integers(0, 10, (time, batch))
        states = [generator.random((batch, n), np.float32) for n in model.block.state_widths]
        logits, after = model.block(mx.nd.array(ids), [mx.nd.array(state) for state in states])
        found = run({"ids": ids} | {f"state_{n}": state for n, state in enumerate(states)})
        for own, expected in zip(found, [logits, *after], strict=True):
            np.testing.assert_allclose(own, expected.asnumpy(), atol=1e-4)


def bert_logits(bert, ids, segments, lengths):
    places = mx.nd.array(np.tile(np.arange(ids.shape[1]), (len(ids), 1)))
    inputs = [ids, lengths] if type(bert).__name__ == "RoBERTaModel" else [ids, segments, lengths]
    return bert(*map(mx.nd.array, inputs), places)[-1].asnumpy()


@pytest.mark.parametrize(
    ("kind", "form", "activation"),
    [
        ("bert", "onnx", "gelu"),
        ("bert", "onnx", "relu"),
        ("roberta", "onnx", "approx_gelu"),
        ("bert", "symbol", "gelu"),
        ("roberta", "symbol", "gelu"),
    ],
)
def test_bert_graphs_match_on_padded_batches(kind, form, activation, tmp_path):
    model, generator = random_model(kind, activation=activation), np.random.default_rng(0)
    run = runner(model, form, tmp_path)
    for lengths in map(np.array, ([7, 3, 5], [11])):
        ids = generator.integers(0, 12, (len(lengths), max(lengths)))
        (found,) = run({"ids": ids, "segments": ids % 2, "lengths": lengths})
        expected = bert_logits(model.block.bert, ids, ids % 2, lengths)
        real = np.arange(max(lengths)) < lengths[:, None]
        np.testing.assert_allclose(found[real], expected[real], atol=1e-4)


@pytest.mark.parametrize("form", ["onnx", "symbol"])
@pytest.mark.parametrize(
    ("kind", "heads"),
    [("bert", ("relevance",)), ("roberta", ("masked_words", "relevance", "ranking"))],
)
def test_bert_graphs_give_each_trained_heads_scores(kind, heads, form, tmp_path):
    network = tiny_network(roberta=kind == "roberta", trained_heads=heads, head_activation="relu")
    model, pairs = Model(network, TOKENIZER), [("w1 w2", "w3"), ("w4", "w5 w6 w7 w8")]
    rows = [encode_sequence(*pair, 8, TOKENIZER) for pair in pairs]
    ids, real, segments = np.swapaxes(rows, 0, 1)
    outputs = runner(model, form, tmp_path)(
        {"ids": ids, "segments": segments, "lengths": real.sum(1)}
    )
    for head, found in zip(heads, outputs, strict=True):
        if head == "masked_words":
            expected = bert_logits(network.bert, ids, segments, real.sum(1))
            np.testing.assert_allclose(found[real > 0], expected[real > 0], atol=1e-4)
        else:
            assert found == pytest.approx(LoadedModel(model).relevance(pairs, head), abs=1e-5)


@pytest.mark.parametrize(
    ("form", "message"), [("symbol", "24_positions"), ("onnx", "out of data bounds")]
)
@pytest.mark.parametrize("kind", ["gpt", "llama", "bert", "roberta"])
def test_a_transformers_graph_fails_past_its_positions(kind, form, message, tmp_path):
    def inputs(length):
        ids = np.ones((1, length) if "bert" in kind else (length, 1), np.int64)
        return {"ids": ids, "segments": ids, "lengths": np.array([length])}

    model = random_model(kind)
    run = runner(model, form, tmp_path)
    assert run(inputs(24))[0].size == 24 * model.block.config.vocab_size
    for attempt in (run, runner(model, form, tmp_path)):  # as a later call, and as the first
        with pytest.raises(Exception, match=message):
            attempt(inputs(25))


@pytest.mark.parametrize("name", ["bert-hub", "xlm-roberta-hub", "words"])
def test_an_encoders_tokenizer_frames_pairs_as_the_model_does(name, tmp_path):
    model = Model(tiny_network(), TOKENIZER) if name == "words" else open_model(FIXTURES / name, [])
    folder = LoadedModel(model).export(tmp_path / "model", "symbol")[-2]
    alone = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    alone = alone.compile() if hasattr(alone, "compile") else alone
    for texts in [("bees w1", "make honey w2"), ("bees w1", None)]:
        ids, real, segments = encode_sequence(*texts, 30, model.tokenizer)
        if "roberta" in name and texts[1]:  # it has two separators between the texts
            middle = segments.index(1) - 1
            for row in (ids, real, segments):
                row.insert(middle, row[middle])
        (encoded,) = alone.encode_batch([texts if texts[1] else texts[0]])
        assert list(encoded.ids) == ids[: sum(real)]
        assert list(encoded.type_ids) == segments[: sum(real)]


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(LmbucketError, match="no trained head"):
        LoadedModel(Model(tiny_network(trained_heads=()), TOKENIZER)).export(tmp_path, "symbol")
    with pytest.raises(LmbucketError, match="always uses gelu"):
        LoadedModel(Model(tiny_network(head_activation="relu"), TOKENIZER)).export(
            tmp_path / "b.params"
        )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("gpt", "llama")])
def test_gluonnlp_loads_the_export_and_so_do_we(kind, tmp_path):
    model, nlp = random_model(kind, rules=TextRules(lowercase=True)), gluonnlp()
    params, vocabulary, _, description = LoadedModel(model).export(tmp_path / "model.params")
    details = json.loads(description.read_text())["details"]
    vocab = nlp.Vocab.from_json(vocabulary.read_text())
    assert vocab.idx_to_token == model.tokenizer.vocabulary.tokens
    ids = np.random.default_rng(0).integers(0, 10, (5, 3))
    if "bert" in kind:
        theirs, _ = getattr(nlp.model, details["name"])(vocab=vocab, **details["arguments"])
        theirs.load_parameters(str(params))
        found, expected = (
            bert_logits(bert, ids, ids % 2, np.full(5, 3)) for bert in (theirs, model.block.bert)
        )
    else:
        theirs = getattr(nlp.model, details["name"])(**details["arguments"])
        theirs.load_parameters(str(params))
        found = theirs(mx.nd.array(ids), theirs.begin_state(batch_size=3))[0].asnumpy()
        expected = model.block(mx.nd.array(ids))[0].asnumpy()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    again = load_model(params).score("A b C").logprob
    assert again == pytest.approx(LoadedModel(model).score("a b c").logprob, abs=1e-4)


def test_an_export_of_format_version_1_still_loads(loaded):
    old = load_model(Path(__file__).parent / "export_v1" / "lstm.params")
    assert old.score("a b c").logprob == pytest.approx(loaded.score("a b c").logprob, abs=1e-5)


def test_the_command_writes_into_a_folder_and_spares_the_model(cli, folder, tmp_path):
    outcome = cli("export", folder, "--out", tmp_path, "--format", "symbol")
    assert outcome.out.splitlines()[0] == str(tmp_path / "model-symbol.json")
    assert sorted(outcome.out.splitlines()) == sorted(map(str, tmp_path.iterdir()))
    outcome = cli("export", folder, "--out", folder / "weights.safetensors")
    assert outcome.code == 2 and "no export wrote it" in outcome.err
    outcome = cli("export", folder, "--out", tmp_path / "model.vocab" / "x.params")
    assert outcome.code == 2 and "cannot write" in outcome.err


def test_impossible_exports_are_refused_before_writing(loaded, tmp_path):
    with pytest.raises(LmbucketError, match="onnx, symbol, gluonnlp"):
        loaded.export(tmp_path / "model", "torch")
    with pytest.raises(LmbucketError, match="more than 10 layers"):
        LoadedModel(random_model(layers=11)).export(tmp_path / "model.params")
    assert not list(tmp_path.iterdir())
