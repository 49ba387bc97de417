"""Which of a graph's nodes a gradient reaches, and how to keep MXNet away from the others.

Where an operator gets nothing but zeros back, MXNet makes zeros like its inputs. Recorded an
operator at a time, it may not have kept those inputs, and then the process crashes.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from lmbucket.models.graphs.graph import VARIABLE, Entry, Node, SymbolGraph, append_node

_GIVES_NO_GRADIENT = re.compile(
    r"(_npi?_)?((zeros|ones|full)_like|arg(max|min|sort)|one_hot|round|rint|ceil|floor|trunc|fix)"
    r"|(broadcast|_npi)?_((not_)?equal|(greater|less(er)?)(_equal)?|logical_(and|or|xor))(_scalar)?"
    r"|logical_not|shape_array|size_array|_contrib_arange_like"
)
_READS_ONLY_A_SHAPE = ("reshape_like", "broadcast_like", "slice_like")  # of its second input
_WITH_STATISTICS = ("BatchNorm", "_contrib_SyncBatchNorm")  # which must stay variables


def differentiable_inputs(node: Node, through_stops: bool = False) -> Iterable[Entry]:
    """Returns the inputs that the node sends a gradient back to."""
    gives_indices = node.op == "topk" and node.setting("ret_typ", "indices") in ("indices", "mask")
    is_stop = node.op == "BlockGrad" and not through_stops
    if gives_indices or is_stop or _GIVES_NO_GRADIENT.fullmatch(node.op):
        return ()
    return node.inputs[:1] if node.op in _READS_ONLY_A_SHAPE else node.inputs


def reached_nodes(graph: SymbolGraph, through_stops: bool = False) -> set[int]:
    """Returns the nodes that get a gradient from the graph's first output.

    A *stop* is a BlockGrad operator. With `through_stops`, gradients are taken to pass them.
    """

    def inputs_of(number: int) -> Iterable[Entry]:
        return differentiable_inputs(graph.nodes[number], through_stops)

    return set(graph.upstream(graph.heads[:1], inputs_of))


def gives_a_gradient(graph: SymbolGraph, names: Iterable[str]) -> bool:
    """Returns whether any of the variables of these names gets a gradient."""
    return not reached_nodes(graph).isdisjoint(map(graph.variables.get, names))


def unreached_operators(graph: SymbolGraph, through_stops: bool = False) -> set[int]:
    """Returns the operators that the first output depends on, but that it gives no gradient."""
    unreached = set(graph.upstream(graph.heads[:1])) - reached_nodes(graph, through_stops)
    return {number for number in unreached if graph.nodes[number].op != VARIABLE}


def with_stops_before(graph: SymbolGraph, unreached: Collection[int]) -> SymbolGraph:
    """Returns the graph with a BlockGrad wherever another node feeds an `unreached` one.

    A stop does not ask for the gradient that comes after it, so MXNet never works that out.
    """
    nodes: list[Node] = []
    new_numbers: dict[int, int] = {}
    for number, node in enumerate(graph.nodes):
        inputs = []
        for position, (source, output) in enumerate(node.inputs):
            entry = new_numbers[source], output
            is_statistic = node.op in _WITH_STATISTICS and position >= 3
            if number in unreached and source not in unreached and not is_statistic:
                entry = append_node(nodes, Node("BlockGrad", f"stop_{len(nodes)}", inputs=(entry,)))
            inputs.append(entry)
        new_numbers[number] = len(nodes)
        nodes.append(replace(node, inputs=tuple(inputs)))
    return SymbolGraph(nodes, [(new_numbers[number], output) for number, output in graph.heads])
