"""Small kernels over rows. Their twins are nn.Dropout, nn.Embedding and nd.log_softmax."""

import ctypes

import numpy as np

from lmbucket.kernels.native import (
    COUNT,
    POINTER,
    address,
    check_ids,
    fields,
    library,
    strided_rows,
)
from lmbucket.kernels.recording import launch
from lmbucket.threads import thread_count


class _RowCopy(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "rows", "width"),
        ("values", POINTER),
        ("stride", COUNT),
        *fields(POINTER, "ids", "table"),
    )


def drop_out(
    values: np.ndarray,
    rate: float,
    seed: int,
    out: np.ndarray | None = None,
    *,
    ids: np.ndarray | None = None,
    add: bool = False,
) -> np.ndarray:
    """Dropout on (rows, width) values, in place unless `out` is given. At rate 0, just `values`.

    The same seed gives the same mask, so it is its own backward pass. With `ids`, rows of the same
    id share their mask.
    """
    if not rate and not add:
        return values
    out = values if out is None else out
    if out.shape != values.shape or (ids is not None and len(ids) != len(values)):
        raise ValueError(f"values {values.shape} do not fit their output or their ids")
    arrays = address(ids, np.int32), address(values), address(out)
    library().dropout(thread_count(), *values.shape, *arrays, rate, seed, add)
    return out


def take_rows(table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
    check_ids(ids, len(table))
    return table.take(ids, axis=0, out=out, mode="clip")  # "raise" would go through a copy


def _require_fit(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    check_ids(ids, len(table))
    if values.shape != (len(ids), table.shape[1]):
        raise ValueError(f"values {values.shape} do not fit {len(ids)} by {table.shape[1]}")


def dot_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`(table[ids] * values).sum(axis=1)`"""
    _require_fit(table, ids, values)
    dots = np.empty(len(ids), np.float32)
    arrays = address(ids, np.int32), *map(address, (values, table, dots))
    library().dot_rows(thread_count(), *values.shape, *arrays)
    return dots


def add_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """`table[ids] += values`, with repeated ids adding up."""
    _require_fit(table, ids, values)
    library().add_rows(*values.shape, address(ids, np.int32), address(values), address(table))


def put_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """`table[ids] = values`"""
    _require_fit(table, ids, values)
    job = _RowCopy(*values.shape, *strided_rows(values), address(ids, np.int32), address(table))
    launch(library().put_rows, job)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    """In place."""
    library().log_softmax(thread_count(), *scores.shape, address(scores))
    return scores


def sample_categorical(scores: np.ndarray, temperature: float, shares: np.ndarray) -> np.ndarray:
    """For each row, the word at which the running sum of the chances passes a share below 1."""
    if shares.shape != scores.shape[:1]:
        raise ValueError(f"{len(scores)} rows need as many shares, not {shares.shape}")
    drawn = np.empty(len(scores), np.int32)
    sharpness = 1 / min(max(temperature, 1e-20), 1e20)  # within float32
    arrays = address(shares, np.float64), address(drawn, np.int32)
    library().draw_words(thread_count(), *scores.shape, address(scores), sharpness, *arrays)
    return drawn
