"""Chooses how a user's block runs each batch: on the kernels, as a cached graph, or as it is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, log
from lmbucket.models.graphs.graph import Node, Shape, SymbolGraph, cause_of, input_names, kinds_of
from lmbucket.models.graphs.program import Program, Swap, new_kernels
from lmbucket.models.weights import named_parameters
from lmbucket.training.module.batches import Bucket, Part
from lmbucket.training.module.calling import Caller, attributes_kept, layers
from lmbucket.training.module.losses import check_ids
from lmbucket.training.module.passes import BlockPass, KernelPass, StockPass, mode
from lmbucket.training.module.tracing import Tracer

Carried = dict[str, list[NDArray]]  # by "task/context"
_MOST_PROGRAMS = 256


class BucketedBlock:
    """`kernels` is None to use them wherever they can be, and True to insist on a graph."""

    def __init__(self, caller: Caller, hybridize: bool, kernels: bool | None) -> None:
        self.caller, self.block, self.kernels = caller, caller.block, kernels
        self.tracer = Tracer(caller, hybridize)
        self.swaps: dict[Swap, None] = {}
        self._kernels, self._warned = new_kernels(), False
        self._program = lru_cache(_MOST_PROGRAMS)(self._new_program)
        self.look_again()
        if kernels is False or not hybridize:
            self._warn_of_lost_dropout()

    def look_again(self) -> None:
        """Call it whenever the block may have been changed."""
        self.parameters = named_parameters(self.block)
        tables = [b.weight for b in layers(self.block) if isinstance(b, mx.gluon.nn.Embedding)]
        self._embedded_ids = max((table.shape[0] for table in tables), default=0)

    def materialise(self, bucket: Bucket, data: Sequence[NDArray]) -> None:
        """Give values to the parameters that waited to learn their shapes."""
        with attributes_kept(self.block), mx.autograd.pause():
            graph = self.tracer(bucket, data)
            if isinstance(graph, str) and any(p._deferred_init for p in self.parameters.values()):
                self.caller(bucket, data)

    def _new_program(
        self, graph: SymbolGraph, kinds: Any, learned: frozenset[str], labels: tuple[int, ...]
    ) -> tuple[Program, Shape] | str:
        """With the shape that the block returns; or why there is none."""
        try:
            program = Program(graph, dict(kinds), learned, self._kernels)
        except LmbucketError as error:
            return str(error)
        shape, leading = program.shape, (labels, (math.prod(labels),))
        if shape in leading and shape[:-1] not in leading:  # a bare value for each label
            axis = Node("expand_dims", "width", {"axis": "-1"}, (graph.heads[0],))
            widened = SymbolGraph([*graph.nodes, axis], [(len(graph.nodes), 0), *graph.heads[1:]])
            program = Program(widened, dict(kinds), learned, self._kernels)
        self.swaps |= dict.fromkeys(program.report())
        return program, shape

    def _obstacle(self, graph: SymbolGraph, ctx: mx.Context) -> str:
        if self.kernels is False or not is_host(ctx):
            return "kernels is False" if self.kernels is False else "the kernels run on CPUs"
        for name in graph.variables.keys() & self.parameters.keys():
            own = self.parameters[name]
            if {own._stype, own._grad_stype} != {"default"} or np.dtype(own.dtype) != np.float32:
                return f"{name} is not a dense float32 array"
        return ""

    def plan(
        self, part: Part, carried: Carried, training: bool
    ) -> tuple[Callable[[int | None], BlockPass], bool]:
        """What starts its pass from a seed, and whether that may draw from MXNet's generator."""
        self._check_ids(part)
        states, first = part.bucket.states, len(part.data) - part.bucket.states
        if part.continues and (before := carried.get(f"{part.bucket.task}/{part.ctx}")):
            part = replace(
                part, data=[*part.data[:first], *(own.as_in_context(part.ctx) for own in before)]
            )
        with mode(training):
            traced = self.tracer(part.bucket, part.data)
        if isinstance(traced, str):
            if self.kernels:
                raise LmbucketError(
                    f"the kernels need the block's graph, but {traced}; mend that, or pass "
                    "kernels=False"
                )
            return self._stock(part, partial(self._call, part.bucket), traced)
        # A block that is traced for every batch has run its Python, and must not run it again.
        is_cached = self.tracer.is_hybrid(part.bucket.task)
        call: Any = traced if is_cached else lambda *data: traced.cache(data)(*data)
        if reason := self._obstacle(traced.graph, part.ctx):
            return self._stock(part, call, reason)
        carries = part.continues is not None and len(traced.graph.heads) == 1 + states
        graph = traced.graph if carries else traced.graph.logits_alone
        used = {n: p for n, p in self.parameters.items() if n in graph.variables}
        given = {name: parameter.data(part.ctx) for name, parameter in used.items()}
        given |= zip(input_names(len(part.data)), part.data, strict=True)
        learned = {name: own for name, own in used.items() if own.grad_req != "null"}
        program = self._program(graph, kinds_of(given), frozenset(learned), part.labels.shape)
        if isinstance(program, str):
            return self._stock(part, call, program)
        return lambda seed: KernelPass(part, seed, *program, given, learned), program[0].draws

    def _call(self, bucket: Bucket, *data: NDArray) -> list[NDArray]:
        return self.caller(bucket, data)

    def _stock(self, part: Part, call: Any, reason: str) -> tuple[Any, bool]:
        self.swaps[Swap("the whole block", "", False, reason)] = None
        if is_host(part.ctx):
            self._warn_of_lost_dropout()

        def start(seed: int | None) -> BlockPass:
            try:
                return StockPass(part, seed, call)
            except mx.MXNetError as error:
                shapes = [array.shape for array in part.data]
                raise LmbucketError(
                    f"the block fails on data of shapes {shapes}: {cause_of(error)}"
                ) from error

        return start, True

    def _check_ids(self, part: Part) -> None:
        if self._embedded_ids and part.served is not None and part.served.ndim == 2:
            ids = part.served.asnumpy()
            ids = ids[part.real] if ids.shape == part.real.shape else ids
            check_ids(ids[ids != part.padding], self._embedded_ids, "id", "embeddings")

    def _warn_of_lost_dropout(self) -> None:
        for layer in () if self._warned else layers(self.block):
            if getattr(layer, "_num_layers", 1) > 1 and getattr(layer, "_dropout", 0):
                log.warning(
                    "without the kernels, MXNet on a CPU ignores the dropout between the layers "
                    "of %s; stack single layers with nn.Dropout between them",
                    layer.name,
                )
        self._warned = True


def keep_states(carried: Carried, part: Part, states: list[NDArray]) -> None:
    if part.continues is not None and len(states) == part.bucket.states:
        carried[f"{part.bucket.task}/{part.ctx}"] = states
