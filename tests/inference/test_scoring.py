import io
import itertools
import json
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.corpus.prepare import prepare
from lmbucket.errors import LmbucketError
from lmbucket.inference import chunks
from lmbucket.inference.loaded import LoadedModel, load_model
from lmbucket.models.folder import Model
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import TextOptions
from tests.inference.models import logprob, random_model, surprisals

LINES = ["a b c d e", "", "f", "zz a", "   ", "c\u2028b\x0ca", "d d <pad> <eos> d", "b"]


def answers(outcome):
    return [json.loads(line) for line in outcome.out.split("\n")[:-1]]


def test_answers_come_in_input_order_across_chunks(model, loaded, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_TEXTS", 3)
    scores = loaded.score(LINES, batch_size=2)
    assert [score.text for score in scores] == LINES
    assert [score.tokens for score in scores] == [6, 0, 2, 3, 0, 4, 6, 2]
    assert [score.unknown for score in scores] == [0, 0, 0, 1, 0, 0, 1, 0]
    expected = [logprob(model, line) if line.strip() else 0 for line in LINES]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-4)


def test_surprisals_name_their_tokens(model, loaded):
    tokens, values = zip(*loaded.score("b zz", per_token=True).per_token, strict=True)
    assert tokens == ("b", "<unk>", "<eos>")
    assert values == pytest.approx(surprisals(model, [4, 1]), abs=1e-5)


def test_text_is_treated_as_in_training():
    rules = TextRules(lowercase=True, split_sentences=True, split_punctuation=True)
    model = random_model(rules=rules)
    score = LoadedModel(model).score("A b! C d")
    assert score.tokens == 7
    assert score.logprob == pytest.approx(logprob(model, "a b !") + logprob(model, "c d"), abs=1e-4)


def test_endless_input_is_read_a_chunk_at_a_time(loaded):
    counter = itertools.count()
    scores = loaded.score_stream("a b" for _ in counter)
    assert next(scores).tokens == 3
    assert next(counter) <= chunks.MAX_TEXTS


def test_a_very_long_sentence_keeps_its_whole_context(model, loaded):
    ids = np.random.default_rng(0).integers(3, 10, 9000).tolist()
    pairs = loaded.score(model.tokenizer.decode(ids), per_token=True).per_token
    assert [value for _, value in pairs] == pytest.approx(surprisals(model, ids), abs=1e-4)


def test_bert_scores_by_pseudo_log_likelihood():
    model = random_model("bert")
    expected, ids = 0, [2, 5, 6, 7, 3]
    for place in (1, 2, 3):
        masked = mx.nd.array([[*ids[:place], 4, *ids[place + 1 :]]])
        outputs = model.block.bert(masked, masked * 0, mx.nd.array([5]), mx.nd.array([[place]]))
        expected += outputs[-1].log_softmax()[0, 0, ids[place]].asscalar()
    score, blank = LoadedModel(model).score(["a b c", ""], per_token=True)
    assert (score.logprob, blank.tokens) == (pytest.approx(expected, abs=1e-4), 0)
    assert [token for token, _ in score.per_token] == ["a", "b", "c"]


def test_the_command_answers_each_line(cli, folder, loaded, write, monkeypatch):
    text = "\n".join(LINES) + "\n"
    expected = [score.logprob for score in loaded.score(LINES)]
    found = answers(cli("score", folder, write("lines.txt", text), "--json", "--per-token"))
    assert [one["logprob"] for one in found] == pytest.approx(expected)
    assert [len(one["per_token"]) for one in found] == [one["tokens"] for one in found]
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    rows = cli("score", folder).out.splitlines()
    assert [float(row.split("\t")[0]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_store_is_scored_by_its_sentences(cli, folder, model, write, tmp_path):
    prepare(write("text.txt", "a b\nc\n"), tmp_path / "store", TextOptions(vocab=str(folder)))
    found = answers(cli("score", folder, tmp_path / "store", "--json"))
    assert [one["text"] for one in found] == ["a b", "c"]
    assert found[1]["logprob"] == pytest.approx(logprob(model, "c"), abs=1e-5)


@pytest.mark.parametrize("frame", [str, lambda text: json.dumps({"id": 7, "text": text})])
def test_the_filter_keeps_whole_lines(frame, cli, folder, loaded, write):
    texts = ["a  b", "c", "", "d e f", "f f"]
    perplexities = [score.perplexity or np.inf for score in loaded.score(texts)]
    limit = np.mean(sorted(perplexities)[1:3])
    path = write("lines", "\n".join(map(frame, texts)))
    kept = [frame(text) for text, own in zip(texts, perplexities, strict=True) if own < limit]
    lines = cli("score", folder, path, "--max-perplexity", limit).out.splitlines()
    assert list(filter(None, lines)) == kept
    lines = cli("score", folder, path, "--min-perplexity", limit).out.splitlines()
    assert list(filter(None, lines)) == [frame(t) for t in texts if t and frame(t) not in kept]


def test_lines_before_a_bad_one_are_answered(cli, folder, write):
    outcome = cli("score", folder, write("bad.jsonl", '{"text": "a"}\n{"text": \n'), "--json")
    assert (outcome.code, len(answers(outcome))) == (2, 1)
    assert "bad.jsonl, line 2" in outcome.err


@pytest.mark.parametrize("texts", [[["a", "b"]], [None], Path("text.txt")])
def test_only_texts_are_scored(texts, loaded):
    with pytest.raises(LmbucketError, match="texts"):
        loaded.score(texts)


def test_a_pipe_is_answered_line_by_line_and_may_close(folder, model):
    command = [sys.executable, "-m", "lmbucket", "score", str(folder), "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], bufsize=0, **pipes) as process:
        try:
            for text in ("", "a", "", "b c d e f a b c"):
                process.stdin.write(f"{text}\n".encode())
                assert select.select([process.stdout], [], [], 120)[0], "no answer"
                answer = json.loads(process.stdout.readline())
                assert answer["logprob"] == pytest.approx((text and logprob(model, text)) or 0)
            process.stdout.close()
            process.stdin.write(b"a\n")
            assert (process.wait(120), process.stderr.read()) == (0, b"")
        finally:
            process.kill()


def test_scores_follow_weights_that_change_after_they_were_packed(folder):
    loaded = load_model(folder)
    before, block = loaded.score("a b").logprob, loaded.block
    for _ in range(2):
        block.embedding.weight.data()[:] *= 0.5
        expected = logprob(Model(block, loaded.tokenizer), "a b")
        assert loaded.score("a b").logprob == pytest.approx(expected, abs=1e-4)
        assert abs(expected - before) > 0.01
