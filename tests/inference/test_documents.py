"""A document is one text, wherever the tokens can spell a line break."""

import csv
import io
import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lmbucket import LmbucketError, TextOptions, load_model, load_tokenizer, prepare, train
from lmbucket.models.weights import get_weights
from tests.inference.models import surprisals
from tests.training.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
GPT = FIXTURES / "gpt2-hub"
TEXTS = ["the wall\n\nthen  all", "def w():\n    the\n\tll\n", "  the end "]
VERSE = ["the sun is warm\n  the sea is wide", "the moon is cold\n  the sky is high"]
DOCUMENTS = st.text("the wl\n\t.", max_size=14).filter(str.strip)


def library_ids(text):
    loaded = tokenizers.Tokenizer.from_file(str(GPT / "tokenizer.json"))
    engine = loaded.compile() if hasattr(loaded, "compile") else loaded
    return list(engine.encode_batch([text])[0].ids)


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def table(texts):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["id", "text"], *enumerate(texts)])
    return file.getvalue()


def test_a_string_is_scored_as_it_stands(gpt, plain_gpt):
    expected = [-surprisals(plain_gpt, library_ids(text)).sum() for text in TEXTS]
    assert [score.logprob for score in gpt.score(TEXTS)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "written"),
    [("a.jsonl", json_lines), ("a.json", json.dumps), ("a.csv", table)],
)
def test_every_job_reads_a_record_whole(name, written, gpt, write, tmp_path):
    path, scores = write(name, written(TEXTS)), gpt.score(TEXTS)
    assert [s.logprob for s in gpt.score_stream(path)] == pytest.approx([s.logprob for s in scores])
    report = gpt.evaluate(path)
    assert report["nll"] == pytest.approx(-sum(score.logprob for score in scores))
    assert (report["sentences"], report["tokens"]) == (3, sum(score.tokens for score in scores))
    assert gpt.select(path, 1).scores == pytest.approx(gpt.select(TEXTS, 1).scores)
    store = prepare(path, tmp_path / "store", TextOptions(tokenizer=str(GPT / "tokenizer.json")))
    assert [ids.tolist() for ids in store] == [library_ids(text) for text in TEXTS]


@settings(max_examples=15)
@given(texts=st.lists(DOCUMENTS | st.text(min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_a_new_byte_bpe_gives_any_records_back(texts, tmp_path_factory):
    texts = [text.replace("\ufeff", "a") for text in texts]
    folder = tmp_path_factory.mktemp("bytes")
    (folder / "a.jsonl").write_text(json_lines(texts))
    options = TextOptions(tokenizer="byte-bpe", max_vocab=280)
    store = prepare(folder / "a.jsonl", folder / "store", options)
    assert list(map(store.tokenizer.decode, store)) == texts
    assert [ids.tolist() for ids in store] == load_tokenizer(folder / "store").encode_batch(texts)


@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_unit_says_what_one_text_of_a_plain_file_is(ending, line_end, gpt, write):
    text = "\n the wall \n  then\n\n\nall" + ending
    path = write("a.txt", text.replace("\n", line_end))
    units = {
        "line": ["the wall", "then", "all"],
        "paragraph": [" the wall \n  then", "all"],
        "file": [text],
    }
    for unit, texts in units.items():
        expected = [score.logprob for score in gpt.score(texts)]
        scores = [score for score in gpt.score_stream(path, unit=unit) if score.tokens]
        assert [score.logprob for score in scores] == pytest.approx(expected)
        assert gpt.evaluate(path, unit=unit)["nll"] == pytest.approx(-sum(expected))
        assert gpt.select(path, 1, unit=unit).summary["records"] == len(texts)


def test_a_model_of_words_sums_a_units_lines(loaded, write, tmp_path):
    path = write("a.txt", "a b\nc\n\nd\n")
    a, c, d = (score.logprob for score in loaded.score(["a b", "c", "d"]))
    scores = loaded.score_stream(path, unit="paragraph")
    assert [(s.number, s.logprob) for s in scores] == [(1, pytest.approx(a + c)), (4, d)]
    assert loaded.evaluate(path, unit="file")["nll"] == pytest.approx(-a - c - d)
    with pytest.raises(LmbucketError, match="--unit file would change nothing"):
        prepare(path, tmp_path / "store", TextOptions(unit="file"))


@pytest.mark.parametrize("start", ["init", "byte-bpe"])
def test_a_model_that_is_trained_on_verse_writes_it(start, write, tmp_path, no_report):
    path, out = write("verse.txt", "\n\n".join(VERSE * 8)), tmp_path / "run"
    new = {"tokenizer": "byte-bpe", "hidden": 32, "dropout": 0.0, "lr": 0.02, "epochs": 25}
    options = {"init": str(GPT), "lr": 0.03, "epochs": 1} if start == "init" else new
    result = train(train=path, valid=path, out=out, unit="paragraph", batch_size=4, **options)
    model = load_model(out)
    assert result["valid_tokens"] == 8 * sum(len(model.tokenizer.encode(t)) + 1 for t in VERSE)
    assert model.evaluate(path)["perplexity"] == pytest.approx(result["valid_perplexity"], 1e-4)
    assert model.evaluate(path, unit="line")["sentences"] == 32
    if start == "byte-bpe":
        assert model.generate("the sun is warm", beam=1)[0].startswith("the sun is warm\n  the s")


@pytest.mark.parametrize("name", ["init", "byte-bpe"])
def test_a_run_that_cut_its_records_into_lines_goes_on_so(name, tmp_path, monkeypatch, no_report):
    """The fixture's runs were paused at step 2 by the release before records were read whole."""
    shutil.copytree(FIXTURES / "lines-runs-v2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(GPT, tmp_path / "gpt2-hub")
    monkeypatch.chdir(tmp_path)
    options = json.loads((tmp_path / "options.json").read_text())[name]
    assert train(train="verse.jsonl", out=name, max_steps=4, **options)["steps"] == 4
    model = load_model(name)
    lines = model.score(VERSE[0].split("\n"))
    assert model.score(VERSE[0]).logprob == pytest.approx(sum(line.logprob for line in lines))
    expected = json.loads((tmp_path / "sums.json").read_text())[name]
    weights = get_weights(model.block).values()
    assert sum(float(abs(array).sum()) for array in weights) == pytest.approx(expected, 1e-6)


def test_the_fixture_of_version_3_reads_paragraphs_whole(write, tmp_path):
    options = TextOptions(tokenizer=str(FIXTURES / "tokenizer-v3"))
    store = prepare(write("a.txt", "\n\n".join(VERSE)), tmp_path / "store", options)
    assert list(map(store.tokenizer.decode, store)) == VERSE


def test_a_store_that_was_lowercased_otherwise_is_refused(folder, loaded, write, tmp_path):
    options = TextOptions(vocab=str(folder), lowercase=True)
    prepare(write("a.txt", "A b\n"), tmp_path / "store", options)
    with pytest.raises(LmbucketError, match="another setting of --lowercase"):
        loaded.evaluate(tmp_path / "store")


@given(
    texts=st.lists(DOCUMENTS, min_size=1, max_size=6),
    cuts=st.sets(st.integers(1, 5)),
    form=st.sampled_from(["txt", "jsonl", "json", "csv"]),
)
def test_a_corpus_gives_the_same_answers_however_it_is_cut(
    texts, cuts, form, gpt, tmp_path_factory
):
    if form == "txt":
        texts = [" ".join(text.split()) for text in texts]
    written = {"txt": "\n".join, "jsonl": json_lines, "json": json.dumps, "csv": table}[form]
    folder = tmp_path_factory.mktemp("cut")
    starts = [0, *sorted(cut for cut in cuts if cut < len(texts))]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        (folder / f"{start}.{form}").write_bytes(written(texts[start:stop]).encode())
    for context in ("sentence", "stream"):
        expected = [score.logprob for score in gpt.score(texts, context=context)]
        for source in (folder, sorted(folder.iterdir())):
            scores = gpt.score_stream(source, context=context)
            assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-4)
        assert gpt.evaluate(folder, context=context)["nll"] == pytest.approx(-sum(expected), 1e-5)
    assert gpt.select(folder, 1).scores == pytest.approx(gpt.select(texts, 1).scores)


@pytest.mark.parametrize(("more", "expected"), [("sea", "sun"), ("Sea", "[UNK]"), ("é", "[UNK]")])
def test_a_vocabulary_without_capitals_is_uncased(more, expected, write):
    tokenizer = load_tokenizer(write("vocab.txt", f"[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nsun\n{more}\n"))
    assert tokenizer.tokenize("Sun") == [expected]


@pytest.mark.parametrize(("stored", "given"), [("tur", "tur"), ("xyz", "en")])
def test_a_run_resumes_however_it_spelt_its_language(stored, given, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "language-runs-v2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    options = {"lowercase": True, "hidden": 4, "layers": 1, "batch_size": 2, "epochs": 2}
    with pytest.raises(LmbucketError, match="language"):
        train(train="text.txt", out=stored, language="de", **options)
    for steps in (2, None):
        train(train="text.txt", out=stored, language=given, max_steps=steps, **options)
    weights = get_weights(load_model(stored).block).values()
    expected = json.loads((tmp_path / "sums.json").read_text())[stored]
    assert sum(float(abs(array).sum()) for array in weights) == pytest.approx(expected, 1e-5)


def test_half_a_surrogate_pair_is_refused(gpt):
    for text, prefix in [("a\ud83d", ""), ("a", "a\ud83d")]:
        with pytest.raises(LmbucketError, match="half of a surrogate pair"):
            gpt.score(text, prefix=prefix)


def test_a_space_after_every_comma_is_no_part_of_the_text(gpt, write):
    spaced = write("a.csv", 'id, text\n1, the wall\n2, "the wall"\n')
    scores = list(gpt.score_stream(spaced, whole_records=True))
    assert [score.read.columns["text"] for score in scores] == ["the wall"] * 2
    assert [score.text for score in scores] == ["the wall"] * 2
    assert next(gpt.score_stream(write("b.csv", "id,text\n1, the wall\n"))).text == " the wall"


def test_a_hypothesis_of_several_lines_is_scored_as_it_stands(gpt, cli, write):
    text = "def w():\n    the  ll"
    (best,) = gpt.rescore({0: [(text, -1)]}).best
    assert (best.text, best.logprob) == (text, pytest.approx(gpt.score(text).logprob))
    assert gpt.rescore({0: [(text, -1)]}, references={0: text}, metric="cer").measured["after"] == 0
    lists = write("a.jsonl", json.dumps({"id": 0, "text": text, "score": -1}))
    assert cli("rescore", GPT, lists).out == "def w(): the ll\n"


def test_what_the_filter_prints_reads_back_as_the_same_texts(gpt, cli, write, tmp_path):
    def read_back(source, *flags):
        outcome = cli("score", GPT, source, "--max-perplexity", "inf", *flags)
        assert outcome.code == 0, outcome.err
        return [score.text for score in gpt.score_stream(write("kept", outcome.out))]

    texts = ["the end", *TEXTS]
    gpt.tokenizer.save(tmp_path / "tokenizer")
    options = TextOptions(vocab=str(tmp_path / "tokenizer"))
    prepare(write("a.jsonl", json_lines(texts)), tmp_path / "store", options)
    assert read_back(tmp_path / "store") == texts
    assert read_back(write("a.csv", table(texts)), "--unit", "paragraph") == texts
    outcome = cli("score", GPT, tmp_path / "a.csv", "--max-perplexity", "inf")
    assert outcome.code == 2 and "line 3" in outcome.err and "--annotate" in outcome.err
    assert "leave out --unit" in cli("score", GPT, tmp_path / "store", "--unit", "file").err
