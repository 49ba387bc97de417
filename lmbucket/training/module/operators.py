"""What a call of one of mx.nd's operators would give, known without running it."""

import ctypes
import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.models.graphs.graph import ArraySpec, Node, SymbolGraph, input_names

# A symbol must be told how many inputs these have. An operator written in Python may do anything.
_WITH_COUNTED_INPUTS = ("Concat", "stack", "add_n", "_rnn_param_concat")
_NEVER_DEFERRED = ("Custom", "cast_storage")
new_symbol = mx.symbol.register._symbol_creator


class Operator(NamedTuple):
    """An operator with its settings, on inputs of known shapes. `node` has no inputs of its own."""

    node: Node
    outputs: tuple[ArraySpec, ...]
    text: str  # which differs wherever the rest does


@cache
def operator_name(handle: int) -> str:
    name = ctypes.c_char_p()
    library = mx.base._LIB
    mx.base.check_call(
        library.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
    )
    return mx.base.py_str(name.value)


@lru_cache(1 << 15)
def describe(
    handle: int, keys: tuple[str, ...], texts: tuple[str, ...], inputs: tuple[ArraySpec, ...]
) -> Operator | None:
    """Returns the operator of this handle and these settings, or None if it must be run at once.

    That is so if its shapes depend on its inputs' values, or if it would fail.
    """
    name = operator_name(handle)
    if name in _NEVER_DEFERRED:
        return None
    if name in _WITH_COUNTED_INPUTS and "num_args" not in keys:
        keys, texts = (*keys, "num_args"), (*texts, str(len(inputs)))
    given = dict(zip(input_names(len(inputs)), inputs, strict=True))
    variables = [mx.sym.var(variable) for variable in given]
    try:
        symbol = new_symbol(handle, variables, None, keys, texts, name, is_np_op=False)
        graph = SymbolGraph.of(symbol)
        if list(graph.variables) != list(given):
            return None
        shapes, types = graph.infer(given)
    except (mx.MXNetError, LmbucketError):
        return None
    node = Node(graph.nodes[-1].op, "", graph.nodes[-1].attrs)
    outputs = tuple(ArraySpec(shapes[head], np.dtype(types[head]).type) for head in graph.heads)
    if name == "Reshape" and math.prod(outputs[0].shape) != math.prod(inputs[0].shape):
        return None
    return Operator(node, outputs, repr((node.op, node.attrs, outputs)))
