"""What every swapped operator is made from, and how it gets its kernel."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import Entry, Node, Shape, SymbolGraph

# Gives the same kernel for the same (place, maker, arguments), so that buckets share buffers.
Kernels = Callable[..., Any]
# By kernel, the version and address of each weight that it was last given.
_held_weights: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class NotSwapped(Exception):
    """An operator stays on MXNet. The message says why."""


@dataclass(frozen=True)
class Site:
    """An operator in a graph. Its `place` is the same in the graphs of all of a block's buckets."""

    graph: SymbolGraph
    number: int
    shapes: Mapping[Entry, Shape]
    kernels: Kernels
    place: Hashable

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.number]

    def kernel(self, maker: Callable[..., Any], *arguments: Any) -> Any:
        return self.kernels(self.place, maker, *arguments)


def new_kernels(precision: Precision = "float32") -> Kernels:
    """Returns a maker of kernels that makes each once, as `maker(*arguments, precision)`."""

    @cache
    def kernel(place: Hashable, maker: Callable[..., Any], *arguments: Any) -> Any:
        # The place only tells apart kernels that are otherwise alike.
        return maker(*arguments, precision)

    return kernel


def give_weights(kernel: Any, flow: Flow, entries: Sequence[Entry], *arrays: Any) -> Any:
    """Calls the kernel's `set_weights` on the arrays of these entries, unless it has them."""
    stamps = None
    if all(entry in flow.versions for entry in entries):
        stamps = [(flow.versions[entry], flow.array(entry).ctypes.data) for entry in entries]
    if stamps is None or _held_weights.get(kernel) != stamps:
        kernel.set_weights(*arrays)
        _held_weights[kernel] = stamps
    return kernel
