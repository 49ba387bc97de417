"""Replayed steps, among other calls, against the Gluon block on each row's whole text."""

import numpy as np
import pytest

from lmbucket import LoadedModel
from lmbucket.kernels.recording import Recording
from lmbucket.models.weights import named_parameters
from tests.inference.models import RECURRENT, random_model, time_major


def next_words(block, texts):
    logits = block(time_major(texts))[0]
    return logits[-1].log_softmax().asnumpy()


@pytest.mark.parametrize("kind", RECURRENT)
def test_steps_among_other_calls_give_what_the_block_gives(kind, monkeypatch):
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replays.append(replay(self)))
    model, generator = LoadedModel(random_model(kind)), np.random.default_rng(0)
    scorer, block = model.scorer(), model.block
    start = [model.tokenizer.vocabulary.eos_id]
    branches = [([start, start], scorer.read([[], []])[1])]
    for turn in range(60):
        texts, state = branches[generator.integers(len(branches))]
        if turn % 7 == 6:
            rows = generator.integers(len(texts), size=generator.integers(1, 4))
            texts, state = [texts[row] for row in rows], scorer.select(state, rows)
        if turn % 11 == 10:
            model.score("a b " * turn)  # which moves the buffers
        if turn % 20 == 19:  # the states that were made before no longer hold
            texts, branches = [start, start], []
            for parameter in named_parameters(block).values():
                parameter.data()[:] *= -1
            state = model.scorer().read([[], []])[1]
        ids = generator.integers(3, 8, len(texts)).tolist()
        texts = [[*text, new_id] for text, new_id in zip(texts, ids, strict=True)]
        logprobs, state = scorer.step(state, ids)
        np.testing.assert_allclose(logprobs, next_words(block, texts), atol=1e-4)
        branches.append((texts, state))
    assert len(replays) > 20
