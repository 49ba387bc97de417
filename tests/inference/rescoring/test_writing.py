"""Markup, capitals and scripts without spaces, as the models and the metrics see them."""

import pytest
from sacremoses import MosesTokenizer

from lmbucket import LmbucketError, LoadedModel
from lmbucket.inference.rescoring.markup import undone
from lmbucket.models.folder import Model
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary
from tests.inference.models import WORDS, logprob

CHINESE = ["今天的天气很暖和。", "农夫把狗叫了回来。"]
JAPANESE = ["きょうはとても暖かいですね。", "農夫は犬を呼びました。"]


def respelled(model, words):
    """The same weights, as though they had been trained on these words."""
    vocabulary = Vocabulary([*WORDS[:3], *words])
    return LoadedModel(Model(model.block, Tokenizer(vocabulary, TextRules()), "sentence"))


def test_moses_escapes_are_undone_exactly():
    text, moses = """it's a well-known "R&D" <tag> [x] | &amp;""", MosesTokenizer()
    escaped = moses.tokenize(text, aggressive_dash_splits=True, return_str=True)
    assert undone([escaped])[0] == moses.tokenize(text, escape=False, return_str=True) != escaped


@pytest.mark.parametrize(
    "text",
    [
        "a ca@@ f@@ é",
        "a |0-0| café |1-2|",
        "▁a ▁ca fé",
        "a|DT café|NN",
        "a caf@@ é@@",
        "<s> a café </s>",
    ],
)
def test_neither_the_model_nor_the_rate_sees_markup(text, loaded, model):
    result = loaded.rescore({0: [(text, 0)]}, length_bonus=1, references={0: "a café"})
    (best,) = result.best
    assert best.text == text and result.wer["before"] == 0
    assert best.score == pytest.approx(logprob(model, "a café") + 2, 1e-5)
    kept = loaded.rescore({0: [(text, 0)]}, markup="keep", references={0: "a café"})
    assert kept.best[0].logprob == pytest.approx(logprob(model, text), 1e-5) and kept.wer["before"]


def test_plain_text_stays():
    text = "x || y, a@@b or AT&T &copy; a|b"
    texts = [text, "ls|wc", "if a:\n    b", "<s>old</s> new"]
    assert undone(texts) == texts


def test_a_model_sees_the_markup_that_it_was_trained_on(model):
    escaped = respelled(model, ["it", "&apos;s", "shining", *"defg"])
    lists = {0: [("it &apos;s shin@@ ing", 0)]}
    assert escaped.rescore(lists).best[0].logprob == pytest.approx(logprob(model, "a b c"), 1e-5)
    (best,) = escaped.rescore(lists, markup="undo").best
    assert best.logprob == pytest.approx(logprob(model, "<unk> c"), 1e-5)


@pytest.mark.parametrize(
    ("words", "read"), [(["it", "'s", *"cdefg"], "a b"), (["it", "it's", *"cdefg"], "b")]
)
def test_a_split_apostrophe_is_joined_unless_the_model_splits_it_too(words, read, model):
    (best,) = respelled(model, words).rescore({0: [("it &apos;s", 0)]}).best
    assert best.logprob == pytest.approx(logprob(model, read), 1e-5)


def test_capitals_are_lowered_only_for_a_model_that_knows_lower_case(loaded, model):
    in_capitals, expected = respelled(model, "ABCDEFG"), pytest.approx(logprob(model, "a b"), 1e-5)
    for reader, text, case in [
        (loaded, "A B", None),
        (loaded, "A b", "lower"),
        (in_capitals, "A B", None),
        (in_capitals, "a b", "upper"),
    ]:
        (best,) = reader.rescore({0: [(text, 0)]}, case=case).best
        assert (best.text, best.logprob) == (text, expected)
    (best,) = loaded.rescore({0: [("A B", 0)]}, case="keep").best
    assert best.logprob == pytest.approx(logprob(model, "<unk> <unk>"), 1e-5)


@pytest.mark.parametrize(
    ("text", "reference", "rate"), [("a b", "A B", 0), ("A B", "A b", 0), ("a b", "A b", 0.5)]
)
def test_case_is_an_error_unless_one_side_is_in_capitals(text, reference, rate, loaded):
    assert loaded.rescore({0: [(text, 0)]}, references={0: reference}).wer["before"] == rate


@pytest.mark.parametrize(
    ("right", "asked", "tokenizer"),
    [(CHINESE, None, "zh"), (JAPANESE, None, "char"), (CHINESE, "13a", "13a")],
)
def test_bleu_splits_a_script_without_spaces(right, asked, tokenizer, loaded):
    sacrebleu = pytest.importorskip("sacrebleu")
    for texts in (right, [right[0][:-2] + "OK。", right[1]]):
        lists = {key: [(text, 0)] for key, text in enumerate(texts)}
        result = loaded.rescore(
            lists, references=dict(enumerate(right)), metric="bleu", bleu_tokenizer=asked
        )
        expected = sacrebleu.corpus_bleu(texts, [right], tokenize=tokenizer).score
        assert result.measured["before"] == pytest.approx(expected)
        assert texts != right or asked or expected == pytest.approx(100)


def test_bleu_is_silent_on_tokenized_text(loaded, caplog):
    pytest.importorskip("sacrebleu")
    loaded.rescore({0: [("a b c d .", 0)] * 120}, references={0: "a b c d ."}, metric="bleu")
    assert not caplog.records


def test_word_errors_are_not_assumed_where_there_are_no_word_breaks(loaded):
    lists, right = {0: [(CHINESE[0], 0)]}, {0: CHINESE[0].replace("暖", "温")}
    with pytest.raises(LmbucketError, match=r"--metric cer.*--metric wer"):
        loaded.rescore(lists, references=right)
    assert loaded.rescore(lists, references=right, metric="cer").measured["before"] == 1 / 9
    assert loaded.rescore(lists, references=right, metric="wer").measured["before"] == 1
    split = loaded.rescore({0: [("今天 很 暖和", 0)]}, references={0: "今天 很 温和"})
    assert split.measured["before"] == 1 / 3


def test_the_length_bonus_counts_such_a_scripts_characters(loaded):
    lists = {0: [("今天很暖和 OK", 0)]}
    assert loaded.rescore(lists, lm_weight=0, length_bonus=1).best[0].score == 6
