"""An iterator that costs nothing, for timing a model without its data."""

from typing import Any

from lmbucket.attributes import constructor_remedies
from lmbucket.backend import mx
from lmbucket.batching.stream import StreamOf
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.iterators.arrays import batch_in_current_mode
from lmbucket.iterators.stream_iter import EpochIter, StreamIter

_ENDLESS = 2**62


class DummyIter(EpochIter):
    """Repeats the first batch of `real_iter`'s epoch: for ever, or `length` times an epoch.

    `real_iter` is left where it was. One that is not ours gives its next batch instead, and is
    reset afterwards if its place cannot be restored.
    """

    _fixed = constructor_remedies("real_iter", "length")

    def __init__(self, real_iter: Any, length: int | None = None) -> None:
        self.real_iter = real_iter
        self.length = None if length is None else require_integer("length", length)
        self.the_batch = _first_batch(real_iter)
        shapes = [array.shape for array in self.the_batch.data]
        super().__init__(
            StreamOf(
                lambda _: self.the_batch,
                lambda: length or _ENDLESS,
                length=self.length,
                shapes=shapes,
            )
        )
        self.provide_data, self.provide_label = real_iter.provide_data, real_iter.provide_label
        self.batch_size = real_iter.batch_size
        self.default_bucket_key = getattr(real_iter, "default_bucket_key", None)
        self.invalid_label = getattr(real_iter, "invalid_label", None)
        if hasattr(real_iter, "init_states"):
            self.init_states = real_iter.init_states
        if hasattr(real_iter, "state_nesting"):
            self.state_nesting = real_iter.state_nesting

    def next(self) -> mx.io.DataBatch:
        return batch_in_current_mode(super().next())

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("this DummyIter is endless; give it a length")
        return self.length

    def __bool__(self) -> bool:
        return True

    def reset(self) -> None:
        if self.length is not None:
            super().reset()


def _first_batch(real_iter: Any) -> mx.io.DataBatch:
    if isinstance(real_iter, StreamIter):
        return real_iter.peek()
    # MXNet's own iterators keep their place in one counter.
    attributes = vars(real_iter)
    counters = {name: attributes[name] for name in ("curr_idx", "cursor") if name in attributes}
    state = real_iter.state_dict() if hasattr(real_iter, "state_dict") else None
    batch = next(iter(real_iter), None)
    if batch is None:
        raise LmbucketError("the real iterator has no batch left to repeat; reset() it first")
    if state is not None:
        real_iter.load_state_dict(state)
    elif counters:
        attributes.update(counters)
    else:
        real_iter.reset()
    return batch
