"""A graph made ready for a batch's shapes: on the kernels if it can be, else on stock operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lmbucket.backend import KeptViews, NDArray, mx
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.graphs.cached_graph import CachedGraph
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.gradient_paths import unreached_operators, with_stops_before
from lmbucket.models.graphs.graph import Node, Shape, SymbolGraph, specs_of
from lmbucket.models.graphs.lookups import Lookups
from lmbucket.models.graphs.program import Program
from lmbucket.models.graphs.report import Swap
from lmbucket.models.graphs.swaps.site import new_kernels
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.resources import keep_freed_arrays
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import flattened
from lmbucket.training.module.parameters import Parameters
from lmbucket.training.module.passes import BlockPass, Compiled, KernelPass, StockPass, graph_inputs
from lmbucket.training.module.tracing import NoGraph

_MOST_PROGRAMS = 256
_FLOAT32 = np.dtype(np.float32)  # which also equals its name, and its scalar type


@dataclass(frozen=True)
class Route:
    """A way through the block for batches of one shape."""

    start: Callable[[Part, Mode], BlockPass]
    swaps: list[Swap]
    may_use_rng: bool = True  # whether training may draw from MXNet's generator
    samples: bool = False  # whether even a trial does
    lookups: Lookups | None = None
    compiled: Compiled | None = None  # if it is on the kernels
    unfused_layers: Sequence[Swap] = ()


def whole_block(reason: str) -> list[Swap]:
    """Returns the report for a block that runs without any kernel."""
    return [Swap("the whole block", "", swapped=False, reason=reason, work=1)]


class Compiler:
    def __init__(
        self, parameters: Parameters, uses_kernels: bool, precision: Precision = "float32"
    ) -> None:
        self.parameters = parameters
        self._uses_kernels = uses_kernels
        self._kernels = new_kernels(precision)
        keep_freed_arrays()
        self._views = KeptViews()
        self._route = lru_cache(_MOST_PROGRAMS)(self._new_route)
        self._operator = lru_cache(_MOST_PROGRAMS)(_cached_operator)

    def used_by(self, graph: SymbolGraph) -> Parameters:
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if name in graph.variables
        }

    def __call__(
        self,
        graph: SymbolGraph,
        part: Part,
        stock: bool = False,
        learned_data: frozenset[str] = frozenset(),
    ) -> Route:
        """Returns the graph's route for this part. Raises NoGraph if its shapes cannot be inferred.

        With `stock`, the route takes stock operators even where the kernels could run.
        `learned_data` names those of the part's arrays that need a gradient.
        """
        used = self.used_by(graph)
        specs = specs_of(used) + specs_of(graph_inputs(part, {}))
        learned = learned_data | {name for name in used if used[name].grad_req != "null"}
        obstacle = "it is only a trial" if stock else self.obstacle(used, part.ctx)
        return self._route(graph, specs, learned, part.labels.shape, obstacle)

    def obstacle(self, used: Parameters, ctx: mx.Context) -> str:
        """Returns why the kernels cannot run with these parameters on `ctx`, or ""."""
        if not self._uses_kernels:
            return "kernels is False"
        if not is_host(ctx):
            return "the kernels run on CPUs"
        for name, parameter in used.items():
            is_dense = parameter._stype == parameter._grad_stype == "default"
            if not is_dense or parameter.dtype != _FLOAT32:
                return f"{name} is not a dense float32 array"
        return ""

    @in_classic_mode  # where a size of 0 is one to work out, as Gluon's recurrent layers mean it
    def _new_route(
        self, graph: SymbolGraph, kinds: Any, learned: frozenset[str], labels: Shape, obstacle: str
    ) -> Route:
        used = self.used_by(graph)
        try:
            shapes, types = graph.infer(dict(kinds))
        except LmbucketError as error:
            raise NoGraph(f"its graph's shapes cannot be worked out ({error})") from error
        lookups = Lookups(graph, shapes, types)
        if obstacle:
            start = partial(StockPass, call=partial(self._call_stock, graph, used))
            return Route(start, whole_block(obstacle), samples=graph.samples, lookups=lookups)
        shape = shapes[graph.heads[0]]
        leading = labels, (math.prod(labels),)
        if shape in leading and shape[:-1] not in leading:  # a bare value for each label
            axis = Node("expand_dims", "width", {"axis": "-1"}, (graph.heads[0],))
            graph = SymbolGraph([*graph.nodes, axis], [(len(graph.nodes), 0), *graph.heads[1:]])
        try:
            program = Program(graph, dict(kinds), learned, self._kernels)
        except LmbucketError as error:
            raise NoGraph(str(error)) from error
        compiled = Compiled(program, shape, used, self._views)
        run = partial(KernelPass, compiled=compiled)
        return Route(run, program.report(), program.may_use_rng, graph.samples, lookups, compiled)

    @in_classic_mode
    def _call_stock(self, graph: SymbolGraph, used: Parameters, part: Part) -> list[NDArray]:
        cached = self._operator(graph)
        given = graph_inputs(part, used)
        return flattened(cached(*(given[name] for name in cached.input_names)))


def _cached_operator(graph: SymbolGraph) -> CachedGraph:
    return CachedGraph(with_stops_before(graph, unreached_operators(graph)))
