"""Makes one set of lists from the blocks that readers find, whichever files those were in."""

import math
from collections.abc import Iterable
from dataclasses import replace

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import Block, Id, NbestLists
from lmbucket.inference.rescoring.options import FirstPass, ListOptions, SharedIds


def _by_id(blocks: Iterable[Block], shared_ids: SharedIds | None) -> dict[Id, Block]:
    by_id: dict[Id, Block] = {}
    for position, block in enumerate(blocks):
        key = position if block.id is None or shared_ids == "renumber" else block.id
        if key not in by_id:
            by_id[key] = block
        elif shared_ids == "join" and block.id is not None and by_id[key].id is not None:
            by_id[key].extend(block)
        else:
            raise LmbucketError(
                f"{block.place}: id {key!r} is also at {by_id[key].place}. These may be parts of "
                "one list (give --shared-ids join), or different lists, as from two jobs or two "
                "decodes (give --shared-ids renumber, or name only one of them)"
            )
    return by_id


def _require_scores_in_all_or_none(blocks: list[Block]) -> None:
    scored = [block for block in blocks if block.has_scores]
    unscored = [block for block in blocks if not block.has_scores]
    if scored and unscored:
        raise LmbucketError(
            f'{unscored[0].place}: "score" is missing, though {scored[0].place} has it; give it '
            "in every record or in none"
        )


def _require_higher_is_better(blocks: list[Block]) -> None:
    """Refuses numbers that may be costs.

    No log-probability is positive. Other numbers have only their order to show what they are.
    """
    scores = [[hypothesis.score for hypothesis in block.hypotheses] for block in blocks]
    if all(max(list_scores) <= 0 for list_scores in scores):
        return
    for block, list_scores in zip(blocks, scores, strict=True):
        if list_scores[0] < max(list_scores):
            raise LmbucketError(
                f"{block.place}: these lists hold positive numbers, and this one does not begin "
                "with its highest. They may be costs, where lower is better (give --first-pass "
                "cost), or scores, where higher is (give --first-pass score)"
            )


def _orient(blocks: list[Block], first_pass: FirstPass | None) -> None:
    """Turns costs into scores, so that higher is better."""
    if first_pass is None:
        _require_higher_is_better(blocks)
    for block in blocks:
        if first_pass and not block.has_scores:
            raise LmbucketError(f"{block.place} has no scores; leave out --first-pass")
        if first_pass == "cost":
            block.hypotheses = [
                replace(hypothesis, score=-hypothesis.score) for hypothesis in block.hypotheses
            ]
        if any(hypothesis.score == math.inf for hypothesis in block.hypotheses):
            raise LmbucketError(
                f"{block.place}: a hypothesis of this list is infinitely good; only a score of "
                "-inf or a cost of inf can be read, so check the decoder and --first-pass"
            )


def gathered(blocks: Iterable[Block], options: ListOptions) -> NbestLists:
    """Returns the blocks as lists, in order of first appearance."""
    by_id = _by_id(blocks, options.shared_ids)
    _require_scores_in_all_or_none(list(by_id.values()))
    _orient(list(by_id.values()), options.first_pass)
    lists = NbestLists()
    for key, block in by_id.items():
        lists[key] = block.hypotheses
        if block.reference is not None:
            lists.references[key] = block.reference
    return lists
