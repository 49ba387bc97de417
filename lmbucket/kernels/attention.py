"""Attention within packed sequences. Its twin is GluonNLP's DotProductSelfAttentionCell."""

import ctypes

import numpy as np

from lmbucket.kernels.native import (
    COUNT,
    FLOAT,
    POINTER,
    Workspace,
    address,
    fields,
    library,
    strided_rows,
)
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count

_TASKS_A_THREAD = 4
Triple = tuple[np.ndarray, np.ndarray, np.ndarray]  # queries, keys and values


class _Attention(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "sequences", "heads", "head_width", "longest"),
        *fields(POINTER, "query_starts", "key_starts", "key_rows", "visible"),
        *fields(POINTER, "queries", "keys", "values"),
        *fields(COUNT, "query_stride", "key_stride"),
        *fields(POINTER, "mixed", "d_queries", "d_keys", "d_values"),
        ("tasks", COUNT),
        ("scratch", POINTER),
        ("seed", COUNT),
        ("rate", FLOAT),
    )


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each of some runs begins, and where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


class AttentionLayout:
    """Which keys each query sees: those of its sequence, or the first `visible` of them.

    The queries lie sequence after sequence. So do the keys, or their numbers in `key_rows`.
    """

    def __init__(
        self,
        query_counts: np.ndarray,
        key_counts: np.ndarray,
        visible: np.ndarray | None = None,
        key_rows: np.ndarray | None = None,
    ) -> None:
        offered = np.repeat(key_counts, query_counts)
        seen = offered if visible is None else visible
        if seen.shape != offered.shape or ((seen < 1) | (seen > offered)).any():
            raise ValueError("each query must see at least one key, and only its own sequence's")
        self.queries, self.keys = len(offered), int(key_counts.sum())
        self.sequences, self.longest = len(key_counts), int(key_counts.max())
        self.is_in_turn = key_rows is None
        if key_rows is not None:
            if len(key_rows) != self.keys or key_rows.min() < 0:
                raise ValueError("each key needs its row")
            self.keys = int(key_rows.max()) + 1
        self._query_starts, self._key_starts = starts_of(query_counts), starts_of(key_counts)
        self._key_rows = None if key_rows is None else key_rows.astype(np.int32)
        self._visible = None if visible is None else visible.astype(np.int32)

    @property
    def addresses(self) -> list[int | None]:
        lists = self._query_starts, self._key_starts, self._key_rows, self._visible
        return [address(numbers, np.int32) for numbers in lists]

    def reserve(self, more_keys: int) -> None:
        """Make room for each sequence to gain so many keys, through `take_keys`."""
        assert self._key_rows is not None
        self.longest += more_keys
        self._key_rows = np.resize(self._key_rows, self.sequences * self.longest)

    def take_keys(self, other: "AttentionLayout") -> None:
        """Copy its keys into this one's arrays, which recorded calls go on reading."""
        assert self._key_rows is not None and other._key_rows is not None
        self._key_starts[:] = other._key_starts
        self._key_rows[: len(other._key_rows)] = other._key_rows


class Attention:
    """A row of any array holds all heads. `space` may be shared with other layers."""

    def __init__(self, heads: int, space: Workspace) -> None:
        self._heads, self._space = heads, space

    def forward(
        self,
        inputs: Triple,
        reach: AttentionLayout,
        out: np.ndarray,
        rate: float = 0.0,
        seed: int = 0,
    ) -> np.ndarray:
        queries, keys, values = inputs
        width, spare = divmod(queries.shape[1], self._heads)
        fits = keys.shape == values.shape and keys.strides == values.strides and not spare
        fits &= len(keys) >= reach.keys and out.shape == (reach.queries, keys.shape[1])
        if not fits or out.shape != queries.shape:
            raise ValueError(f"attention cannot use {[own.shape for own in (*inputs, out)]}")
        self._inputs, self._reach = inputs, reach
        starts, strides = zip(*map(strided_rows, inputs), strict=True)
        sizes = reach.sequences, self._heads, width, reach.longest
        self._call = _Attention(*sizes, *reach.addresses, *starts, *strides[:2])
        self._call.rate, self._call.seed = rate, seed
        self._run(out)
        return out

    def backward(self, d_out: np.ndarray, d_inputs: Triple) -> None:
        """For the last `forward`. Overwrites `d_inputs`, which lie as its inputs did."""
        layouts = [[(own.shape, own.strides) for own in each] for each in (self._inputs, d_inputs)]
        if layouts[0] != layouts[1] or d_out.shape != d_inputs[0].shape:
            raise ValueError("attention's gradients must lie as its arrays did")
        if not self._reach.is_in_turn:
            raise ValueError("keys that were kept from earlier calls cannot be learnt")
        call = self._call
        call.d_queries, call.d_keys, call.d_values = (strided_rows(own)[0] for own in d_inputs)
        self._run(d_out)

    def _run(self, mixed: np.ndarray) -> None:
        call, kernels, threads = self._call, library(), thread_count()
        call.mixed = address(mixed)
        call.tasks = min(call.sequences * call.heads, threads * _TASKS_A_THREAD)
        self._scratch = self._space("attention", kernels.attention_scratch_size(ctypes.byref(call)))
        call.scratch = address(self._scratch)
        launch(kernels.attend, call)
