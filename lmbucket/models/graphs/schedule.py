"""Puts a graph's operators in stages, so that few segments of stock operators are needed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from lmbucket.models.graphs.graph import Entry


def stages_of(
    operators: Sequence[int], inputs_of: Callable[[int], Sequence[Entry]], swapped: Collection[int]
) -> list[list[int]]:
    """Returns the operators in groups that can run one after another.

    A group is all swapped or all stock, and each operator stands in the earliest that it can.
    """
    levels: dict[int, int] = {}  # even for a stock operator, and odd for a swapped one
    stages = defaultdict(list)
    for number in operators:
        level = max((levels.get(source, 0) for source, _ in inputs_of(number)), default=0)
        is_for_kernels = level % 2 == 1
        levels[number] = level if is_for_kernels == (number in swapped) else level + 1
        stages[levels[number]].append(number)
    return [stages[level] for level in sorted(stages)]
