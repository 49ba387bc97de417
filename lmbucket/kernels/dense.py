"""Small kernels over rows of features. Their twins are nd.dot, nn.Dropout and nn.Embedding."""

import numpy as np

from lmbucket.kernels.native import address, check_ids, library
from lmbucket.threads import thread_count


def matrix_product(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, *, add: bool = False
) -> np.ndarray:
    """`a @ b` into `out`, or added to it. Either factor may be a dense array's `.T`."""
    if a.shape[1] != b.shape[0] or out.shape != (a.shape[0], b.shape[1]):
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out.shape}")
    turned = [not factor.flags.c_contiguous for factor in (a, b)]
    factors = address(a.T if turned[0] else a), address(b.T if turned[1] else b)
    library().matrix_product(
        thread_count(), *turned, *out.shape, a.shape[1], *factors, add, address(out)
    )
    return out


def drop_out(values: np.ndarray, rate: float, seed: int) -> None:
    """Dropout in place. The same seed gives the same mask, so it is its own backward pass."""
    if rate:
        library().dropout(values.size, address(values), rate, seed)


def take_rows(table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
    check_ids(ids, len(table))
    return table.take(ids, axis=0, out=out, mode="clip")  # "raise" would go through a copy


def add_rows(table: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """`table[ids] += values`, with repeated ids adding up."""
    check_ids(ids, len(table))
    library().add_rows(*values.shape, address(ids, np.int32), address(values), address(table))
