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
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_plain_foreach = mx.sym.contrib.foreach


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


def _call_fused(fused: Method, _: Method, given: Arguments) -> Any:
    return fused(*given[0], **given[1])


@dataclass
class Fusion:
    """What became of the layers that were called, each with its path as its `parameter`.

    `mode` is the one that the block is called in. `call` takes a fused method, the plain one and
    their arguments.
    """

    mode: Mode
    call: Callable[[Method, Method, Arguments], Any] = _call_fused
    fused: dict[Swap, None] = field(default_factory=dict)
    unfused: dict[Swap, None] = field(default_factory=dict)

    def run(
        self,
        line: Swap,
        make: Callable[[], Method],
        plain: Method,
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Calls a layer's method, fused if it can be."""
        try:
            if not self.mode.holds():
                raise NotRecognised("it is called in an autograd mode of its own")
            fused = make()
        except NotRecognised as reason:
            self.unfused[replace(line, swapped=False, reason=str(reason))] = None
            return plain(*arguments, **keywords)
        self.fused[line] = None
        return self.call(fused, plain, (arguments, keywords))


def _foreach(body: Any, data: Any, init_states: Any, name: str = "foreach") -> Any:
    """Stands in for a graph's loop, which is how a cell is unrolled for any length."""
    is_lent = isinstance(getattr(body, "unroll", None), StandIn)
    if is_lent and isinstance(data, mx.sym.Symbol) and cells.is_recognised(body):
        return body.unroll(None, data, init_states, "TNC", merge_outputs=True)
    return _plain_foreach(body, data, init_states, name)


@contextmanager
def fusing(caller: Caller, task: str, fusion: Fusion) -> Iterator[None]:
    """Within this, the recognised layers of the task's block call fused operators.

    Only the kernels can run those, so the block must be called on symbols, or be recorded.
    """
    inside = {id(layer) for _, layer in layers(caller.head(task))}
    with ExitStack() as stack:
        stack.enter_context(replaced(mx.sym.contrib, "foreach", _foreach))
        for path, layer in layers(caller.block):
            for name, make in _fusable(layer).items():
                # A shared layer comes under several paths, and is lent its methods at the first.
                if id(layer) in inside and name not in vars(layer):
                    own_path = "" if layer is caller.block else path
                    line = Swap(type(layer).__name__, own_path, swapped=True)
                    plain = partial(getattr(type(layer), name), layer)
                    vars(layer)[name] = StandIn(fusion.run, line, partial(make, layer), plain)
                    stack.callback(vars(layer).pop, name, None)
        yield
