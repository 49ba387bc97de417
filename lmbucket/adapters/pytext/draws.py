"""Weighted draws by hand, for samplers of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lmbucket.adapters.gpflow.index_managers import Rng, checked_rng
from lmbucket.adapters.pytext.task_readers import next_batch
from lmbucket.batching.mixing.task_orders import checked_weights
from lmbucket.errors import LmbucketError, require_choice


def extract_iterator_properties(weights: Mapping[str, float]) -> tuple[list[str], np.ndarray]:
    """Returns the tasks' names, and their shares in the same order."""
    weights = checked_weights(weights)
    values = np.array(list(weights.values()))
    return list(weights), values / values.sum()


def named_weights(names: Any, probs: Any, prefix: str = "") -> dict[str, float]:
    """Returns checked weights by name, from lists of names and of shares.

    `prefix` begins the names of those two attributes in a message.
    """
    what = f"{prefix}iterator_probs"
    listed = isinstance(probs, Sequence) or np.ndim(probs) == 1
    if not listed or not len(probs) == len(names) == len(set(names)):
        raise LmbucketError(
            f"{what} is {probs!r:.80}; give a list with one share for each of "
            f"{prefix}iterator_names, {list(names)}, in which no name may come twice"
        )
    return checked_weights(dict(zip(names, probs, strict=True)), what)


def select_key_and_batch(
    iterator_names: Sequence[str],
    iterator_probs: Any,
    iter_dict: dict[str, Any],
    iterators: Mapping[str, Any],
    *,
    rng: Rng = np.random,
) -> tuple[str, Any]:
    """Returns one weighted draw, as `(name, batch)`. A spent task restarts in `iter_dict`.

    A function has no place to key its draws on, so they come from `rng`.
    """
    names, shares = extract_iterator_properties(named_weights(iterator_names, iterator_probs))
    for name in names:
        require_choice("task in iterator_names", name, iterators)
    name = names[checked_rng(rng, 0).choice(len(names), p=shares)]
    return name, next_batch(name, iter_dict, iterators[name])
