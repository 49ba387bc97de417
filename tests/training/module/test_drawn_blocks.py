"""Any block trains as in plain Gluon, with no help from the first-run check.

LMBUCKET_DRAWN_BLOCKS=5000 draws more of them.
"""

import os

import numpy as np
import pytest

from lmbucket.training.module.agreement import Check
from tests.training.module import grammar

BLOCKS = int(os.environ.get("LMBUCKET_DRAWN_BLOCKS", "25"))
HABITS = "asks a shape", "reads a value"
GIVING_UP = "the whole block", "each whole layer"


def assert_close(found, expected, scale, what):
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected) + 1e-4 * scale, what


@pytest.mark.parametrize("seed", range(BLOCKS))
def test_a_drawn_block_has_plain_gluons_losses_gradients_and_outputs(seed, monkeypatch):
    monkeypatch.setattr(Check, "__call__", lambda *_: None)
    expected_steps, expected_outputs, expected_merged = grammar.by_plain_gluon(seed)
    habit = HABITS[seed % 2]
    for options in ({}, {"kernels": False}, {"habit": habit}):
        steps, outputs, merged, swaps = grammar.by_the_module(seed, **options)
        story = f"{options}: {grammar.Drawn(seed).story}"
        if "kernels" in options:
            assert not any(swap.swapped for swap in swaps)
        else:
            given_up = {swap.reason for swap in swaps if swap.operator in GIVING_UP}
            # After a read, autograd has a record of a mask that is made with `ones_like`.
            allowed = (
                {"its mask needs a gradient"} if "reads a value" in options.values() else set()
            )
            assert given_up <= allowed, story
        assert merged == expected_merged, story
        for (loss, gradients), (wanted, expected) in zip(steps, expected_steps, strict=True):
            assert loss == pytest.approx(wanted, rel=1e-4, abs=1e-5), story
            largest = max(1, *map(np.linalg.norm, expected))
            for pair in zip(gradients, expected, strict=True):
                assert_close(*pair, largest, story)
        for pair in zip(outputs, expected_outputs, strict=True):
            assert_close(*pair, 1, story)
