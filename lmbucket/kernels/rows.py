"""Small kernels over rows. Their twins are nn.Dropout, nn.Embedding and nd.log_softmax."""

import numpy as np

from lmbucket.kernels.native import address, check_ids, library, new_struct, strided_rows
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count


def drop_out(
    values: np.ndarray,
    rate: float,
    seed: int,
    out: np.ndarray | None = None,
    *,
    ids: np.ndarray | None = None,
    add: bool = False,
) -> np.ndarray:
    """Applies dropout to (rows, width) values, in place unless `out` is given, and returns the
    result. At rate 0 and without `add`, it returns `values` and leaves `out` alone.

    The same seed gives the same mask, so it is its own backward pass. With `ids`, rows of the same
    id share their mask.
    """
    if not rate and not add:
        return values
    out = values if out is None else out
    if out.shape != values.shape or (ids is not None and len(ids) != len(values)):
        raise ValueError(f"values {values.shape} do not fit their output or their ids")
    rows, width = values.shape
    library().dropout(
        thread_count(), rows, width, address(ids), address(values), address(out), rate, seed, add
    )
    return out


def multiply_both(
    values: np.ndarray, first: np.ndarray, second: np.ndarray, second_out: np.ndarray
) -> None:
    """Does `values[:], second_out[:] = values * first, values * second`, in one pass."""
    if not values.shape == first.shape == second.shape == second_out.shape:
        raise ValueError(f"the factors and results must all have the shape {values.shape}")
    arrays = map(address, (values, first, second, second_out))
    library().multiply_both(thread_count(), values.size, *arrays)


def take_rows(table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Returns `out = table[ids]`."""
    check_ids(ids, len(table))
    return table.take(ids, axis=0, out=out, mode="clip")  # "raise" would go through a copy


def _require_fit(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    check_ids(ids, len(table))
    if values.shape != (len(ids), table.shape[1]):
        raise ValueError(f"values {values.shape} do not fit {len(ids)} by {table.shape[1]}")


def dot_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns `(table[ids] * values).sum(axis=1)`."""
    _require_fit(table, ids, values)
    rows, width = values.shape
    dots = np.empty(rows, np.float32)
    library().dot_rows(
        thread_count(), rows, width, address(ids), address(values), address(table), address(dots)
    )
    return dots


def add_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """Does `table[ids] += values`, with repeated ids adding up."""
    _require_fit(table, ids, values)
    rows, width = values.shape
    library().add_rows(rows, width, address(ids), address(values), address(table))


def put_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """Does `table[ids] = values`, as a call that can be recorded."""
    _require_fit(table, ids, values)
    rows, width = values.shape
    start, stride = strided_rows(values)
    job = new_struct(
        "row_copy",
        rows=rows,
        width=width,
        values=start,
        stride=stride,
        ids=address(ids),
        table=address(table),
    )
    launch(library().put_rows, job)


def log_softmax(scores: np.ndarray, log_sums: np.ndarray | None = None) -> np.ndarray:
    """Turns each row into log-probabilities, in place, and returns them. What it takes off each
    row is written to `log_sums`."""
    rows, words = scores.shape
    if log_sums is not None and log_sums.shape != (rows,):
        raise ValueError(f"{rows} rows need as many sums, not {log_sums.shape}")
    library().log_softmax(thread_count(), rows, words, address(scores), address(log_sums))
    return scores


def sample_categorical(scores: np.ndarray, temperature: float, shares: np.ndarray) -> np.ndarray:
    """Returns a word for each row: the first whose cumulative probability exceeds the row's share,
    a number below 1. A row whose scores are no distribution gets -1."""
    rows, words = scores.shape
    if shares.shape != (rows,):
        raise ValueError(f"{rows} rows need as many shares, not {shares.shape}")
    drawn = np.empty(rows, np.int32)
    inverse_temperature = 1 / min(max(temperature, 1e-20), 1e20)  # within float32
    library().sample_categorical(
        thread_count(),
        rows,
        words,
        address(scores),
        inverse_temperature,
        address(shares),
        address(drawn),
    )
    return drawn
