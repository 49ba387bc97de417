"""How well scores put relevant passages first. A label of 0.5 or more counts as relevant."""

import numpy as np


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The chance that a relevant pair outscores another, ties as half; None without both kinds."""
    relevant, others = scores[labels >= 0.5], np.sort(scores[labels < 0.5])
    if not len(relevant) or not len(others):
        return None
    beaten = others.searchsorted(relevant, "left") + others.searchsorted(relevant, "right")
    return float(beaten.mean() / 2 / len(others))


def mean_reciprocal_rank(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> float | None:
    """Over the groups with a relevant passage. A tie goes against it, whatever the rows' order."""
    relevant = labels >= 0.5
    if not relevant.any():
        return None
    best = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(best, groups[relevant], scores[relevant])
    ahead = np.bincount(groups[~relevant & (scores >= best[groups])], minlength=len(best))
    return float(np.mean(1 / (1 + ahead[np.unique(groups[relevant])])))
