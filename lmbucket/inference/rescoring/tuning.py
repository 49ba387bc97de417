"""The rescoring weights that cost least."""

from collections.abc import Callable
from itertools import combinations, islice

import numpy as np

from lmbucket.inference.rescoring.judging import Judge
from lmbucket.inference.rescoring.table import FIRST_PASS, FURTHER, MODEL, WORDS, Table

Cost = Callable[[np.ndarray], float]  # given a score for each hypothesis

_LM_RATIOS = np.concatenate([[0], np.geomspace(0.02, 50, 40)])
_BONUS_RATIOS = np.linspace(-2, 2, 41)
_STEPS = np.concatenate([-np.geomspace(30, 0.01, 30), np.geomspace(0.01, 30, 30)])
_ROUNDS = 8
_MAX_DIAGONALS = 30


def _most_central(costs: np.ndarray) -> tuple[int, ...]:
    """Returns the index of the least cost.

    Of equally good points, it takes the most central, which is likeliest to hold on other lists.
    """
    tied = np.argwhere(costs == costs.min())
    return tuple(tied[np.square(tied - tied.mean(axis=0)).sum(axis=1).argmin()])


def _grid_search(features: np.ndarray, units: np.ndarray, cost: Cost) -> tuple[np.ndarray, float]:
    """Returns the best weights for the model and the words alone, and their cost."""
    grid = np.array(
        [
            [
                units[FIRST_PASS] + ratio * units[MODEL] + bonus * (1 + ratio) * units[WORDS]
                for bonus in _BONUS_RATIOS
            ]
            for ratio in _LM_RATIOS
        ]
    )
    costs = np.array([[cost(features @ point) for point in row] for row in grid])
    return grid[_most_central(costs)], costs.min()


def _directions(axes: list[np.ndarray]) -> list[np.ndarray]:
    """Returns the lines to search along: each axis, and some diagonals between two of them."""
    directions = axes[::-1]
    for one, other in islice(combinations(axes, 2), _MAX_DIAGONALS // 2):
        directions += [one + other, one - other]
    return directions


def best_weights(features: np.ndarray, sizes: np.ndarray, cost: Cost) -> np.ndarray:
    """Returns a weight for each column of the hypotheses' features. Lists have these `sizes`.

    The columns are the first-pass score, whose weight is 1, a model's score, the words, and any
    others. The model's and the words' weights come from a grid that includes leaving both at 0. If
    there are others, line searches follow, which move only for a gain. Steps follow the columns'
    spreads, so their units do not matter.
    """
    means = np.add.reduceat(features, np.cumsum(sizes) - sizes) / sizes[:, None]
    spreads = (features - means.repeat(sizes, axis=0)).std(axis=0)
    varies = spreads > 1e-9
    spreads = np.where(varies, spreads, 1)
    # For each column, the weights that give it alone the first pass's spread.
    units = np.diag(spreads[FIRST_PASS] / spreads)
    weights, least_cost = _grid_search(features, units, cost)
    if not varies[FURTHER:].any():
        return weights

    axes = [units[column] for column in np.flatnonzero(varies) if column != FIRST_PASS]
    directions = _directions(axes)
    for _ in range(_ROUNDS):
        cost_before = least_cost
        for direction in directions:
            scores = features @ weights
            change = features @ direction
            steps = _STEPS * np.abs(weights * spreads).sum() / spreads[FIRST_PASS]
            costs = np.array([cost(scores + step * change) for step in steps])
            if costs.min() < least_cost:
                least_cost = costs.min()
                tied = np.flatnonzero(costs == least_cost)
                weights = weights + steps[tied[len(tied) // 2]] * direction
        if least_cost == cost_before:
            break
    return weights


def tuned_weights(table: Table, judge: Judge, with_models: bool = True) -> np.ndarray:
    """Returns the table's best weights; without `with_models`, with the models' held at 0.

    Hypotheses that the first pass ruled out take no part, or they would set the steps' size.
    """
    judge = judge.only(table.in_play[judge.rows])
    used = np.ones(table.rows.shape[1], bool)
    used[table.model_columns] = with_models
    features = np.where(used, table.rows[judge.rows], 0)
    return np.where(used, best_weights(features, judge.sizes, judge.cost), 0)


def held_out_figure(table: Table, judge: Judge) -> float:
    """Returns the figure with each half of the lists under weights tuned on the other half."""
    list_numbers = np.unique(judge.list_numbers)
    in_first_half = judge.list_numbers < list_numbers[len(list_numbers) // 2]
    scores = np.empty(len(judge.rows))
    for half in (in_first_half, ~in_first_half):
        weights = tuned_weights(table, judge.only(~half))
        scores[half] = table.scores(weights)[judge.rows[half]]
    return judge.figure(scores)
