"""Where an iterator's batches go: its context and its rank."""

from lmbucket.backend import mx, parse_contexts
from lmbucket.errors import LmbucketError, require_integer


def one_context(ctx: "mx.Context | str | None") -> mx.Context:
    first, *others = parse_contexts(ctx)
    if others:
        raise LmbucketError(
            f"an iterator serves one context, not {ctx!r}; give the list to the module"
        )
    return first


def require_rank(rank: int, world_size: int) -> None:
    if require_integer("rank", rank, 0) >= require_integer("world_size", world_size):
        raise LmbucketError(f"rank {rank} must be below world_size {world_size}")
