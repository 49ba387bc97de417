"""Turns MXNet's errors in a user's block into ours."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.graph import cause_of
from lmbucket.training.module.batches import Part


def clear_pending_error() -> None:
    """Drops a failed trial's error, which MXNet would raise again at the next wait."""
    with suppress(mx.MXNetError):
        mx.nd.waitall()


def block_failure(part: Part, error: Exception) -> LmbucketError:
    shapes = [array.shape for array in part.data]
    return LmbucketError(f"the block fails on data of shapes {shapes}: {cause_of(error)}")


@contextmanager
def clear_block_failures(part: Part) -> Iterator[None]:
    try:
        yield
    except mx.MXNetError as error:
        clear_pending_error()
        raise block_failure(part, error) from error
