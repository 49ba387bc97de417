"""A user's block as a graph, if a graph can say all that its Python does."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import SymbolGraph, cause_of, input_names
from lmbucket.models.weights import named_parameters
from lmbucket.numpy_mode import EitherModeParameter
from lmbucket.training.module.batches import Bucket
from lmbucket.training.module.calling import Block, Caller, flattened, forward_hooks
from lmbucket.training.module.layers.fusing import Fusion, fusing
from lmbucket.training.module.operators import new_symbol, operator_name
from lmbucket.training.module.patching import replaced
from lmbucket.training.module.python_state import PythonState, layers, plain_attributes

_MOST_TRACES = 256
_nn = mx.gluon.nn
# Layers that do the same in training and in prediction.
_MODELESS = (_nn.Dense, _nn.Embedding, _nn.LayerNorm, _nn.Activation, _nn.HybridSequential)
_WITH_MODES = ("Dropout", "BatchNorm")  # operators that do not


class NoGraph(Exception):
    """One way of making a graph of the block has failed. The message says why."""

    is_without_fusion = False  # whether it is known that no fused layer had a part in that


@dataclass(frozen=True)
class Trace:
    symbol: mx.sym.Symbol  # with Gluon's names
    graph: SymbolGraph
    start: PythonState | None  # from before the block's Python ran, unless that changed nothing
    fusion: Fusion

    def give_shapes(self, block: Block, data: Sequence[NDArray]) -> None:
        """Initialises the parameters that waited for their shapes, without running anything."""
        names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        given = zip(input_names(len(data)), data, strict=True)
        known = {name: array.shape for name, array in given if name in names}
        arguments, _, statistics = self.symbol.infer_shape(**known)
        parameters = block.collect_params()
        for name, shape in zip(names, arguments + statistics, strict=True):
            if name not in known:
                parameters[name].shape = shape
                parameters[name]._finish_deferred_init()


def call_on_symbols(caller: Caller, bucket: Bucket, inputs: int, training: bool) -> list[Any]:
    with ExitStack() as stack:
        for name, parameter in named_parameters(caller.head(bucket.task)).items():
            if type(parameter).__name__ == "WeightDropParameter":
                parameter.var = partial(_dropped_weight, parameter)
                stack.callback(delattr, parameter, "var")
            elif type(parameter).data not in (mx.gluon.Parameter.data, EitherModeParameter.data):
                raise NoGraph(f"{name} works out its own data, which a symbol would not see")
        stack.enter_context(mx.autograd.record() if training else mx.autograd.pause())
        return caller(bucket, [mx.sym.var(name) for name in input_names(inputs)])


def _dropped_weight(parameter: Any) -> mx.sym.Symbol:
    """Returns as a symbol what GluonNLP's weight drop does each time its array is asked for."""
    weight = mx.gluon.Parameter.var(parameter)
    if mx.autograd.is_training() or parameter._mode == "always":
        return mx.sym.Dropout(weight, parameter._rate, parameter._mode, parameter._axes)
    return weight


def graph_of(block: Block, outputs: Sequence[mx.sym.Symbol], inputs: int) -> SymbolGraph:
    """Returns the graph of `outputs`, with each parameter named by its place in the block."""
    names = {parameter.name: name for name, parameter in named_parameters(block).items()}
    names |= {name: name for name in input_names(inputs)}
    return SymbolGraph.of(mx.sym.Group(outputs), names)


class Tracer:
    """A HybridBlock is traced again when something that it holds has changed. Any other
    block is traced for every batch, so that its Python runs as often as it would have."""

    def __init__(self, caller: Caller, hybridize: bool) -> None:
        self.caller = caller
        self._hybridize = hybridize
        self.traces: dict[Any, Trace] = {}

    def obstacle(self, task: str) -> str:
        """Returns what rules out a graph before any is tried, or ""."""
        if not self._hybridize:
            return "hybridize is False"
        if name := self.hooked_layer(task):
            return f"{name} has forward hooks, which want to see arrays"
        return ""

    def hooked_layer(self, task: str) -> str:
        """Returns the name of the first layer that has forward hooks, or ""."""
        for name, layer in layers(self.caller.head(task)):
            if layer._forward_hooks or layer._forward_pre_hooks:
                return name
        return ""

    def __call__(self, bucket: Bucket, inputs: int, training: bool, fuses: bool = False) -> Trace:
        """Returns the block's trace for a bucket. If it raises NoGraph, the block is as it was.

        A trace that `fuses` layers can run only on the kernels.
        """
        if obstacle := self.obstacle(bucket.task):
            raise NoGraph(obstacle)
        head = self.caller.head(bucket.task)
        self.caller.set_bucket(bucket)
        if not isinstance(head, mx.gluon.HybridBlock):
            return self._new_trace(bucket, inputs, training, fuses)
        attributes = plain_attributes(head)
        bucket_key = repr(bucket.key) if hasattr(head, "bucket_key") else None
        key = bucket._replace(key=bucket_key), inputs, training, fuses, attributes
        if key in self.traces:
            return self.traces[key]
        trace = self._new_trace(bucket, inputs, training, fuses)
        assert trace.start is not None
        if plain_attributes(head) == attributes and not trace.start.generators.have_moved():
            if len(self.traces) == _MOST_TRACES:
                del self.traces[next(iter(self.traces))]
            self.traces[key] = replace(trace, start=None)
        return trace

    def _new_trace(self, bucket: Bucket, inputs: int, training: bool, fuses: bool) -> Trace:
        head = self.caller.head(bucket.task)
        start = PythonState(head)
        switched = []  # the layers that were called in another autograd mode

        def note_mode(name: str, layer: Block, _: Any) -> None:
            acts_otherwise = mx.autograd.is_training() != training and type(layer) not in _MODELESS
            if acts_otherwise or mx.autograd.is_recording() != training:
                switched.append(name)

        def note_operator(handle: int, *arguments: Any, **keywords: Any) -> mx.sym.Symbol:
            if mx.autograd.is_training() != training and operator_name(handle) in _WITH_MODES:
                switched.append(operator_name(handle))
            return new_symbol(handle, *arguments, **keywords)

        fusion = Fusion(Mode(0, has_gradients=True) if training else Mode())
        try:
            with (
                forward_hooks(head, note_mode),
                replaced(mx.symbol.register, "_symbol_creator", note_operator),
                fusing(self.caller, bucket.task, fusion) if fuses else nullcontext(),
            ):
                outputs = call_on_symbols(self.caller, bucket, inputs, training)
            if switched:
                raise NoGraph(f"it calls {switched[0]} in an autograd mode of its own")
            _require_no_kept_symbols(head)
            graph = graph_of(self.caller.block, outputs, inputs)
            if fusion.fused and any(node.subgraphs for node in graph.nodes):
                raise NoGraph("they may lie in a loop or a branch of the graph")
            return Trace(mx.sym.Group(outputs), graph, start, fusion)
        except LmbucketError:
            start.restore()
            raise
        except Exception as error:
            start.restore()
            reason = f"it fails on symbols, with {cause_of(error)}"
            failure = NoGraph(error if isinstance(error, NoGraph) else reason)
            failure.is_without_fusion = not fusion.fused
            raise failure from error


def _require_no_kept_symbols(block: Block) -> None:
    for name, layer in layers(block):
        # Gluon's cells keep masks until they are reset, and a hybridized block sees only symbols.
        if isinstance(layer, mx.gluon.rnn.RecurrentCell) or getattr(layer, "_active", False):
            continue
        for attribute, value in vars(layer).items():
            kept = flattened(list(value.values()) if isinstance(value, dict) else value)
            holds_symbol = any(isinstance(leaf, mx.sym.Symbol) for leaf in kept)
            if holds_symbol and attribute != "_cached_graph":
                raise NoGraph(f"{name} keeps a state of its own, in {attribute}")
