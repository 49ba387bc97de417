"""What a block's own Python can change as it is called, so that a trial call can be undone."""

import random
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import is_dataclass
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.numpy_mode import as_classic

_PLAIN = (bool, int, float, str, type(None), np.generic)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LARGEST_STATISTIC = 1 << 16  # values; a larger array without a gradient is a frozen weight
_MOST_ITEMS = 1000  # a longer list or dict, such as a vocabulary, is not looked into
_CELL_COUNTERS = ("_counter", "_init_counter")  # Gluon's cells number their symbols with these
_GLUON_INTERNALS = {"_children", "_forward_hooks", "_forward_pre_hooks", "_scope", "_params"}
_NOT_LOOKED_INTO = (type, mx.gluon.Block, mx.gluon.Parameter, mx.nd.NDArray, mx.io.DataIter)
# These are asked of every attribute at every step, so the answers are kept for each type.
_may_hold_state: Callable[[type], bool] = cache(
    lambda kind: not issubclass(kind, _PLAIN + _NOT_LOOKED_INTO)
)
_is_frozen_by_a_trace: Callable[[type], bool] = cache(
    lambda kind: issubclass(kind, (*_PLAIN, FunctionType))
)


def layers(block: mx.gluon.Block) -> list[tuple[str, mx.gluon.Block]]:
    """Returns the block and all below it, each after its path of attributes."""
    named_layers = [("the block", block)]

    def add_children(parent: mx.gluon.Block, prefix: str) -> None:
        for name, child in parent._children.items():
            named_layers.append((prefix + name, child))
            if child._children:
                add_children(child, f"{prefix}{name}.")

    add_children(block, "")
    return named_layers


class RngState:
    """A snapshot of Python's and NumPy's global random generators."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def have_moved(self) -> bool:
        numpy_parts: Iterable[Any] = zip(self._numpy, np.random.get_state(), strict=True)
        numpy_stands = all(np.array_equal(before, now) for before, now in numpy_parts)
        return not numpy_stands or self._python != random.getstate()


def _mutable_objects(all_layers: Sequence[mx.gluon.Block]) -> list[Any]:
    """Returns all that can change in a block's layers and in what they hold.

    That is containers, small NumPy arrays, generators, and the attributes of objects of the user's
    own classes.
    """
    packages = {type(layer).__module__.partition(".")[0] for layer in all_layers} - {"mxnet"}
    holders: dict[int, Any] = {id(vars(layer)): vars(layer) for layer in all_layers}
    waiting = [
        value
        for layer in all_layers
        for name, value in vars(layer).items()
        if name not in _GLUON_INTERNALS and _may_hold_state(type(value))
    ]
    while waiting:
        value = waiting.pop()
        if _is_users_object(value, packages):
            value = vars(value)
        if id(value) in holders:
            continue
        if isinstance(value, list | tuple | dict | set):
            holders[id(value)] = value
            if len(value) <= _MOST_ITEMS:
                members = value.values() if isinstance(value, dict) else value
                waiting += [member for member in members if _may_hold_state(type(member))]
        elif isinstance(value, _GENERATORS) or _is_small_array(value):
            holders[id(value)] = value
    return list(holders.values())


def _is_users_object(value: Any, packages: set[str]) -> bool:
    is_users = is_dataclass(value) or type(value).__module__.partition(".")[0] in packages
    is_container = isinstance(value, (list, tuple, dict, set, *_GENERATORS))
    is_record = is_users or isinstance(value, Namespace | SimpleNamespace)
    return is_record and hasattr(value, "__dict__") and not is_container


def _is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _LARGEST_STATISTIC


def _snapshot(holder: Any) -> Any:
    if isinstance(holder, random.Random):
        return None if isinstance(holder, random.SystemRandom) else holder.getstate()
    if isinstance(holder, np.random.RandomState):
        return holder.get_state()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    return holder if isinstance(holder, tuple) else copy(holder)


def _restore(holder: Any, contents: Any) -> None:
    if isinstance(holder, random.Random) and contents is not None:
        holder.setstate(contents)
    elif isinstance(holder, np.random.RandomState):
        holder.set_state(contents)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = contents
    elif isinstance(holder, np.ndarray) and holder.flags.writeable:
        holder[...] = contents
    elif isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, dict | set):
        holder.clear()
        holder.update(contents)


class PythonState:
    """A snapshot of what a block holds, and of the global generators."""

    def __init__(self, block: mx.gluon.Block) -> None:
        self.generators = RngState()
        holders = _mutable_objects([layer for _, layer in layers(block)])
        self._saved = [(holder, _snapshot(holder)) for holder in holders]

    def restore(self) -> None:
        self.generators.restore()
        for holder, contents in self._saved:
            _restore(holder, contents)


@contextmanager
def restoring_state(block: mx.gluon.Block, start: PythonState | None = None) -> Iterator[None]:
    """Restores the block's Python state afterwards. With `start`, it begins from that state."""
    present = PythonState(block)
    try:
        if start is not None:
            start.restore()
        yield
    finally:
        present.restore()


@contextmanager
def restoring_statistics(block: mx.gluon.Block) -> Iterator[list[str]]:
    """Undoes what a block's Python writes to its statistics. The list then names them."""
    copies: dict[str, list[Any]] = {}  # one for each context
    for name, layer in layers(block):
        for attribute, value in vars(layer).items():
            if isinstance(value, mx.gluon.Parameter) and value.grad_req == "null" and value._data:
                copies[f"{attribute} of {name}"] = as_classic(value._data)
            elif isinstance(value, mx.nd.NDArray):
                copies[f"{attribute} of {name}"] = [as_classic(value)]
    before = [
        (name, array, array.asnumpy())
        for name, arrays in copies.items()
        for array in arrays
        if array.size <= _LARGEST_STATISTIC and array.stype == "default"
    ]
    written: list[str] = []
    try:
        yield written
    finally:
        for name, array, values in before:
            if array.asnumpy().tobytes() != values.tobytes():
                array[:] = values
                written.append(name)


def plain_attributes(block: mx.gluon.Block) -> tuple[Any, ...]:
    """Returns the numbers, flags and words in a block and its classes, which a trace freezes."""
    all_layers = [layer for _, layer in layers(block)]
    kinds = dict.fromkeys(map(type, all_layers))
    of_classes = [vars(kind) for kind in kinds if not kind.__module__.startswith("mxnet.")]
    holders = _mutable_objects(all_layers) + [dict(attributes) for attributes in of_classes]
    return tuple(map(id, all_layers)), tuple(map(_summary, holders))


def _summary(holder: Any) -> Any:
    """Returns a hashable digest of a mutable object's plain contents."""
    if isinstance(holder, _GENERATORS):
        return msgspec.json.encode(_snapshot(holder), enc_hook=np.ndarray.tolist)
    if isinstance(holder, np.ndarray):
        return holder.tobytes()
    if len(holder) > _MOST_ITEMS:
        return len(holder)
    if isinstance(holder, dict):
        holder = [value for name, value in holder.items() if name not in _CELL_COUNTERS]
    return tuple([item if _is_frozen_by_a_trace(type(item)) else None for item in holder])
