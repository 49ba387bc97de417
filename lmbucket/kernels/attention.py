"""Attention within packed sequences. Its twin is GluonNLP's DotProductSelfAttentionCell."""

import numpy as np

from lmbucket.kernels.native import Pointer, Workspace, address, library, new_struct, strided_rows
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count

_TASKS_PER_THREAD = 4
Triple = tuple[np.ndarray, np.ndarray, np.ndarray]  # queries, keys and values


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Returns where each of some runs of these lengths begins, and then where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


class AttentionLayout:
    """Which keys each query sees: those of its sequence, or the first `visible` of them.

    The queries lie sequence after sequence. So do the keys, or their numbers in `key_rows`.
    A `mask` has a row for each query, as long as the longest sequence. Its zeros hide further
    keys, and it multiplies the weights after the softmax, as GluonNLP's masks do.
    """

    def __init__(
        self,
        query_counts: np.ndarray,
        key_counts: np.ndarray,
        visible: np.ndarray | None = None,
        key_rows: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> None:
        available = np.repeat(key_counts, query_counts)
        seen = available if visible is None else visible
        if seen.shape != available.shape or ((seen < 1) | (seen > available)).any():
            raise ValueError("each query must see at least one key, and only its own sequence's")
        self.queries = len(available)
        self.keys = int(key_counts.sum())  # the rows that the keys' array must have
        self.sequences = len(key_counts)
        self.longest = int(key_counts.max())
        self.is_in_order = key_rows is None
        if key_rows is not None:
            if len(key_rows) != self.keys or key_rows.min() < 0:
                raise ValueError("each key needs its row")
            self.keys = int(key_rows.max()) + 1
        if mask is not None and mask.shape != (self.queries, self.longest):
            raise ValueError("a mask needs a value for each query and each key")
        self._mask = None if mask is None else np.ascontiguousarray(mask, np.float32)
        self._query_starts = starts_of(query_counts)
        self._key_starts = starts_of(key_counts)
        self._key_rows = None if key_rows is None else key_rows.astype(np.int32)
        self._visible = None if visible is None else visible.astype(np.int32)

    @property
    def addresses(self) -> dict[str, Pointer]:
        """Its arrays, as fields of the C struct `attention`."""
        return {
            "query_starts": address(self._query_starts),
            "key_starts": address(self._key_starts),
            "key_rows": address(self._key_rows),
            "visible": address(self._visible),
            "mask": address(self._mask),
        }

    def reserve(self, more_keys: int) -> None:
        """Makes room for each sequence to gain so many keys, through `take_keys`."""
        assert self._key_rows is not None
        self.longest += more_keys
        self._key_rows = np.resize(self._key_rows, self.sequences * self.longest)

    def take_keys(self, other: "AttentionLayout") -> None:
        """Copies the other layout's keys into this one's arrays, which recorded calls read."""
        assert self._key_rows is not None and other._key_rows is not None
        self._key_starts[:] = other._key_starts
        self._key_rows[: len(other._key_rows)] = other._key_rows


class Attention:
    """A row of any array holds all heads. Each `group` of the queries' heads shares one head of
    keys and values. `space` may be shared with other layers."""

    def __init__(self, heads: int, space: Workspace, group: int = 1) -> None:
        self._heads = heads
        self._group = group
        self._space = space

    def forward(
        self,
        inputs: Triple,
        layout: AttentionLayout,
        out: np.ndarray,
        rate: float = 0.0,
        seed: int = 0,
    ) -> np.ndarray:
        """Returns `out`: for each query, the weighted sum of the values that it sees. The weights
        are dropped out at `rate`."""
        queries, keys, values = inputs
        if (
            (keys.shape, keys.strides) != (values.shape, values.strides)
            or len(keys) < layout.keys
            or self._heads % self._group
            or out.shape[1] % self._heads
            or not queries.shape == out.shape == (layout.queries, keys.shape[1] * self._group)
        ):
            raise ValueError(f"attention cannot use {[array.shape for array in (*inputs, out)]}")
        self._inputs = inputs
        self._layout = layout
        self._rate = rate
        self._seed = seed
        self._attend(out)
        return out

    def backward(self, d_out: np.ndarray, d_inputs: Triple) -> None:
        """Writes the gradients of the last `forward`'s inputs to `d_inputs`, which must have the
        same shapes and strides as those."""
        if d_out.shape != d_inputs[0].shape or any(
            (gradient.shape, gradient.strides) != (array.shape, array.strides)
            for gradient, array in zip(d_inputs, self._inputs, strict=True)
        ):
            raise ValueError("attention's gradients must lie as its arrays did")
        if not self._layout.is_in_order:
            raise ValueError("keys that were kept from earlier calls cannot be learnt")
        d_queries, d_keys, d_values = (strided_rows(gradient)[0] for gradient in d_inputs)
        self._attend(d_out, d_queries=d_queries, d_keys=d_keys, d_values=d_values)

    def _attend(self, out: np.ndarray, **gradients: Pointer) -> None:
        """Runs the kernel, which goes backward if it is given `gradients`."""
        kernels, layout = library(), self._layout
        (queries, query_stride), (keys, key_stride), (values, _) = map(strided_rows, self._inputs)
        head_width = out.shape[1] // self._heads
        tasks = min(layout.sequences * self._heads, thread_count() * _TASKS_PER_THREAD)
        task_size = kernels.attention_task_size(layout.longest, head_width)
        job = new_struct(
            "attention",
            sequences=layout.sequences,
            heads=self._heads,
            head_width=head_width,
            group=self._group,
            longest=layout.longest,
            queries=queries,
            keys=keys,
            values=values,
            query_stride=query_stride,
            key_stride=key_stride,
            out=address(out),
            tasks=tasks,
            scratch=address(self._space("attention", tasks, task_size)),
            seed=self._seed,
            rate=self._rate,
            **layout.addresses,
            **gradients,
        )
        launch(kernels.attend, job)
