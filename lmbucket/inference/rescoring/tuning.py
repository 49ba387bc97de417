"""The rescoring weights that cost least."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from lmbucket.inference.rescoring.judging import Judge
from lmbucket.inference.rescoring.table import Table

_LM_RATIOS = np.concatenate([[0], np.geomspace(0.02, 50, 40)])
_BONUS_RATIOS = np.linspace(-2, 2, 41)
_STEPS = np.concatenate([-np.geomspace(30, 0.01, 30), np.geomspace(0.01, 30, 30)])
_ROUNDS, _MOST_DIAGONALS = 8, 30


def _most_central(costs: np.ndarray) -> tuple[int, ...]:
    """Of equally good points, the one that is likeliest to hold on other lists."""
    tied = np.argwhere(costs == costs.min())
    return tuple(tied[np.square(tied - tied.mean(axis=0)).sum(axis=1).argmin()])


def best_weights(
    features: np.ndarray, sizes: np.ndarray, cost: Callable[[np.ndarray], float]
) -> np.ndarray:
    """A weight for each column of the hypotheses' features. Lists have these `sizes`.

    The columns are the first-pass score, whose weight is 1, a model's score, the words, and any
    others. The second and third come from a grid that includes leaving both at 0. If there are
    others, line searches follow, which move only for a gain. Steps follow the columns' spreads, so
    their units do not matter.
    """
    means = np.add.reduceat(features, np.cumsum(sizes) - sizes) / sizes[:, None]
    spreads = (features - means.repeat(sizes, axis=0)).std(axis=0)
    varies = spreads > 1e-9
    spreads = np.where(varies, spreads, 1)
    units = np.diag(spreads[0] / spreads)
    grid = np.array(
        [
            [
                units[0] + ratio * units[1] + bonus * (1 + ratio) * units[2]
                for bonus in _BONUS_RATIOS
            ]
            for ratio in _LM_RATIOS
        ]
    )
    costs = np.array([[cost(features @ point) for point in row] for row in grid])
    weights, least = grid[_most_central(costs)], costs.min()
    if not varies[3:].any():
        return weights

    axes = [units[column] for column in np.flatnonzero(varies[1:]) + 1]
    pairs = list(combinations(axes, 2))[: _MOST_DIAGONALS // 2]
    for _ in range(_ROUNDS):
        before = least
        for direction in [*axes[::-1], *(a + sign * b for a, b in pairs for sign in (1, -1))]:
            scores, change = features @ weights, features @ direction
            steps = _STEPS * np.abs(weights * spreads).sum() / spreads[0]
            costs = np.array([cost(scores + step * change) for step in steps])
            if costs.min() < least:
                tied = np.flatnonzero(costs == costs.min())
                weights, least = weights + steps[tied[len(tied) // 2]] * direction, costs.min()
        if least == before:
            break
    return weights


def tuned_weights(table: Table, judge: Judge, with_models: bool = True) -> np.ndarray:
    """Hypotheses that the first pass ruled out take no part, or they would set the steps' size."""
    judge = judge.only(table.in_play[judge.rows])
    used = np.ones(table.rows.shape[1], bool)
    used[table.model_columns] = with_models
    features = np.where(used, table.rows[judge.rows], 0)
    return np.where(used, best_weights(features, judge.sizes, judge.cost), 0)


def held_out_figure(table: Table, judge: Judge) -> float:
    """With each half of the lists under weights that were tuned on the other half."""
    list_numbers = np.unique(judge.list_numbers)
    in_first_half = judge.list_numbers < list_numbers[len(list_numbers) // 2]
    scores = np.empty(len(judge.rows))
    for half in (in_first_half, ~in_first_half):
        weights = tuned_weights(table, judge.only(~half))
        scores[half] = table.scores(weights)[judge.rows[half]]
    return judge.figure(scores)
