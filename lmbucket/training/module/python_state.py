"""What a block's own Python can change as it is called, so that a trial call can be undone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.numpy_mode import as_classic

_PLAIN = (bool, int, float, str, type(None), np.generic)
_LARGEST_STATISTIC = 1 << 16  # values; a larger array without a gradient is a frozen weight
_CELL_COUNTERS = ("_counter", "_init_counter")  # Gluon's cells number their symbols with these


def layers(block: mx.gluon.Block, name: str = "") -> Iterator[tuple[str, mx.gluon.Block]]:
    """The block and all below it, each with its path of attributes."""
    yield name or "the block", block
    for key, child in block._children.items():
        yield from layers(child, f"{name}.{key}" if name else key)


class Generators:
    """The places of Python's and NumPy's global random generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def have_moved(self) -> bool:
        numpy_parts = zip(self._numpy, np.random.get_state(), strict=True)
        numpy_stands = all(np.array_equal(before, now) for before, now in numpy_parts)
        return not numpy_stands or self._python != random.getstate()


class PythonState:
    """The attributes of a block's layers, and the global generators, as they are now."""

    def __init__(self, block: mx.gluon.Block) -> None:
        self.generators = Generators()
        self._attributes = [(vars(layer), dict(vars(layer))) for _, layer in layers(block)]
        self._containers = [
            (value, copy(value))
            for _, saved in self._attributes
            for value in saved.values()
            if type(value) in (list, dict)
        ]

    def restore(self) -> None:
        self.generators.restore()
        for attributes, saved in self._attributes:
            attributes.clear()
            attributes.update(saved)
        for container, contents in self._containers:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)


@contextmanager
def undone(block: mx.gluon.Block, start: PythonState | None = None) -> Iterator[None]:
    """Run from an earlier state, or from the present one, and come back to the present."""
    present = PythonState(block)
    try:
        if start is not None:
            start.restore()
        yield
    finally:
        present.restore()


@contextmanager
def arrays_kept(block: mx.gluon.Block) -> Iterator[list[str]]:
    """Undo what a block's own Python writes to its statistics. Afterwards the list names them."""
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
    """The numbers, flags and words in a block's layers, which a trace would freeze."""
    values: list[Any] = []
    for _, layer in layers(block):
        values.append(id(layer))
        for name, value in vars(layer).items():
            if isinstance(value, _PLAIN) and name not in _CELL_COUNTERS:
                values.append(value)
            elif type(value) in (list, tuple, dict):
                items = value.values() if isinstance(value, dict) else value
                values.append(tuple(item if isinstance(item, _PLAIN) else None for item in items))
    return tuple(values)
