"""A user's block, called for a bucket: on arrays, or on symbols to get its graph."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.graphs.graph import INLINED, SymbolGraph, input_names
from lmbucket.models.weights import named_parameters
from lmbucket.training.module.batches import Bucket

Block = mx.gluon.Block


def layers(block: mx.gluon.Block) -> Iterator[mx.gluon.Block]:
    yield block
    for child in block._children.values():
        yield from layers(child)


def _flat(outputs: Any) -> list[Any]:
    if isinstance(outputs, list | tuple):
        return [each for output in outputs for each in _flat(output)]
    if isinstance(outputs, mx.sym.Symbol):
        return list(outputs)
    return [outputs] if isinstance(outputs, mx.nd.NDArray) else []


@contextmanager
def attributes_kept(block: mx.gluon.Block) -> Iterator[None]:
    """For a trial call, which should leave no mark on a block that keeps a state or a count."""
    saved = [
        (
            vars(layer),
            {n: (v, copy(v) if type(v) in (list, dict) else v) for n, v in vars(layer).items()},
        )
        for layer in layers(block)
    ]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            for name, (value, contents) in before.items():
                if type(value) is list:
                    value[:] = contents
                attributes[name] = contents if type(value) is dict and value != contents else value


class Caller:
    """`blocks` is one block, or one for each task. `block` holds all their parameters."""

    def __init__(self, blocks: Any) -> None:
        self._heads = dict(blocks) if isinstance(blocks, Mapping) else None
        for each in (self._heads or {"": blocks}).values():
            if not isinstance(each, Block):
                raise LmbucketError(f"BucketingModule wraps a Gluon block, not {each!r}")
        self.block: mx.gluon.Block = Block(prefix="") if self._heads else blocks
        for name, head in (self._heads or {}).items():
            self.block.register_child(head, name)
        self._lists_states: dict[tuple[str, bool], bool] = {}

    def head(self, task: str) -> mx.gluon.Block:
        if self._heads and not task:
            raise LmbucketError("there is a block for each task, so give the data as {task: iter}")
        if self._heads and task not in self._heads:
            raise unknown_choice("task", task, self._heads)
        return self._heads[task] if self._heads else self.block

    def arguments(self, bucket: Bucket, data: Sequence[Any], listed: bool | None = None) -> list:
        """As the block takes them. It is told the bucket's key and task, if it has a place."""
        for name, value in (("bucket_key", bucket.key), ("task", bucket.task or None)):
            if value is not None and hasattr(head := self.head(bucket.task), name):
                setattr(head, name, value)
        if listed is None:
            listed = self._lists_states.get((bucket.task, True))
        first = len(data) - bucket.states
        return [*data[:first], list(data[first:])] if listed else list(data)

    def __call__(self, bucket: Bucket, data: Sequence[Any]) -> list[Any]:
        """Its outputs, as a flat list. Trial shows whether it wants its states in one list."""
        head, way = self.head(bucket.task), (bucket.task, isinstance(data[0], mx.sym.Symbol))
        known, failures = self._lists_states.get(way), []
        for listed in [False, True][: 1 + bool(bucket.states)] if known is None else [known]:
            try:
                outputs = _flat(head(*self.arguments(bucket, data, listed)))
            except Exception as error:
                failures.append(error)
                continue
            if not outputs:
                raise LmbucketError("the block returned no array; it must return its logits first")
            self._lists_states[way] = listed
            return outputs
        raise failures[-1] if "positional argument" in str(failures[0]) else failures[0]

    def allow_export(self, bucket: Bucket, data: Sequence[NDArray]) -> None:
        """Gluon exports only a block that has cached a graph of its own."""
        head = self.head(bucket.task)
        if isinstance(head, mx.gluon.HybridBlock) and head._cached_op is None:
            with suppress(Exception), _quietly(), data[0].context:  # export itself will say why not
                head._build_cache(*self.arguments(bucket, data))


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not used by any computation")  # another task's head
        yield


class BucketGraph(mx.gluon.HybridBlock):
    """The block's cached graph for one bucket, over the block's own parameters."""

    def __init__(self, caller: Caller, bucket: Bucket, data: Sequence[NDArray]) -> None:
        super().__init__(prefix="")
        self._children["block"], self._active = caller.block, True
        self._caller, self._bucket, self._flags = caller, bucket, INLINED
        inputs, outputs = self._get_graph(*data)
        names = {own.name: name for name, own in named_parameters(caller.block).items()}
        names |= zip((each.name for each in inputs), input_names(len(data)), strict=True)
        self.graph = SymbolGraph.parse(outputs.tojson(), names)

    def hybrid_forward(self, F: Any, *data: Any) -> list[Any]:
        return self._caller(self._bucket, data)

    def cache(self, data: Sequence[NDArray]) -> "BucketGraph":
        """Also gives values to the parameters whose shapes were not yet known."""
        with _quietly(), data[0].context:
            self._build_cache(*data)
        return self

    def infer_shape(self, *data: NDArray) -> None:
        # Gluon's own fails on a parameter that this graph does not use.
        inputs, outputs = self._cached_graph
        known = {each.name: array.shape for each, array in zip(inputs, data, strict=True)}
        used = outputs.list_arguments()
        shapes, _, others = outputs.infer_shape(**{n: known[n] for n in known.keys() & used})
        found = dict(zip(used + outputs.list_auxiliary_states(), shapes + others, strict=True))
        for name, parameter in self.collect_params().items():
            parameter.shape = found.get(name, parameter.shape)
