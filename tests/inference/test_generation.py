import itertools
import json
import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from lmbucket import load_model, resources
from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.inference.generating.generation import generations
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.inference.generating.sampling import draw_words
from lmbucket.inference.loaded import LoadedModel
from lmbucket.models.folder import Model, save_model
from lmbucket.models.hub.loading import load_hf
from lmbucket.models.transformer.kv_cache import KVCache
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary
from tests.inference.models import WORDS, logprob, random_model, time_major
from tests.training.support import ROOT

SEARCHES = [{"temperature": 0}, {"beam": 1}, {"beam": 4}]


def test_a_model_overfitted_on_one_sentence_writes_it_and_stops():
    model = random_model(spread=0.3, dropout=0)
    trainer = mx.gluon.Trainer(model.block.collect_params(), "adam", {"learning_rate": 0.1})
    for _ in range(80):
        with mx.autograd.record():
            logits, _ = model.block(time_major([[2, 3, 4]]))
            loss = -logits.log_softmax().pick(time_major([[3, 4, 2]])).sum()
        loss.backward()
        trainer.step(1)
    for options in [*SEARCHES, {"top_k": 1}, {"top_p": 0.5}]:
        assert LoadedModel(model).generate(**options) == ["a b"]


@pytest.mark.parametrize("kind", ["lstm", "gru", "awd", "big_rnn"])
def test_greedy_matches_rereading_the_whole_text(kind):
    model, ids = random_model(kind, spread=1.2), [5, 3]
    while len(ids) < 10:
        logits = model.block(time_major([[2, *ids]]))[0].asnumpy()[-1, 0]
        if (word := 1 + logits[1:].argmax()) == 2:
            break
        ids.append(word)
    for options in SEARCHES[:2]:
        found = LoadedModel(model).generate("c a", max_length=8, **options)
        assert found == [model.tokenizer.decode(ids)]


@pytest.mark.parametrize("options", [*SEARCHES, {"seed": 3}])
def test_a_prompt_does_not_notice_its_neighbours(options):
    loaded = LoadedModel(random_model(spread=1.2))
    prompts = ["a b c", "f e d " * 10, "", "b a d"]
    together = loaded.generate(prompts, max_length=6, **options)
    assert together[:1] == loaded.generate(prompts[0], max_length=6, **options)
    if "seed" not in options:
        assert together == [loaded.generate(one, max_length=6, **options)[0] for one in prompts]


def test_a_wide_beam_finds_the_likeliest_sentences(model, loaded):
    texts = [
        " ".join(["c", *words])
        for length in range(3)
        for words in itertools.product(WORDS[3:], repeat=length)
    ]
    best = sorted(texts, key=lambda text: -logprob(model, text))[:5]
    assert loaded.generate("c", beam=400, count=5, max_length=3, unknown=False) == best


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.5, 0, 0.25, 0.15]),
        ({"temperature": 0.5}, np.array([0.01, 0.25, 0, 0.0625, 0.0225]) / 0.345),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 5 / 9, 0, 2.5 / 9, 1.5 / 9]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"top_k": 99, "temperature": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_words_are_drawn_in_the_right_shares(options, shares):
    scores = np.array([np.log(0.1), np.log(0.5), -np.inf, np.log(0.25), np.log(0.15)])
    rows = np.tile(scores.astype(np.float32), (3000, 1))
    drawn = Counter(draw_words(rows, GenerateOptions(**options), np.arange(3000) / 3000).tolist())
    assert set(drawn) == set(np.flatnonzero(shares))
    assert [drawn[word] / 3000 for word in range(5)] == pytest.approx(shares, abs=0.001)


@pytest.mark.parametrize("options", [*SEARCHES, {"count": 70}])
def test_padding_is_never_written_however_likely(options):
    model = random_model()
    model.block.decoder.bias.data()[:3] = mx.nd.array([30, 20, 10])
    texts = LoadedModel(model).generate(max_length=4, **options)
    assert set(" ".join(texts).split()) == {"<unk>"}
    texts = LoadedModel(model).generate(max_length=4, unknown=False, **options)
    assert all(text in WORDS[3:] for text in texts)


def test_samples_follow_the_seed_alone(loaded):
    before = np.random.get_state()[1].copy()
    first = loaded.generate(count=6, seed=1, max_length=10)
    assert first[:3] == loaded.generate(count=3, seed=1, max_length=10)
    assert first != loaded.generate(count=6, seed=2, max_length=10)
    assert len(set(first)) > 3 and (np.random.get_state()[1] == before).all()


def test_a_space_after_a_prompt_ends_its_word(model, loaded):
    characters = Model(model.block, Tokenizer(Vocabulary([*WORDS[:-1], " "]), characters=True))
    texts = LoadedModel(characters).generate("ab ", count=20, max_length=3)
    assert all(text.startswith("ab ") for text in texts)
    assert loaded.generate("a b ", count=5) == loaded.generate("a b", count=5)


def test_the_command_keeps_prompts_as_typed(cli, folder, loaded, write):
    flags = ["--prompt", "Zebra a", "--prompts", write("prompts.txt", "b\n"), "--max-length", 5]
    texts = json.loads(cli("generate", folder, *flags, "--json").out)["texts"]
    assert texts == loaded.generate(["Zebra a", "b"], max_length=5)
    assert texts[0].startswith("Zebra a")
    assert cli("generate", folder, *flags).out.splitlines() == texts


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 0},
        {"beam": 0},
        {"beam": 2, "count": 3},
        {"beam": 2, "top_k": 3},
        {"max_length": 0},
        {"count": 10**9},
    ],
)
def test_bad_settings_are_named(options, loaded):
    with pytest.raises(LmbucketError, match=next(iter(options))):
        loaded.generate(**options)


def test_bert_points_to_fill_mask():
    bert = LoadedModel(random_model("bert"))
    with pytest.raises(LmbucketError, match="fill-mask"):
        bert.generate()
    assert len(bert.fill_mask("a [MASK]", top_k=3)[0]) == 3


@pytest.mark.parametrize("options", [{}, {"top_p": 0.7}, {"top_k": 300, "top_p": 0.9}], ids=str)
def test_a_draw_from_many_words_is_that_of_a_plain_running_sum(options):
    scores = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)
    scores[100:400] = -np.inf
    ids = np.argsort(-scores)[: options.get("top_k")] if options else np.arange(1000)
    ends = np.exp(scores[ids].astype(float)).cumsum()
    ends = ends[: ends.searchsorted(options.get("top_p", 1) * ends[-1]) + 1]
    shares = np.random.default_rng(1).random(300)
    found = draw_words(np.tile(scores, (300, 1)), GenerateOptions(**options), shares)
    assert found.tolist() == ids[ends.searchsorted(shares * ends[-1])].tolist()


@pytest.mark.parametrize("options", [{"count": 3}, {"count": 10**6}, {"beam": 2, "count": 2}])
def test_texts_come_while_prompts_are_still_to_be_read(loaded, options):
    prompts = (WORDS[3 + number % 6] for number in range(10_000))
    texts = generations(loaded.scorer(), prompts, GenerateOptions(max_length=4, **options))
    tracemalloc.start()
    first = [result.text for result in itertools.islice(texts, 130)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000 and len(list(prompts)) > 9_800
    fewer = options | {"count": min(options["count"], 130)}
    assert first[:12] == loaded.generate([*"abcdef"], max_length=4, **fewer)[:12]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_command_prints_before_it_has_read_all_prompts(flags, cli, folder, write):
    path = write("prompts.jsonl", '{"text": "a"}\n' * 200 + "broken\n")
    outcome = cli("generate", folder, "--prompts", path, "--max-length", 1, *flags)
    assert outcome.code == 2 and outcome.out.count("a") >= 128


def test_the_command_prints_each_text_on_a_line_that_reads_back(cli, folder):
    texts = ["a\nb", "a\\nb", "a\\\nb", "a\\\\n", "1\\/2 \\", "a\r\x1b\x85\u2028b", "\\x1b é"]
    flags = [f"--prompt={text}" for text in texts] + ["--max-length=1"]
    as_json = cli("generate", folder, *flags, "--json").out
    written = json.loads(as_json)["texts"]
    assert all(map(str.startswith, written, texts)) and as_json[:-1].isprintable()
    lines = cli("generate", folder, *flags).out.splitlines()
    escape = re.compile(r"\\(\\|n|r|x..|u....)")
    read = [escape.sub(lambda m: m[0].encode().decode("unicode_escape"), line) for line in lines]
    assert read == written and lines[4].startswith("1\\/2")


def test_a_model_of_bytes_writes_on_past_a_line_break(cli, tmp_path):
    hub = load_hf(ROOT / "tests" / "fixtures" / "gpt2-hub", [mx.cpu()], {"output_bias": True})
    (line_break,) = hub.tokenizer.encode("\n")
    hub.block.decoder.bias.data()[line_break] = 1000
    save_model(tmp_path, Model(hub.block, hub.tokenizer))
    assert load_model(tmp_path).generate("a\n b", max_length=3) == ["a\n b\n\n\n"]
    assert cli("generate", tmp_path, "--prompt", "a", "--max-length", 2).out == "a\\n\\n\n"


def test_a_model_that_predicts_no_first_word_needs_a_prompt(model):
    unopened = LoadedModel(Model(model.block, Tokenizer(Vocabulary(WORDS, opens=False))))
    assert unopened.generate("a")[0].startswith("a")
    with pytest.raises(LmbucketError, match="prompt 2 is empty"):
        unopened.generate(["a", " "])


@pytest.fixture(scope="module")
def endless_gpt():
    """With 24 positions, and texts that always run to their limit."""
    model = random_model("gpt", spread=0.2, output_bias=True)
    model.block.decoder.bias.data()[2] = -1000
    return LoadedModel(model)


@pytest.mark.parametrize("options", [{"count": 8}, {"beam": 8}], ids=str)
@pytest.mark.parametrize(
    ("prompt", "added"), [(0, 5), (18, 6), (18, 7), (23, 2), (24, 1), (24, 3), (40, 30), (3, 33)]
)
def test_the_estimate_of_kept_keys_is_what_is_held(
    endless_gpt, prompt, added, options, monkeypatch
):
    held, allocate = [], KVCache.allocate

    def counted(store, count, texts):
        in_use = {row for user in store.users for rows in user.rows for row in rows.tolist()}
        taken = allocate(store, count, texts)
        held.append((len(in_use) + count) * sum(table[0].nbytes for table in store.tables))
        return taken

    monkeypatch.setattr(KVCache, "allocate", counted)
    endless_gpt.generate("a " * prompt, max_length=added, **options)
    estimate = endless_gpt.scorer().state_bytes(prompt, added, 8, is_beam="beam" in options)
    if "count" in options:
        assert estimate == max(held)
    else:  # how much of their new words a beam's rows share cannot be known beforehand
        token_bytes = 2 * 2 * 8 * 4  # layers, a key and a value, width, float32
        unshared = 7 * min(added - 1, 12) + (24 if prompt == 24 else 0)  # which moves as it is read
        assert 0 <= max(held) - estimate <= unshared * token_bytes


def test_a_beam_is_refused_at_the_start_if_its_window_will_move(endless_gpt, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 2e5)
    assert endless_gpt.generate("a " * 20, beam=256, max_length=4)
    monkeypatch.setattr(KVCache, "allocate", None)
    with pytest.raises(LmbucketError, match=r"to the 20 of prompt 1 .* lower --beam"):
        endless_gpt.generate("a " * 20, beam=256, max_length=5)


def test_samples_go_fewer_at_a_time_where_memory_is_short(endless_gpt, monkeypatch):
    expected = endless_gpt.generate(["a " * 20, "b"], count=9, max_length=6)
    sizes, grow = [], KVCache._grow
    monkeypatch.setattr(KVCache, "_grow", lambda store, n: (sizes.append(n), grow(store, n)))
    monkeypatch.setattr("lmbucket.models.transformer.kv_cache._UNCHECKED_BYTES", 0)
    monkeypatch.setattr(resources, "free_memory", lambda: 1e4)
    assert endless_gpt.generate(["a " * 20, "b"], count=9, max_length=6) == expected
    assert max(sizes) < 9 * 13  # what nine rows read when their window moves


def test_keys_that_outgrow_memory_are_refused_and_not_allocated(monkeypatch):
    store = KVCache(1, lambda rows: np.empty((rows, 1)), token_bytes=10**6)
    monkeypatch.setattr(resources, "free_memory", lambda: 110 * 10**6)
    assert len(store.allocate(100, 50)) == 100 and len(store.tables[0]) <= 110
    with pytest.raises(LmbucketError, match="lower --beam"):
        store.allocate(300, 50)


def test_the_generator_works_in_numpy_mode_and_hands_it_back(loaded):
    expected = loaded.generate("a", count=70, max_length=3)
    with mx.util.np_shape(True), mx.util.np_array(True):
        texts = generations(loaded.scorer(), ["a"], GenerateOptions(count=70, max_length=3))
        assert [result.text for result in texts if mx.util.is_np_array()] == expected
