"""Lends each recognised layer of a block its fused form, for the length of one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.report import Swap
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.layers import cells, encoders, zoo
from lmbucket.training.module.layers.classes import NotRecognised, StandIn
from lmbucket.training.module.patching import replaced
from lmbucket.training.module.python_state import layers

Method = Callable[..., Any]
_plain_foreach = mx.sym.contrib.foreach


@dataclass
class Fusion:
    """What became of the layers that were called. Each has its path as its `parameter`."""

    fused: dict[Swap, None] = field(default_factory=dict)
    unfused: dict[Swap, None] = field(default_factory=dict)


def _fusable(layer: mx.gluon.Block) -> dict[str, Callable[[Any], Method]]:
    """Returns the layer's methods that could be fused, each with what makes its stand-in."""
    if isinstance(layer, cells.STEPPED):
        return {"unroll": cells.fused_unroll, "forward": cells.fused_step}
    if isinstance(layer, mx.gluon.rnn.RecurrentCell):
        has_weights = any(inner._reg_params for _, inner in layers(layer))
        return {"unroll": cells.fused_unroll} if has_weights else {}
    if encoders.is_encoder_cell(layer):
        return {"forward": encoders.fused_forward}
    return {"features": zoo.fused_features} if zoo.is_decoder(layer) else {}


def _run(
    layer: mx.gluon.Block,
    name: str,
    make: Callable[[Any], Method],
    line: Swap,
    fusion: Fusion,
    mode: Mode,
    /,
    *arguments: Any,
    **settings: Any,
) -> Any:
    """Calls the layer's method of this name, fused if it can be, and tells `fusion` which."""
    try:
        if not mode.holds():
            raise NotRecognised("it is called in an autograd mode of its own")
        method = make(layer)
        fusion.fused[line] = None
    except NotRecognised as reason:
        method = partial(getattr(type(layer), name), layer)
        fusion.unfused[replace(line, swapped=False, reason=str(reason))] = None
    return method(*arguments, **settings)


def _foreach(body: Any, data: Any, init_states: Any, name: str = "foreach") -> Any:
    """Stands in for a graph's loop, which is how a cell is unrolled for any length."""
    is_lent = isinstance(getattr(body, "unroll", None), StandIn)
    if is_lent and isinstance(data, mx.sym.Symbol) and cells.is_recognised(body):
        return body.unroll(None, data, init_states, "TNC", merge_outputs=True)
    return _plain_foreach(body, data, init_states, name)


@contextmanager
def fusing(caller: Caller, task: str, mode: Mode) -> Iterator[Fusion]:
    """Within this, the recognised layers of the task's block call fused operators.

    Only the kernels can run those, so the block must be called on symbols, or be recorded. `mode`
    is the one that it will be called in.
    """
    fusion = Fusion()
    inside = {id(layer) for _, layer in layers(caller.head(task))}
    with ExitStack() as stack:
        stack.enter_context(replaced(mx.sym.contrib, "foreach", _foreach))
        for path, layer in layers(caller.block):
            for name, make in _fusable(layer).items():
                # A shared layer comes under several paths, and is lent its methods at the first.
                if id(layer) in inside and name not in vars(layer):
                    own_path = "" if layer is caller.block else path
                    line = Swap(type(layer).__name__, own_path, swapped=True)
                    vars(layer)[name] = StandIn(_run, layer, name, make, line, fusion, mode)
                    stack.callback(vars(layer).pop, name, None)
        yield fusion
