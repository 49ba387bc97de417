"""Stop strings, penalties, lengths, log-probabilities and streams."""

import json
import sys

import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, load_model
from lmbucket.models.folder import Model, save_model
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer, bert_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary
from tests.hub_variants import FIXTURES
from tests.inference.models import WORDS, random_model, surprisals, time_major


def with_words(words, *, characters=False, **rules):
    vocabulary = Vocabulary([*WORDS[:3], *words])
    tokenizer = Tokenizer(vocabulary, TextRules(**rules), characters=characters)
    return LoadedModel(Model(random_model().block, tokenizer))


def with_word_pieces():
    tokens = ["[PAD]", "[UNK]", "[SEP]", "a", "b", "##b", ",", "##,", '"', "("]
    return LoadedModel(Model(random_model(spread=0.1).block, bert_tokenizer(tokens, "", False)))


MODELS = {
    "word pieces": with_word_pieces,
    "words": lambda: LoadedModel(random_model("llama")),
    "characters": lambda: with_words("abc é\\n", characters=True),
    "prose": lambda: with_words(["a", "b", '"', ",", "(", ")", "'s"], split_punctuation=True),
    "byte-level": lambda: load_model(FIXTURES / "qwen2-hub"),
    "byte fallback": lambda: load_model(FIXTURES / "llama-hub"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_streams_and_stops_agree_with_the_whole_text(kind):
    model, generator = MODELS[kind](), np.random.default_rng(0)
    for seed in range(40):
        prompt = ["", "a b", "a ", "é"][seed % 4]
        options = {"seed": seed, "max_length": 14, "min_length": 5, "temperature": 3}
        (whole,) = model.generate(prompt, logprobs=True, **options)
        assert "".join(model.generate_stream(prompt, **options)) == whole.continuation
        added = whole.continuation
        starts = generator.integers(1, len(added), 2)
        stops = [added[start : start + generator.integers(1, 5)] for start in starts]
        given = len(prompt) - len(prompt.rstrip()) if kind == "characters" else 0
        # The stop string that is complete first, or one that began sooner in the same token.
        cuts = {added[: added.index(stop, given)] for stop in stops}
        (cut,) = model.generate(prompt, stop=stops, logprobs=True, **options)
        assert cut.ending == "stop" and cut.continuation in cuts
        assert not any(stop in cut.continuation[given:] for stop in stops)
        assert cut.per_token == whole.per_token[: len(cut.per_token)]
        assert "".join(model.generate_stream(prompt, stop=stops, **options)) == cut.continuation


def scripted(model, text, monkeypatch):
    """Has the model write this text. Returns the ids that are still to come."""
    ids = model.tokenizer.encode(text)
    monkeypatch.setattr(
        "lmbucket.inference.generating.sampling.draw_words", lambda *_: np.array([ids.pop(0)])
    )
    return ids


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_a_stream_gives_whole_characters_as_they_come(kind, monkeypatch):
    model = MODELS[kind]()
    to_come = scripted(model, "東😀a<b<c>xyz", monkeypatch)
    stream = model.generate_stream(stop="<c>")
    assert [(piece, len(to_come)) for piece in stream] == [
        ("東", 13),
        ("😀", 9),
        ("a", 8),
        ("<b", 6),
    ]
    assert len(to_come) == 3


def test_a_stop_string_in_the_prompt_does_not_count():
    model = MODELS["words"]()
    options = {"max_length": 3, "min_length": 3, "unknown": False}
    assert model.generate("zz", stop="zz", **options) == model.generate("zz", **options)


@pytest.mark.parametrize(
    "options", [{"temperature": 2, "top_k": 4, "repetition_penalty": 3}, {"beam": 6}]
)
def test_log_probabilities_are_the_models_own(options):
    model = random_model("llama")
    results = LoadedModel(model).generate("a b", count=6, max_length=4, logprobs=True, **options)
    for result in results:
        ids = model.tokenizer.encode(result.text)
        tokens, logprobs = zip(*result.per_token, strict=True)
        ending = ["<eos>"] if result.ending == "end" else []
        assert list(tokens) == result.continuation.split() + ending
        assert logprobs == pytest.approx(-surprisals(model, ids)[2 : 2 + len(tokens)], abs=1e-4)
        assert result.logprob == pytest.approx(sum(logprobs))


@pytest.mark.parametrize("kind", ["lstm", "llama"])
@pytest.mark.parametrize("search", [{"temperature": 0}, {"beam": 1}])
def test_the_penalty_acts_on_the_logits_of_used_tokens(kind, search):
    model, prompts, expected = random_model(kind), ["a", "b c", "d e f"], []
    for prompt in prompts:
        ids = model.tokenizer.encode(prompt)
        for _ in range(8):
            logits = model.block(time_major([[2, *ids]]))[0][-1, 0].asnumpy()
            logits[ids] = np.minimum(logits[ids] * 2, logits[ids] / 2)
            if (word := logits[1:].argmax() + 1) == 2:
                break
            ids.append(word)
        expected.append(model.tokenizer.decode(ids))
    loaded = LoadedModel(model)
    assert loaded.generate(prompts, max_length=8, repetition_penalty=2, **search) == expected
    assert loaded.generate(prompts, max_length=8, **search) != expected


@pytest.mark.parametrize("search", [{"count": 60}, {"beam": 60, "count": 60}])
def test_no_text_ends_before_the_least_length(search):
    model = LoadedModel(random_model("llama", spread=0.1))
    for least in (0, 3):
        texts = model.generate("a", min_length=least, max_length=6, **search)
        assert min(len(text.split()) for text in texts) == 1 + least


def test_a_beam_closes_a_text_at_a_stop_string():
    results = MODELS["words"]().generate("a", beam=30, count=30, stop=" b", logprobs=True)
    assert {result.ending for result in results} >= {"stop", "end"}
    for result in results:
        assert " b" not in result.text
        assert (result.per_token[-1][0] == "b") == (result.ending == "stop")


def test_no_seed_gives_fresh_samples():
    model = MODELS["words"]()
    assert model.generate(count=30, seed=None) != model.generate(count=30, seed=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ""}, "non-empty"),
        ({"stop": ["a", 3]}, "non-empty"),
        ({"min_length": 101}, "above max_length"),
        ({"repetition_penalty": float("nan")}, "repetition_penalty"),
        ({"repetition_penalty": None}, "repetition_penalty"),
        ({"count": 2}, "one text"),
        ({"beam": 2}, "neither a beam"),
        ({"logprobs": True}, "use generate"),
    ],
)
def test_a_mistake_is_refused_before_the_first_piece_is_asked_for(options, message):
    with pytest.raises(LmbucketError, match=message):
        MODELS["words"]().generate_stream("a", **options)


def test_the_command_prints_the_same_on_a_terminal(cli, tmp_path, monkeypatch):
    save_model(tmp_path, MODELS["characters"]()._model)
    arguments = "generate", tmp_path, "--count", 70, "--prompt", "a\\", "--max-length", 9
    piped = cli(*arguments).out
    assert piped.count("\n") == 70
    monkeypatch.setattr("lmbucket.inference.generating.draft.Draft.finished", None)
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    assert cli(*arguments).out == piped


def test_the_command_reads_escapes_and_gives_log_probabilities(cli, monkeypatch):
    scripted(MODELS["byte-level"](), "a\\n\nb", monkeypatch)
    flags = "--stop", "zz", "--stop", r"\n", "--logprobs", "--json", "--seed", "None"
    (result,) = json.loads(cli("generate", FIXTURES / "qwen2-hub", *flags).out)["generations"]
    assert (result["text"], result["ending"]) == ("a\\n", "stop")
    assert result["logprob"] == pytest.approx(sum(t["logprob"] for t in result["per_token"]))
