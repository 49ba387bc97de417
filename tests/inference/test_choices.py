"""The end token, the joiner, the context rule, and whose the space between two words is."""

import json
import math
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket import LmbucketError, LoadedModel
from tests.inference.models import random_model, surprisals, time_major


def test_no_eos_leaves_out_a_texts_last_end(model, loaded, folder, write, cli):
    first, last = surprisals(model, [3, 4]), surprisals(model, [5])
    score = loaded.score("a b\nc", eos=False, per_word=True)
    assert (score.tokens, score.logprob) == (4, pytest.approx(-first.sum() - last[0]))
    assert [word.word for word in score.per_word] == ["a", "b", "", "c"]
    out = cli("score", folder, write("a.txt", "c\n"), "--no-eos", "--json").out
    assert json.loads(out)["logprob"] == pytest.approx(-last[0])


def test_no_eos_can_turn_a_pair_round(model, folder, write, cli):
    losses = {word: surprisals(model, model.tokenizer.encode(word)) for word in "abcdef"}
    good, bad = next(
        (a, b)
        for a in losses
        for b in losses
        if losses[a][0] < losses[b][0] and losses[a].sum() > losses[b].sum()
    )
    path = write("a.jsonl", json.dumps({"sentence_good": good, "sentence_bad": bad}))
    for flags, accuracy in (([], 0), (["--no-eos"], 1)):
        assert json.loads(cli("pairs", folder, path, "--json", *flags).out)["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("prefix", "joiner", "text", "given", "scored"),
    [
        ("all", None, "the wall", "all", " the wall"),
        ("all ", None, "the", "all", " the"),
        ("all", None, " the", "all", " the"),
        ("all\n", None, "the", "all\n", "the"),
        ("all", None, ", then.", "all", ", then."),
        ("all", None, "'s wall", "all", "'s wall"),
        ("do", None, "n’t", "do", "n’t"),
        ('"all', None, '" then', '"all', '" then'),
        ("all", None, '"then"', "all", ' "then"'),
        ("all", None, ".5 then", "all", " .5 then"),
        ("all", None, "(then)", "all", " (then)"),
        ("all", None, '"$5 then"', "all", ' "$5 then"'),
        ("all", None, '"[the] wall"', "all", ' "[the] wall"'),
        ('all "', None, "the", 'all "', "the"),
        ('" all "', None, "the", '" all "', " the"),
        ("„all“", None, "the", "„all“", " the"),
        ("all (", None, "the", "all (", "the"),
        ("\n\n", None, "the", "\n\n", "the"),
        ("雨", None, "が", "雨", "が"),
        ("all", " ", ", then", "all", " , then"),
        ("a t", "", "he", "a t", "he"),
        ("all", "\nA: ", "the", "all\nA:", " the"),
    ],
)
def test_what_stands_between_a_prefix_and_its_text(
    prefix, joiner, text, given, scored, gpt, plain_gpt
):
    before, after = gpt.tokenizer.encode_batch([given, scored])
    expected = surprisals(plain_gpt, before + after)[len(before) :]
    score = gpt.score(text, prefix=prefix, joiner=joiner, per_token=True, per_word=True)
    assert [value for _, value in score.per_token] == pytest.approx(expected, abs=1e-3)
    first_word = scored[: scored.index(text.split()[0]) + len(text.split()[0])]
    assert score.per_word[0].tokens == len(gpt.tokenizer.encode(first_word))


def test_a_line_break_is_a_choice_after_a_prefix(gpt, plain_gpt):
    before, after = gpt.tokenizer.encode_batch(["the wall", "\n"])
    expected = surprisals(plain_gpt, before + after)[len(before)]
    score = gpt.score("\n", prefix="the wall", eos=False, per_word=True)
    assert [-score.logprob, score.per_word[0].surprisal] == pytest.approx([expected] * 2, abs=1e-3)


def test_columns_without_a_header_have_no_names(loaded, write):
    with pytest.raises(LmbucketError, match="leave out --good and --bad"):
        loaded.pairs(write("a.tsv", "a\tb\n"), header=False, good="2", bad="1")


def test_each_text_may_have_its_own_prefix(loaded):
    expected = [loaded.score("b", prefix="a"), loaded.score("c"), loaded.score("b", prefix="e f")]
    for score in (loaded.score, loaded.score_stream):
        scores = score(iter("bcb"), prefix=["a", "", "e f"])
        assert [s.logprob for s in scores] == pytest.approx([s.logprob for s in expected])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": ["a"]}, "text 2 has no prefix"),
        ({"prefix": ["a"] * 3}, "more prefixes than texts"),
        ({"joiner": ""}, "no prefix to join"),
        ({"prefix": "caf", "joiner": ""}, "cannot join 'é' to 'caf'"),
        ({"bits": True}, "leave out --bits"),
        ({"trailing_spaces": True}, "leave out --trailing-spaces"),
        ({"context": "text"}, "choose from: sentence, stream"),
        ({"per_words": True}, r"unknown option 'per_words' \(did you mean 'per_word'"),
    ],
)
def test_a_setting_is_heeded_or_refused(options, message, loaded):
    with pytest.raises(LmbucketError, match=message):
        loaded.score(["é", "b"], **options)


def test_every_method_names_its_options(loaded):
    calls = [loaded.generate, loaded.evaluate, loaded.score_stream, loaded.rescore]
    for call in [*calls, lambda source, **options: loaded.select(source, 1, **options)]:
        with pytest.raises(LmbucketError, match=r"unknown option 'colour'.*choose from"):
            call("a", colour=1)


@pytest.mark.parametrize("kind", ["lstm", "gpt"])
def test_a_stream_carries_its_state_from_text_to_text(kind):
    model = random_model(kind)
    scores = LoadedModel(model).score(["a b", "", "c\nd"], context="stream")
    expected = surprisals(model, [3, 4, 2, 5, 2, 6])
    assert [-s.logprob for s in scores] == pytest.approx([sum(expected[:3]), 0, sum(expected[3:])])


@given(
    words=st.lists(st.sampled_from(["the", "wall", "a,", "then"]), min_size=1, max_size=4),
    prefix=st.sampled_from(["", "all"]),
    eos=st.booleans(),
)
def test_a_word_pays_for_the_space_after_it(words, prefix, eos, gpt, plain_gpt):
    """P(word and a space | all before, and its own space), from the Gluon block's whole output."""
    tokenizer, block = gpt.tokenizer, plain_gpt.block
    pieces = [" " * bool(prefix or number) + word for number, word in enumerate(words)]
    rows = tokenizer.encode_batch([prefix, *pieces])
    ids = [tokenizer.vocabulary.eos_id, *chain.from_iterable(rows)]
    chances = block(time_major([ids]))[0].softmax().asnumpy()[:, 0].astype(float)
    spaces = chances[:, [t.startswith("Ġ") for t in tokenizer.vocabulary.tokens]].sum(axis=1)
    expected, start = [], len(rows[0])
    for number, row in enumerate(rows[1:], 1):
        end = start + len(row)
        chance = np.prod(chances[np.arange(start, end), row]) / (spaces[start] if start else 1)
        expected.append(-math.log2(chance * (1 if eos and number == len(words) else spaces[end])))
        start = end
    options = {"per_word": True, "trailing_spaces": True, "bits": True, "eos": eos}
    score, _ = gpt.score([" ".join(words), "the the"], prefix=prefix, **options)
    assert [w.surprisal for w in score.per_word if w.word] == pytest.approx(expected, abs=1e-3)


def test_a_model_of_words_has_no_space_to_move(loaded):
    assert loaded.score("a b", per_word=True, trailing_spaces=True) == loaded.score(
        "a b", per_word=True
    )


def test_tuning_the_cache_on_the_measured_text_is_said(loaded, write, caplog):
    text, other = write("a.txt", "a b a b\n"), write("b.txt", "c d c\n")
    loaded.evaluate(text, cache=5, tune_cache=other)
    assert "flatters" not in caplog.text
    loaded.evaluate(text, cache=5, tune_cache=write("copy.txt", "a b a b"))
    assert "flatters" in caplog.text
