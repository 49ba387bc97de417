"""Selection, minimal pairs, and the finer answers of `score`."""

import csv
import io
import json
import subprocess
import sys
import unicodedata

import pytest

from lmbucket import LmbucketError, LoadedModel, load_model, train
from lmbucket.tokenization.splitting import TextRules
from tests.inference.models import logprob, random_model
from tests.training.support import ROOT, TRAIN, VALID

FIXTURES = ROOT / "tests" / "fixtures"
OURS = VALID.read_text().splitlines()[:8]
FOREIGN = [
    "Der Bauer füttert seine Kühe",
    "农民 喂 他的 牛",
    "zzzz qqqq xxxx",
    "Él está aquí",
    "猫",
    "0x7f 0x3a",
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has met <unk> often, so that is cheap. The other knows the foreign lines too."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "all.txt").write_text("\n".join(FOREIGN[:2] * 20 + OURS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmbucket.reports.page.write_report", lambda *_: None)
        for name, text, size in (("own", TRAIN, 40), ("general", folder / "all.txt", 500)):
            train(train=text, out=folder / name, hidden=16, max_vocab=size, batch_size=8, epochs=3)
    return folder


@pytest.mark.parametrize("against", [False, True])
def test_select_keeps_the_in_domain_lines_and_the_filter_drops_junk(against, small, write, cli):
    pool = write(
        "pool.txt", "\n".join([*FOREIGN[:3], *(f"  {n} " for n in OURS), "", *FOREIGN[3:]])
    )
    outcome = cli(
        "select", small / "own", pool, "--keep", "57%", *["--against", small / "general"] * against
    )
    assert outcome.out == "".join(f"  {n} \n" for n in OURS) and "kept 8 of 14" in outcome.err
    assert all(score.perplexity < 100 for score in load_model(small / "own").score(FOREIGN))
    kept = cli("score", small / "own", pool, "--max-perplexity", 2000).out.splitlines()
    assert kept and {line.strip() for line in kept} <= set(OURS)


def test_it_ranks_by_cross_entropy_a_character(loaded, model):
    texts, other = ["a b c", "d", "café f f", "e a"], random_model("gpt")
    own, general = ([-logprob(m, t) / (len(t) + 1) for t in texts] for m in (model, other))
    assert loaded.select(texts, 1).scores == pytest.approx(own, 1e-5)
    found = loaded.select(iter(texts), 2, against=LoadedModel(other))
    assert found.scores == pytest.approx(
        [a - b for a, b in zip(own, general, strict=True)], abs=1e-5
    )
    assert (
        list(found)
        == list(found)
        == [t for t, s in zip(texts, found.scores, strict=True) if s <= sorted(found.scores)[1]]
    )


@pytest.mark.parametrize(
    ("name", "kept", "dropped"),
    [
        ("a.jsonl", '{ "id":1,  "text": "caf\\u00e9 a" }\n', '{"text": "zzzzzz"}\n'),
        ("a.csv", 'id,text\n1,"a\n b"\n"2", a\n', "3,zzzzzz\n"),
        ("a.txt", "a\tcafe\u0301 \n", "zzzzzz\n"),
    ],
)
def test_records_come_out_as_they_came(name, kept, dropped, folder, write, cli, monkeypatch):
    keep = "--keep", 1 + (name == "a.csv")
    assert cli("select", folder, write(name, kept + dropped), *keep).out == kept
    monkeypatch.setattr("sys.stdin", io.StringIO(kept + dropped))
    assert cli("select", folder, "-", *keep, *["--format", "csv"] * (name == "a.csv")).out == kept


@pytest.mark.parametrize("keep", [0, "0%", "101%", "-1", "0.5", "many"])
def test_a_quota_that_makes_no_sense_is_refused(keep, loaded):
    with pytest.raises(LmbucketError, match="keep must be"):
        loaded.select(["a"], keep)


def test_pairs_count_the_good_sentences_wins_by_group(folder, model, write, cli):
    worse, better = sorted(["a b", "b a"], key=lambda text: logprob(model, text))
    rows = [(better, worse, "x"), (worse, better, "x"), (better, worse, "=y"), ("q", "z", "x")]
    names = "sentence_good", "sentence_bad", "UID"
    lines = write(
        "b.jsonl", "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    )
    table = write("b.csv", "ok,no,UID\n" + "\n".join(map(",".join, rows)))
    groups = {"x": {"pairs": 3, "accuracy": 1 / 3}, "=y": {"pairs": 1, "accuracy": 1}}
    expected = {"pairs": 4, "accuracy": 0.5, "ties": 1, "with_unknown": 1, "groups": groups}
    for given in ([lines], [table, "--good", "ok", "--bad", "no"]):
        assert json.loads(cli("pairs", folder, *given, "--group", "UID", "--json").out) == expected
    assert load_model(folder).pairs(rows) == expected
    bare = write("c.tsv", "a\tb\n\tb\n")
    assert "line 2 needs a good" in cli("pairs", folder, bare, "--no-header").err


def test_pairs_are_never_read_backwards(folder, model, write, cli):
    worse, better = sorted(["a b", "b a"], key=lambda text: logprob(model, text))
    table = write("a.tsv", f"bad\tgood\n{worse}\t{better}\n")
    for flags in ([], ["--good", "godo", "--bad", "bad"]):
        outcome = cli("pairs", folder, table, *flags)
        assert outcome.code == 2 and "--no-header" in outcome.err
    bare = write("a.csv", f"{better};{worse}\n")
    for given in (
        [table, "--good", "good", "--bad", "bad"],
        [bare, "--no-header", "--format", "semicolon-csv"],
    ):
        report = json.loads(cli("pairs", folder, *given, "--json").out)
        assert (report["pairs"], report["accuracy"]) == (1, 1)


@pytest.mark.parametrize("name", ["gpt2-hub", "bert-hub", "xlm-roberta-hub", "own-v1", "split"])
def test_words_have_their_offsets_and_add_up(name):
    rules = TextRules(lowercase=True, split_sentences=True, split_punctuation=True)
    model = (
        LoadedModel(random_model(rules=rules)) if name == "split" else load_model(FIXTURES / name)
    )
    text = unicodedata.normalize("NFD", " The  Café, then.\tBees\nwrote é")
    score = model.score(text, per_word=True, per_token=True)
    words = [word for word in score.per_word if word.word]
    assert [w.word for w in words] == (
        text.replace(",", " ,").replace(".", " .") if name == "split" else text
    ).split()
    assert all(text[word.start : word.end] == word.word for word in score.per_word)
    assert sum(word.surprisal for word in score.per_word) == pytest.approx(-score.logprob)
    assert sum(word.tokens for word in score.per_word) == score.tokens
    first = len(model.tokenizer.encode(" The"))
    assert words[0].surprisal == pytest.approx(sum(cost for _, cost in score.per_token[:first]))


@pytest.mark.parametrize("kind", ["lstm", "gpt", "bert", "gpt2-hub", "own-v1"])
def test_a_prefix_is_context_and_is_not_scored(kind):
    model = load_model(FIXTURES / kind) if "-" in kind else LoadedModel(random_model(kind))
    for prefix in ("a b", "a b ", "c " * 30 + "d"):
        whole = model.score(prefix.strip() + " e f", per_token=True).per_token
        rest = whole[len(model.tokenizer.encode(prefix.strip())) :]
        found, blank = model.score(["e f", ""], prefix=prefix, per_token=True)
        assert [name for name, _ in found.per_token] == [name for name, _ in rest]
        assert (
            -found.logprob == pytest.approx(sum(cost for _, cost in rest), 1e-4)
            and not blank.tokens
        )


def test_each_answer_names_its_record_and_may_have_its_own_prefix(folder, loaded, write, cli):
    def answers(*given):
        return list(map(json.loads, cli("score", folder, *given, "--json").out.splitlines()))

    found = answers(write("a.csv", "before,text\na,b\n,\nc,b\n"), "--prefix-field", "before")
    assert [(one["record"], one["logprob"]) for one in found] == [
        (n, pytest.approx(loaded.score("b", prefix=p).logprob)) for n, p in ((2, "a"), (4, "c"))
    ]
    assert [(one["record"], one["text"]) for one in answers(write("a.tsv", "text\na\n\nb\n"))] == [
        (2, "a"),
        (3, ""),
        (4, "b"),
    ]
    assert "plain text" in cli("score", folder, write("a.txt", "a\n"), "--prefix-field", "p").err


def test_text_stays_text_in_a_table(folder, write, cli):
    texts = ['"a" b', '"open', "=1+1", "a \x1b[2J \x9b b"]
    out = cli("score", folder, write("a.txt", "\n".join(texts)), "--per-word").out
    cells = [row[3] for row in csv.reader(out.splitlines(), delimiter="\t")]
    assert cells == ['"a" b', '"open', " =1+1", r"a \x1b[2J \x9b b"] and "\x1b" not in out
    lines = cli("score", folder, write("a.txt", "\n".join(texts)), "--json").out
    assert [
        json.loads(line)["text"] for line in lines.splitlines()
    ] == texts and "\x9b" not in lines
    assert "\x1b" not in cli("score", folder, "no\x1b[2Jfile").err


@pytest.mark.parametrize("how", [["/dev/stdin"], ["--encoding", "cp1252"], ["--format", "tsv"]])
def test_an_open_pipe_gets_each_answer_at_once(how, folder):
    command = ["timeout", "60", sys.executable, "-m", "lmbucket", "score", folder, *how]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(b"text\n" * ("tsv" in how))
        for text in (b"a", b"b c"):
            process.stdin.write(text + b"\n")
            assert process.stdout.readline().endswith(b"\t" + text + b"\n")
