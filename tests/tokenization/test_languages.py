import io
import json
import re
import shutil
import subprocess
import sys
import textwrap
from functools import cache

import numpy as np
import pytest
import regex
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from xopen import xopen

from lmbucket import (
    LmbucketError,
    LoadedModel,
    Model,
    TextOptions,
    Tokenizer,
    Vocabulary,
    inspect_corpus,
    load_corpora,
    load_model,
    load_tokenizer,
    prepare,
    train,
)
from lmbucket.backend import mx
from lmbucket.models.registry import preset_block
from lmbucket.tokenization.prose import prose_decoder
from lmbucket.tokenization.splitting import TextRules
from tests.tokenization.test_standalone import alone
from tests.training.support import ROOT, SAMPLES, TINY, TRAIN

GERMAN = [
    ["Wir kommen am 3. Mai zurück.", "Dr. Weiß wartet z. B. schon am Bahnhof, weil es regnet."],
    ["Die Kühe stehen auf der Wiese, und der Bauer ruft sie.", "Kommen sie?", "Nein!"],
    ["Am Abend wird es kühl.", "Wir schließen die Fenster und trinken heißen Tee."],
]


def learnt(path=TRAIN, **options):
    return load_corpora([path], TextOptions(**options))[0].tokenizer


@pytest.mark.parametrize(
    ("language", "sentences", "gap"),
    [
        ("de-AT", GERMAN[0], " "),
        ("deu", GERMAN[0], " "),
        ("ger", GERMAN[0], " "),
        ("la", ["Gallia est omnis divisa.", "Quis venit?"], " "),
        ("ja", ["彼は「行く。」と言った。", "「待って。」", "雨が降った。"], ""),
        ("ar", ["كيف حالك؟", "أنا بخير."], " "),
        ("hi", ["यह घर है॥", "वह गया।"], " "),
    ],
)
def test_a_language_splits_its_sentences(language, sentences, gap):
    rules = TextOptions(split_sentences=True, language=language).rules
    assert rules.line_sentences(gap.join(sentences)) == sentences


def test_a_language_lowercases_and_is_heeded_or_refused():
    assert TextOptions(lowercase=True, language="TR").rules.words("İstanbul IŞIK") == [
        "istanbul",
        "ışık",
    ]
    for options, message in (
        ({"language": "german"}, "ISO 639"),
        ({"language": "xyz"}, "ISO 639"),
        ({"language": "de"}, "leave out --language"),
    ):
        with pytest.raises(LmbucketError, match=message):
            learnt(**options)


@given(
    st.lists(
        st.sampled_from(["👍🏽", "👨\u200d👩\u200d👧", "🇩🇪", "#️⃣", "!", "(\u0301", "a\u0308", " "])
    )
)
def test_punctuation_splitting_cuts_no_grapheme_cluster(parts):
    words = TextRules(split_punctuation=True, verbatim=True).words("".join(parts))
    assert [c for word in words for c in regex.findall(r"\X", word)] == [
        p for p in parts if p != " "
    ]


@given(st.text("🇩🇪\u0301\u200d\u0903\u0600!", min_size=1, max_size=9).map("!".__add__))
def test_flags_are_cut_where_grapheme_clusters_end(text):
    words = TextRules(split_punctuation=True, verbatim=True).words(text)
    assert words == regex.findall(r"\X", text)


def test_a_line_with_too_many_quotations_for_a_language_is_refused():
    with pytest.raises(LmbucketError, match="limit of 40,000 quotation marks"):
        TextRules(split_sentences=True, language="ja").line_sentences("「あ。」" * 20_001)


@pytest.mark.parametrize("token", ["\ufeffa", "a\ufffe"])
def test_a_token_with_a_byte_order_mark_keeps_its_id(token, tmp_path):
    tokens = ["[UNK]", "a", token, "A"]
    model = {"type": "WordLevel", "vocab": {name: at for at, name in enumerate(tokens)}}
    document = {"version": "1.0", "model": model | {"unk_token": "[UNK]"}}
    (tmp_path / "a.json").write_text(json.dumps(document, ensure_ascii=False), "utf-8-sig")
    (tmp_path / "a.txt").write_text("\n".join(tokens), "utf-8-sig")
    load_tokenizer(tmp_path / "a.json").save(tmp_path / "saved")
    Vocabulary(tokens).save(tmp_path / "words.json")
    for name in ("a.json", "a.txt", "saved"):
        assert load_tokenizer(tmp_path / name).vocabulary.tokens[:4] == tokens
    assert load_tokenizer(tmp_path / "a.json").encode_batch(["a", token]) == [[1], [2]]
    assert Vocabulary.load(tmp_path / "words.json").tokens[:4] == tokens


def test_a_tokenizer_of_version_1_splits_as_it_did(tmp_path):
    Tokenizer(Vocabulary(["👍", "🏽", "👍🏽"]), TextRules(split_punctuation=True)).save(
        tmp_path / "new"
    )
    old = shutil.copytree(tmp_path / "new", tmp_path / "old") / "tokenization.json"
    fields, rules = (
        json.loads(old.read_text()),
        {"lowercase": False, "split_sentences": False, "split_punctuation": True},
    )
    old.write_text(
        json.dumps(
            {n: fields[n] for n in ("format", "unit", "vocabulary")}
            | {"version": 1, "rules": rules}
        )
    )
    load_tokenizer(old.parent).save(tmp_path / "saved again")
    found = [
        load_tokenizer(tmp_path / name).encode("👍🏽") for name in ("new", "old", "saved again")
    ]
    assert found == [[2], [0, 1], [0, 1]]


def test_the_fixture_of_version_2_gives_its_ids():
    tokenizer = load_tokenizer(ROOT / "tests" / "fixtures" / "tokenizer-v2")
    sentences = tokenizer.sentences("Am 3. Mai\nregnet es👍🏽. Gut")
    assert list(map(tokenizer.tokenize, sentences)) == [
        ["am", "3", ".", "mai", "<unk>", "es", "👍🏽", "."],
        ["gut"],
    ]


@pytest.mark.parametrize(
    ("lines", "paragraphs"),
    [
        ("a b\n  c\n \nwell-\nknown -\nd\n", ["a b c", "well-known - d"]),
        ("雨が\n降った\nOK\n\n한국어\n문장", ["雨が降ったOK", "한국어 문장"]),
    ],
)
def test_wrapped_lines_are_joined_in_files_and_in_records(lines, paragraphs, tmp_path):
    for name, content in (("a.txt", lines), ("a.jsonl", json.dumps({"text": lines}))):
        (tmp_path / name).write_text(content, "utf-8")
        store = prepare(
            tmp_path / name, tmp_path / "store", TextOptions(join_lines=True, tokenizer="char")
        )
        assert (
            list(map(store.tokenizer.decode, store))
            == paragraphs
            == store.tokenizer.sentences(lines)
        )
        assert len(store.documents) == 3


@cache
def byte_bpe():
    return learnt(SAMPLES / "prose.txt", tokenizer="byte-bpe", max_vocab=400)


@given(st.text())
@example("  a\r\n[PAD] <unk> [SEP]\0\ufeff e\u0301 ▁ Ġ 👍🏽 ")
def test_byte_bpe_gives_any_text_back(text):
    tokenizer = byte_bpe()
    ids = tokenizer.encode(text)
    assert (
        tokenizer.decode(ids) == text
        and tokenizer.vocabulary.unk is None
        and min(ids, default=4) >= 4
    )


@pytest.mark.parametrize("kind", ["bpe", "byte-bpe", "wordpiece"])
def test_subwords_are_learnt_alike_in_each_process_and_heed_min_count(kind, tmp_path):
    command = [
        sys.executable,
        "-m",
        "lmbucket",
        "prepare",
        TRAIN,
        "--tokenizer",
        kind,
        "--out",
        tmp_path / "s",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert load_tokenizer(tmp_path / "s").document == learnt(tokenizer=kind).document
    (tmp_path / "t").write_text("x abab abab cdcd abab\n")
    tokenizer = learnt(tmp_path / "t", tokenizer=kind, min_count=3)
    assert len(tokenizer.encode(" abab")) == 1 < len(tokenizer.encode(" cdcd"))


def test_bpe_keeps_a_word_that_looks_like_a_piece(tmp_path):
    (tmp_path / "t").write_text(text := "use ##tag here tag stag ## [MASK] a")
    tokenizer = learnt(tmp_path / "t", tokenizer="bpe")
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_run_too_long_for_wordpiece_is_counted(tmp_path, caplog):
    (tmp_path / "t").write_text("ก" * 101 + " a " + "ข" * 150, "utf-8")
    learnt(tmp_path / "t", tokenizer="wordpiece")
    assert "2 runs of over 100 characters" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram", "user_defined_symbols": list("</>")},
        {"model_type": "bpe", "user_defined_symbols": ["<x>", "<"]},
        {"model_type": "bpe", "user_defined_symbols": ["<x>"], "add_dummy_prefix": False},
        {
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
    ],
)
def test_a_sentencepiece_model_gives_its_own_ids(options, tmp_path, no_report):
    model = io.BytesIO()
    size = {"vocab_size": 100 + 256 * options.get("byte_fallback", 0), "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=str(TRAIN), model_writer=model, **size, **options
    )
    (path := tmp_path / "pieces").write_bytes(model.getvalue())
    theirs, ours = sentencepiece.SentencePieceProcessor(str(path)), load_tokenizer(path)
    texts = [
        "the  farmer ｆeeds the ﬁsh",
        "語語 a<x>b </s> cafe\u0301",
        *TRAIN.read_text().splitlines(),
    ]
    assert ours.encode_batch(texts) == theirs.encode(texts) == list(map(alone(ours), texts))
    assert (
        ours.decode(ours.encode(texts[-1])) == texts[-1]
        and ours.vocabulary.eos_id == theirs.eos_id()
    )
    train(**TINY, tokenizer=path, out=tmp_path / "run")
    assert load_model(tmp_path / "run").tokenizer.encode_batch(texts) == theirs.encode(texts)
    path.write_bytes(model.getvalue()[:500])
    with pytest.raises(LmbucketError, match="not a whole SentencePiece"):
        load_tokenizer(path)


def test_an_id_is_its_lines_number(tmp_path, caplog):
    (path := tmp_path / "vocab.txt").write_text("[UNK]\n\n[SEP]\n\u2028\nA\nB\nA\n\n", "utf-8")
    assert (
        load_tokenizer(path).encode("B A") == [5, 6] and load_tokenizer(path).vocab["\u2028"] == 3
    )
    assert "vocab.txt, line 2" in caplog.text and "2 in all" in caplog.text
    assert Vocabulary.load(path).ids["B"] == 5
    path.write_text("a 9\n<unk> 5 #fairseq:overwrite\nb 1\n")
    assert Vocabulary.load(path).tokens[:3] == ["a", "<unk>", "b"]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_a_generated_text_begins_a_word(kind, monkeypatch):
    tokenizer = learnt(tokenizer=kind, max_vocab=90)
    block = preset_block("lstm", 90, hidden=4)
    block.initialize_weights(0, [mx.cpu()])
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids: " ".join(tokenizer.vocabulary.tokens[n] for n in ids)
    )
    firsts = LoadedModel(Model(block, tokenizer)).generate(
        count=60, max_length=1, raw=True, unknown=False
    )
    assert all(first.startswith("▁") if kind == "bpe" else first[:2] != "##" for first in firsts)


@pytest.mark.parametrize("text", ['Hello, world. "Don\'t!" (He paid $5.)', "a <unk>"])
def test_punctuation_is_joined_again(text):
    rules = TextRules(split_punctuation=True)
    tokenizer = Tokenizer(Vocabulary(dict.fromkeys(rules.words(text))), rules)
    assert prose_decoder(tokenizer)(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", ["word", "char", "bpe"])
def test_unknown_words_are_reported_and_warned_of(kind, tmp_path, caplog, cli):
    (odd := tmp_path / "odd.txt").write_text("<ü> <ü> ßß the\n", "utf-8")
    share, words = {
        "word": (3 / 4, ["<ü>", "ßß"]),
        "char": (8 / 14, ["<ü>", "ßß"]),
        "bpe": (8 / 12, ["<ü>", "ßß"]),
    }[kind]
    result = train(**TINY | {"valid": odd, "tokenizer": kind}, out=tmp_path / "run")
    expected = {"unknown_rate": pytest.approx(share), "unknown_words": words}
    assert result["texts"] == {
        str(TRAIN): {"unknown_rate": 0, "unknown_words": []},
        str(odd): expected,
    }
    assert (
        f"{share:.0%} of the tokens of {odd} are unknown" in caplog.text
        and str(TRAIN) not in caplog.text
    )
    assert "&lt;ü&gt;, ßß" in (tmp_path / "run" / "report.html").read_text("utf-8")
    for report in (
        load_model(tmp_path / "run").evaluate(odd),
        inspect_corpus(TRAIN, TextOptions(tokenizer=kind), None, {"valid": odd})["valid"],
    ):
        assert {name: report[name] for name in expected} == expected
    tuned = cli(
        "train",
        "--train",
        odd,
        "--init",
        tmp_path / "run",
        "--out",
        tmp_path / "tuned",
        "--epochs",
        1,
    )
    assert "cannot learn them; leave out --init" in tuned.err


def test_words_that_a_small_vocabulary_leaves_out_are_named():
    (store,) = load_corpora([TRAIN], TextOptions(max_vocab=10))
    assert store.unknown_words[0] == learnt().vocabulary.tokens[10]


@pytest.mark.parametrize(
    "options", [["--split-punctuation", "--lowercase"], ["--tokenizer", "byte-bpe"]]
)
def test_wrapped_german_from_training_to_serving(options, tmp_path, cli, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    wrapped = "".join(textwrap.fill(" ".join(own), 30) + "\n\n" for own in GERMAN)
    with xopen("buch.txt.zst", "w", encoding="utf-8") as file:
        file.write(wrapped * 8)
    prose = "--join-lines --split-sentences --language de "
    prose += "--hidden 32 --batch-size 7 --epochs 25 --lr 0.02 --dropout 0"
    assert cli("train", "--train", "buch.txt.zst", "--out", "m", *prose.split(), *options).code == 0
    model, sentences = load_model("m"), [sentence for own in GERMAN for sentence in own]
    report = model.evaluate("buch.txt.zst")
    assert report["sentences"] == 56 and report["perplexity"] < 1.5

    answers = list(map(json.loads, cli("score", "m", "buch.txt.zst", "--json").out.splitlines()))
    assert [one["text"] for one in answers] == wrapped.splitlines() * 8
    assert sum(one["tokens"] for one in answers) == report["tokens"]
    assert sum(one["logprob"] for one in answers) == pytest.approx(-report["nll"], 1e-4)
    apart = cli("score", "m", "buch.txt.zst", "--json", "--separate-lines").out.splitlines()
    assert json.loads(apart[0])["logprob"] == pytest.approx(model.score(answers[0]["text"]).logprob)

    greedy = "generate", "m", "--prompt", "Die Kühe", "--temperature", 0
    assert cli(*greedy).out.lower() == GERMAN[1][0].lower() + "\n"
    assert (" , " in cli(*greedy, "--raw").out) == ("--lowercase" in options)

    pytest.importorskip("onnxruntime")
    assert cli("export", "m", "--out", "served/model.onnx").code == 0
    manual = (ROOT / "docs" / "export.md").read_text("utf-8")
    exec(re.search(r"```python\n(import json\n.*?)```", manual, re.DOTALL)[1], served := {})
    awkward = [*sentences, " KÜHE,\xa0 ku\u0308hl <pad> 👍🏽".strip()]
    np.testing.assert_allclose(
        list(map(served["logprob"], awkward)), [s.logprob for s in model.score(awkward)], atol=1e-3
    )
