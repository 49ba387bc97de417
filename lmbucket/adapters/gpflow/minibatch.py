"""Minibatches of arrays in memory, chosen by an index manager."""

import math
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lmbucket.adapters.gpflow import index_managers
from lmbucket.adapters.gpflow.index_managers import IndexManager, Rng, checked_rng
from lmbucket.backend import Contexts, mx
from lmbucket.batching.state import State
from lmbucket.batching.stream import StreamOf
from lmbucket.errors import LmbucketError, require_integer, unknown_choice
from lmbucket.iterators.arrays import one_context, to_served
from lmbucket.iterators.stream_iter import EpochIter

_MANAGERS = {
    "replace": index_managers.ReplacementSampling,
    "noreplace": index_managers.NoReplacementSampling,
    "sequential": index_managers.SequenceIndices,
}


def _are_several(array: Any) -> bool:
    if isinstance(array, list):  # a list of lists is one table
        return bool(array) and all(getattr(member, "ndim", 0) for member in array)
    return isinstance(array, tuple)


def _name_arrays(array: Any) -> dict[str, np.ndarray]:
    """Returns the arrays by name. Unnamed ones get the names that MXNet's modules expect."""
    if isinstance(array, Mapping):
        given = dict(array)
    elif _are_several(array) and len(array) > 2:
        given = {f"data{number}": member for number, member in enumerate(array[:-1])}
        given["softmax_label"] = array[-1]
    else:
        parts = array if _are_several(array) else [array]
        given = dict(zip(["data", "softmax_label"], parts, strict=False))
    arrays = {name: _checked_array(name, member) for name, member in given.items()}
    rows = {name: len(member) for name, member in arrays.items()}
    if len(set(rows.values())) != 1:
        raise LmbucketError(f"give one or more arrays with equal numbers of rows, not {rows}")
    return arrays


def _checked_array(name: str, given: Any) -> np.ndarray:
    array = np.asarray(given.asnumpy() if isinstance(given, mx.nd.NDArray) else given)
    if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
        raise LmbucketError(
            f"{name} must be an array of numbers with at least one row, not {array.dtype} "
            f"of shape {array.shape}"
        )
    return array


class MinibatchData(EpochIter):
    """Rows of one array, or the same rows of a tuple or dict of arrays, as NDArrays on `ctx`.

    As a DataIter, an epoch is as many batches as would cover the rows. The labels are a tuple's
    last array, or a dict's arrays whose names end in "label". Floats are served as `float_type`.
    `value` is the whole data and `shape` its shape, each in the form of a batch.
    """

    value: Any
    shape: Any
    _fixed: ClassVar = {
        "shape": "pass the new array to set_data",
        "batch_size": "pass minibatch_size to parseGenerationMethod",
    }

    def __init__(
        self,
        array: Any,
        minibatch_size: int,
        rng: Rng | None = None,
        batch_manager: IndexManager | type[IndexManager] | str | None = None,
        *,
        seed: int = 0,
        ctx: Contexts = None,
        float_type: Any = np.float32,
    ) -> None:
        self.ctx = one_context(ctx)
        self._float_type = np.dtype(float_type)
        self._seed = seed
        self._hold(array, _name_arrays(array))
        self.parseGenerationMethod(batch_manager, minibatch_size, _rows(self._arrays), rng)

    def parseGenerationMethod(
        self,
        manager: IndexManager | type[IndexManager] | str | None,
        minibatch_size: int,
        total_points: int,
        rng: Rng | None = None,
    ) -> None:
        """Chooses `index_manager` as the constructor does. An epoch begins."""
        size = require_integer("minibatch_size", minibatch_size)
        total = require_integer("total_points", total_points)
        if total > _rows(self._arrays):
            raise LmbucketError(
                f"total_points is {total}, and the data has {_rows(self._arrays)} rows; lower it"
            )
        if manager is None:
            manager = "replace" if 2 * size < total else "noreplace"
        if isinstance(manager, str) and manager in _MANAGERS:
            manager = _MANAGERS[manager]
        if isinstance(manager, type) and issubclass(manager, IndexManager):
            manager = manager(size, total, checked_rng(rng, self._seed))
        if not isinstance(manager, IndexManager):
            raise unknown_choice("batch_manager", manager, [*_MANAGERS, "an IndexManager"])
        if (manager.minibatch_size, manager.total_points) != (size, total):
            raise LmbucketError(
                f"batch_manager draws {manager.minibatch_size} of {manager.total_points} rows, "
                f"not {size} of {total}; make them agree"
            )
        self.index_manager = manager
        self._begin()

    def _begin(self) -> None:
        # It only counts off the epochs, since any index manager may choose the rows.
        super().__init__(StreamOf(int, self._batches))

    def _hold(self, given: Any, arrays: dict[str, np.ndarray]) -> None:
        self._begin()
        self._arrays = arrays
        self._form: type | None = None  # for a single array
        if isinstance(given, Mapping):
            self._form = dict
        elif _are_several(given):
            self._form = tuple
        shapes = {name: array.shape for name, array in arrays.items()}
        self.__dict__.update(value=self._in_form(dict(arrays)), shape=self._in_form(shapes))

    def _in_form(self, named: dict[str, Any]) -> Any:
        """Returns named values as the data was given: one value, a dict or a tuple."""
        if self._form is None:
            return named["data"]
        return named if self._form is dict else tuple(named.values())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "value" and "index_manager" in vars(self):
            self.set_data(value)
        else:
            super().__setattr__(name, value)

    def _batches(self) -> int:
        return math.ceil(_rows(self._arrays) / self.batch_size)

    @property
    def fingerprint(self) -> dict[str, Any]:
        # A sample of the rows, as they may be mapped from a huge file.
        step = math.ceil(_rows(self._arrays) / 256)
        return {
            name: {"shape": array.shape, "checksum": zlib.crc32(array[::step].tobytes())}
            for name, array in self._arrays.items()
        }

    def set_data(self, array: Any) -> None:
        """Draws from other data, which may have another number of rows. An epoch begins."""
        arrays = _name_arrays(array)
        self.index_manager.check_total(_rows(arrays))
        self.index_manager.total_points = _rows(arrays)
        self._hold(array, arrays)

    def _take(self, rows: np.ndarray) -> dict[str, mx.nd.NDArray]:
        served = {}
        for name, array in self._arrays.items():
            part = array[rows]
            if part.dtype.kind == "f":
                part = part.astype(self._float_type, copy=False)
            served[name] = to_served(part, self.ctx)
        return served

    def next_batch(self) -> Any:
        """Returns the next minibatch, without end: an NDArray, or a tuple or dict as was given."""
        return self._in_form(self._take(self.index_manager.nextIndices()))

    def update_feed_dict(self, key_dict: Mapping[Any, Any], feed_dict: dict[Any, Any]) -> None:
        feed_dict[key_dict[self]] = self.next_batch()

    @property
    def batch_size(self) -> int:
        return self.index_manager.minibatch_size

    def _present(self, rows: np.ndarray) -> mx.io.DataBatch:
        batch = mx.io.DataBatch([], [], 0, rows, provide_data=[], provide_label=[])
        for name, array in self._take(rows).items():
            description = mx.io.DataDesc(name, array.shape, array.dtype, "NCHW"[: array.ndim])
            if name.endswith("label"):
                batch.label.append(array)
                batch.provide_label.append(description)
            else:
                batch.data.append(array)
                batch.provide_data.append(description)
        return batch

    @property
    def provide_data(self) -> list[mx.io.DataDesc]:
        return self._present(np.zeros(self.batch_size, np.int64)).provide_data

    @property
    def provide_label(self) -> list[mx.io.DataDesc]:
        return self._present(np.zeros(self.batch_size, np.int64)).provide_label

    def next(self) -> mx.io.DataBatch:
        super().next()
        return self._present(self.index_manager.nextIndices())

    def _place(self) -> dict[str, Any]:
        return {**super()._place(), "index_manager": self.index_manager.state_dict()}

    def _go_to(self, state: State) -> None:
        super()._go_to(state)
        self.index_manager.load_state_dict(state.get("index_manager", {}))


def _rows(arrays: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(arrays.values())))
