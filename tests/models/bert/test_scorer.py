import json
from pathlib import Path

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.inference.loaded import LoadedModel, load_model
from lmbucket.models.folder import Model, save_model
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import bert_tokenizer, subword_tokenizer
from tests.bert_support import (
    CLS,
    FIXTURE,
    MASK,
    SAMPLES,
    SEP,
    SPECIALS,
    TOKENIZER,
    tiny_network,
    tokenizer_of,
)

CPU = mx.cpu()


@pytest.fixture(scope="module")
def model():
    return Model(tiny_network(max_length=12), TOKENIZER)


def stock_log_probabilities(model, ids, place):
    """From GluonNLP's own forward pass, on one row without padding."""
    row = mx.nd.array([[CLS, *ids, SEP]])
    logits = model.block.bert(row, row * 0, None, mx.nd.array([[place + 1]]))[-1]
    return logits.log_softmax().asnumpy()[0, 0]


def test_each_mask_gets_its_likeliest_tokens(model):
    predictions = LoadedModel(model).scorer().fill_mask("w0 [MASK] w1<mask>", 3)
    for place, found in zip((1, 3), predictions, strict=True):
        expected = np.exp(stock_log_probabilities(model, [5, MASK, 6, MASK], place))
        best = np.argsort(-expected)[:3]
        assert [TOKENIZER.vocab[own["token"]] for own in found] == best.tolist()
        assert [own["probability"] for own in found] == pytest.approx(expected[best], rel=1e-4)


@pytest.mark.parametrize(
    ("text", "message"), [("w0", r"no \[MASK\]"), ("w0 " * 10 + "[MASK]", "12 positions")]
)
def test_a_text_that_cannot_be_filled_is_an_error(model, text, message):
    with pytest.raises(LmbucketError, match=message):
        LoadedModel(model).scorer().fill_mask(text, 1)


def test_pseudo_log_likelihood_masks_each_token_in_turn(model):
    sentences = [[5, 6, 7], [], [8], [9, 10, 11, 12, 13]]
    for ids, found in zip(
        sentences, LoadedModel(model).scorer().pseudo_log_likelihoods(sentences), strict=True
    ):
        expected = [
            stock_log_probabilities(model, [*ids[:at], MASK, *ids[at + 1 :]], at)[token]
            for at, token in enumerate(ids)
        ]
        assert found.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_sentence_past_the_positions_is_scored_in_windows(model):
    ids = list(range(5, 35))
    whole, start, middle, end = (
        LoadedModel(model).scorer().pseudo_log_likelihoods([ids, ids[:10], ids[10:20], ids[20:]])
    )
    assert whole[[0, 15, 29]] == pytest.approx([start[0], middle[5], end[9]], abs=1e-4)


def test_relevance_keeps_the_input_order_whatever_the_neighbours(model):
    pairs = [("w0", "w1 " * size) for size in (3, 1, 40, 0, 5)]
    alone = [LoadedModel(model).scorer().relevance([pair])[0] for pair in pairs]
    assert LoadedModel(model).scorer().relevance(pairs) == pytest.approx(alone, abs=1e-5)
    assert len(set(alone)) == 5 and LoadedModel(model).scorer().relevance([]) == []


# What tokenizers 0.23 keeps of each pair of lengths under longest_first, with room for 9.
LONGEST_FIRST = {
    (20, 3): (6, 3),
    (3, 20): (3, 6),
    (20, 20): (4, 5),
    (20, 21): (4, 5),
    (21, 20): (5, 4),
    (7, 6): (5, 4),
    (5, 5): (4, 5),
    (20, 0): (9, 0),
}


def test_a_long_pair_fills_the_positions_as_longest_first_does_and_is_reported(model, caplog):
    def pair(query_length, passage_length):
        words = [f"w{number}" for number in range(25)]
        return " ".join(words[:query_length]), " ".join(words[::-1][:passage_length])

    loaded = LoadedModel(model)
    expected = loaded.relevance([pair(*kept) for kept in LONGEST_FIRST.values()])
    assert not caplog.text
    scores = loaded.relevance([pair(1, 1), *(pair(*lengths) for lengths in LONGEST_FIRST)])
    assert scores[1:] == pytest.approx(expected, abs=1e-6)
    assert "8 of 9 pairs were cut to the model's 12 positions" in caplog.text
    assert "the query 'w0 w1 w2" in caplog.text


def test_a_head_that_was_never_trained_is_refused():
    untrained = Model(tiny_network(trained_heads=("masked_words",)), TOKENIZER)
    with pytest.raises(LmbucketError, match="relevance head was never trained"):
        LoadedModel(untrained).relevance([("w0", "w1")])


def test_the_stored_model_still_gives_its_first_answers(cli):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    outcome = cli("fill-mask", FIXTURE, expected["text"], "--top-k", 1, "--json")
    best = expected["best"] | {"text": "."}
    assert json.loads(outcome.out)["predictions"] == [[pytest.approx(best, abs=1e-5)]]
    lines = cli("relevance", FIXTURE, SAMPLES / "relevance.tsv", "--json").out.splitlines()
    assert [json.loads(line)["score"] for line in lines] == pytest.approx(
        expected["relevance"], abs=1e-5
    )


def test_the_relevance_command_takes_one_pair_or_a_file(cli):
    first = cli("relevance", FIXTURE, SAMPLES / "relevance.tsv").out.splitlines()[0]
    _, query, passage = first.split("\t")
    assert cli("relevance", FIXTURE, "--query", query, "--passage", passage).out == first + "\n"
    assert cli("relevance", FIXTURE, "--query", query).code == 2


@pytest.mark.parametrize(
    "content",
    [
        "who\tshe, alone\t1\nwhat\tbread, salt\t0\n",
        "who;she, alone;1\n;;\nwhat;bread, salt;0\n",
        'who,"she, alone",1.0\nwhat,"bread, salt",0.0\n',
        "who;she, alone\nwhat;bread, salt\n",
        "query\tpassage\tgrade\nwho\tshe, alone\t1\nwhat\tbread, salt\t0\n",
    ],
)
def test_the_relevance_command_reads_a_training_file_with_or_without_header(cli, tmp_path, content):
    (tmp_path / "pairs").write_text(content)
    flags = [] if content.startswith("query") else ["--no-header"]
    flags += ["--format", "semicolon-csv"] if ";" in content else []  # the commas could divide too
    lines = cli("relevance", FIXTURE, tmp_path / "pairs", *flags).out.splitlines()
    assert [line.split("\t")[1:] for line in lines] == [
        ["who", "she, alone"],
        ["what", "bread, salt"],
    ]


PIECES = bert_tokenizer([*SPECIALS, "a", "b", "##c", "##d"], Path("vocab.txt"), lowercase=True)


def test_by_default_the_later_pieces_of_a_word_are_masked_too():
    model = Model(tiny_network(vocab_size=9), PIECES)
    copies = [[4, 6, 7, 8, 5], [5, 4, 4, 4, 5], [5, 6, 4, 4, 5], [5, 6, 7, 4, 5], [5, 6, 7, 8, 4]]
    expected = [
        -stock_log_probabilities(model, copy, at)[token]
        for at, (copy, token) in enumerate(zip(copies, [5, 6, 7, 8, 5], strict=True))
    ]
    loaded, text = LoadedModel(model), "a bcd a"
    found = loaded.score(text, per_token=True)
    assert [cost for _, cost in found.per_token] == pytest.approx(expected, abs=1e-4)
    assert loaded.score(text) == loaded.score(text, pll="word-l2r")
    original = loaded.score(text, pll="original").logprob
    assert original == pytest.approx(masked_alone(model, [5, 6, 7, 8, 5]), abs=1e-4)
    assert original != pytest.approx(found.logprob, abs=1e-3)


def masked_alone(model, ids):
    return sum(
        stock_log_probabilities(model, [*ids[:at], MASK, *ids[at + 1 :]], at)[token]
        for at, token in enumerate(ids)
    )


@pytest.mark.parametrize("word", ["##tag", "Ġanni"])
def test_a_whole_word_that_looks_like_a_piece_joins_nothing(word):
    model = Model(tiny_network(vocab_size=8), tokenizer_of(["a", "b", word]))
    score = LoadedModel(model).score(f"a {word} b a")
    assert score.logprob == pytest.approx(masked_alone(model, [5, 7, 6, 5]), abs=1e-4)


@pytest.mark.parametrize(
    ("folder", "texts"),
    [
        ("pieces", {"a": "a", "##c": "c", "[UNK]": "[UNK]"}),
        ("xlm-roberta-hub", {"▁honey": "honey", "h": "h"}),
        ("bytes", {"Ġleft": "left", "left": "left", "Ã©": "é", "Ċ": "\n", "Ġ": " "}),
    ],
)
def test_a_candidate_has_its_text_beside_its_token(folder, texts, tmp_path, cli):
    path = FIXTURE.with_name(folder)
    if not path.exists():
        tokenizer, path = PIECES if folder == "pieces" else byte_level(texts), tmp_path
        save_model(path, Model(tiny_network(vocab_size=len(tokenizer.vocabulary)), tokenizer))
    (candidates,) = load_model(path).fill_mask("[MASK]", 1000)
    assert texts.items() <= {one["token"]: one["text"] for one in candidates}.items()
    rows = cli("fill-mask", path, "[MASK]", "--top-k", 1000).out.splitlines()
    assert list(next(iter(texts.items()))) in [row.split("\t")[2:] for row in rows]


def byte_level(tokens):
    """RoBERTa's kind of tokenizer, with these tokens."""
    document = json.loads((FIXTURE.with_name("gpt2-hub") / "tokenizer.json").read_text())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *tokens]
    document["model"] |= {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": []}
    document |= {"added_tokens": [], "post_processor": None}
    return subword_tokenizer(json.dumps(document), "tokenizer.json", TextRules())


def test_each_scoring_command_heeds_pll_and_another_model_refuses_it(cli, tmp_path):
    save_model(tmp_path / "model", Model(tiny_network(vocab_size=9), PIECES))
    (tmp_path / "text").write_text("bcd\n")
    (tmp_path / "lists").write_text("0 ||| bcd ||| ||| 0\n")
    expected = load_model(tmp_path / "model").score("bcd", pll="original").logprob

    def run(command, file):
        outcome = cli(command, tmp_path / "model", tmp_path / file, "--pll", "original", "--json")
        return json.loads(outcome.out)

    assert run("score", "text")["logprob"] == run("rescore", "lists")["logprob"] == expected
    report = run("eval", "text")
    assert (report["nll"], report["pll"]) == (pytest.approx(-expected), "original")
    with pytest.raises(LmbucketError, match="masks nothing"):
        load_model(FIXTURE.with_name("own-v1")).score("a", pll="original")


def test_an_empty_hypothesis_does_not_win_for_want_of_tokens(model):
    lists = {"a": [("", -1.0), ("w0 w1 w2 w3", -1.0)], "b": [("", 0.0), ("w0", -50.0)]}
    rescoring = LoadedModel(model).rescore(lists, lm_weight=1)
    assert [best.text for best in rescoring.best] == ["w0 w1 w2 w3", ""]


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_scores(model):
    on_gpu = LoadedModel(Model(tiny_network([mx.gpu()], max_length=12), TOKENIZER), "gpu:0")
    expected = LoadedModel(model).score("w0 w1 w2").logprob
    assert on_gpu.score("w0 w1 w2").logprob == pytest.approx(expected, abs=1e-2)
