import numpy as np
import pytest

from lmbucket import LmbucketError, LoadedModel, Model, load_model
from lmbucket.backend import mx
from lmbucket.models.folder import save_model
from tests.inference.models import LEFT_TO_RIGHT, random_model, surprisals

EOS = 2
ROWS = np.array([[3, 4, 5, EOS], [6, 6, 1, EOS]])


def walked(scorer, rows):
    (logprobs, state), totals = scorer.start(len(rows)), 0
    for ids in rows.T:
        assert logprobs.shape == (len(rows), 10) and np.allclose(np.exp(logprobs).sum(1), 1)
        totals += logprobs[np.arange(len(rows)), ids]
        logprobs, state = scorer.step(state, ids)
    return totals


@pytest.mark.parametrize("kind", LEFT_TO_RIGHT)
def test_steps_add_up_to_the_score(kind):
    model = random_model(kind)
    loaded = LoadedModel(model)
    totals = walked(loaded.scorer(), ROWS)
    assert totals == pytest.approx([-surprisals(model, row[:-1]).sum() for row in ROWS], 1e-5)
    assert totals == pytest.approx([s.logprob for s in loaded.score(["a b c", "d d x"])], 1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gpt"])
def test_states_and_answers_outlive_later_calls(kind):
    loaded = LoadedModel(random_model(kind))
    scorer = loaded.scorer()
    first, state = scorer.step(scorer.start(2)[1], [3, 4])
    kept, once = first.copy(), scorer.step(state, [5, 6])[0]
    loaded.score(["a b c d e f"] * 9)
    picked = scorer.step(scorer.select(state, [1, 1, 0]), [6, 7, 5])[0]
    assert np.array_equal(picked[[2, 0]], once) and not np.array_equal(picked[0], picked[1])
    assert np.array_equal(scorer.step(state, [5, 6])[0], once) and np.array_equal(first, kept)
    assert np.allclose(scorer.read([[3, 5], [4, 6]])[0], once, 0, 1e-5)
    assert scorer.step(scorer.select(state, []), [])[0].shape == (0, 10)


@pytest.mark.parametrize("kind", ["lstm", "big_rnn", "gpt", "llama"])
@pytest.mark.parametrize("use_kernels", [True, False])
def test_states_of_any_calls_can_be_joined(kind, use_kernels, monkeypatch):
    if not use_kernels:
        monkeypatch.setattr("lmbucket.models.transformer.block.runs_kernels", lambda *_: False)
    scorer, generator = LoadedModel(random_model(kind)).scorer(), np.random.default_rng(0)
    pool = [([], scorer.start(0)[1])]
    for _ in range(30):  # as a CTC decoder goes on from prefixes of any age
        fresh = [
            generator.integers(3, 10, length).tolist() for length in generator.integers(30, size=2)
        ]
        pool.append((fresh, scorer.read(fresh)[1]))
        chosen = [pool[number] for number in generator.integers(len(pool), size=3)]
        texts = [text for texts, _ in chosen for text in texts]
        ids = generator.integers(3, 10, len(texts))
        logprobs, state = scorer.step(scorer.join(state for _, state in chosen), ids)
        texts = [[*text, word] for text, word in zip(texts, ids, strict=True)]
        np.testing.assert_allclose(logprobs, scorer.read(texts)[0], atol=1e-4)
        pool.append((texts[:2], scorer.select(state, range(len(texts[:2])))))
    with pytest.raises(LmbucketError, match="not a state of this scorer"):
        scorer.join([state, LoadedModel(random_model(kind)).scorer().start(1)[1]])


def test_running_the_block_between_steps_changes_nothing(tmp_path):
    save_model(tmp_path, random_model(embed=64, hidden=64))
    loaded = load_model(tmp_path)
    scorer = loaded.scorer()
    before = walked(scorer, ROWS)
    loaded.block(mx.nd.ones((30, 20)))[0].wait_to_read()
    assert np.array_equal(walked(scorer, ROWS), before)
    loaded.block.decoder.bias.data()[3] += 1
    wanted = -surprisals(Model(loaded.block, loaded.tokenizer), ROWS[0, :-1]).sum()
    assert walked(loaded.scorer(), ROWS)[0] == pytest.approx(wanted, 1e-5) != before[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scorer, state: scorer.step(state, [1]), "has 2 rows"),
        (lambda scorer, state: scorer.step(state, [1, 10]), "ids run from 0 to 9"),
        (lambda scorer, state: scorer.step(state, [1.5, 2]), "whole numbers"),
        (lambda scorer, state: scorer.select(state, [-1]), "row numbers run from 0 to 1"),
        (lambda scorer, state: scorer.step(None, [1, 2]), "not a state"),
        (lambda _, state: LoadedModel(random_model()).scorer().step(state, [1, 2]), "not a state"),
        (lambda scorer, _: scorer.start(-1), "rows must be"),
        (lambda *_: LoadedModel(random_model("bert")).scorer().start(1), "left to right"),
    ],
)
def test_mistakes_are_named(call, message):
    scorer = LoadedModel(random_model()).scorer()
    with pytest.raises(LmbucketError, match=message):
        call(scorer, scorer.start(2)[1])
