"""A user's language model as an architecture that needs none of the user's code."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lmbucket.devices import on_host
from lmbucket.errors import LmbucketError
from lmbucket.iterators.language_iter import WindowIter
from lmbucket.models.folder import Model
from lmbucket.models.graphs.graph import ArraySpec, SymbolGraph
from lmbucket.models.graphs.inputs import GraphInputs, StateShape
from lmbucket.models.registry import architecture_of, make_config
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.training.module.batches import Part, batch_axes
from lmbucket.training.module.task import ModuleTask


class NotStorable(Exception):
    """The block cannot be stored as a model. The message says why."""


def _require_language_model(task: ModuleTask, data: Any) -> None:
    if "" not in task.losses:
        raise NotStorable("it was trained on several tasks")
    if getattr(data, "tokenizer", None) is None:
        raise NotStorable("its iterator had no tokenizer, as one made by from_corpus has")
    if not task.losses[""].reads_logits(data.vocab_size):
        raise NotStorable("its loss does not read its outputs as logits")
    if any(on_host(array).any() for array in data.init_state_arrays):
        raise NotStorable("its first states were not zeros")
    for name, parameter in task.bucketed.parameters.items():
        if parameter._stype != "default" or np.dtype(parameter.dtype) != np.float32:
            raise NotStorable(f"{name} is not a dense float32 array")


def stored_model(
    task: ModuleTask, data: Any, example: Part | None, plain: Model | None = None
) -> Model:
    """Returns the block as a model without weights, or raises NotStorable.

    `example` has the shapes of the default bucket. Given the `plain` model, it returns the one
    with fused layers.
    """
    _require_language_model(task, data)
    assert example is not None
    bucketed = task.bucketed
    bucket = example.bucket
    weights = {
        name: ArraySpec(parameter.shape, np.float32)
        for name, parameter in bucketed.parameters.items()
    }
    axes = batch_axes(data.init_states)
    states = [
        StateShape(state.shape, axis) for state, axis in zip(data.init_states, axes, strict=True)
    ]
    inputs = GraphInputs(data.layout, data.dtype.name, states)
    rows = data.batch_size

    def graph_at(key: int) -> SymbolGraph:
        part = replace(example, bucket=bucket._replace(key=key))
        trace = bucketed.trial_trace(part, fuses=plain is not None)
        if isinstance(trace, str):
            raise NotStorable(f"it has no graph, since {trace}")
        if plain and not trace.fusion.fused:
            raise NotStorable("it has no layer to fuse")
        if '"op": "Custom"' in trace.graph.text:
            raise NotStorable("it has an operator that is written in Python")
        returns_states = len(trace.graph.heads) > len(states)
        return trace.graph.first_outputs(1 + len(states) if returns_states else 1)

    @in_classic_mode
    def runs(graph: SymbolGraph, rows: int, length: int) -> bool:
        given = inputs.kinds(rows, length)
        try:
            shape = graph.infer(weights | given)[0][graph.heads[0]]
        except LmbucketError:
            return False
        return shape[:-1] in (given["data"].shape, (rows * length,))

    longest = bucket.key
    widest = graph_at(longest)
    graphs = {key: graph_at(key) for key in getattr(data, "buckets", [longest])}
    if not runs(widest, rows, longest):
        raise NotStorable("the shapes in its graph cannot be worked out")
    same = all(graph == widest for graph in graphs.values())
    if same and runs(widest, rows, 1) and runs(widest, rows, longest + 1):
        graphs = {0: widest}  # the key of a graph that serves every length
    else:
        graphs = {key: graph for key, graph in graphs.items() if runs(graph, rows, key)}
    any_rows = runs(widest, 1, longest) and runs(widest, rows + 1, longest)
    carries = isinstance(data, WindowIter) and len(widest.heads) > 1
    used = {name for graph in graphs.values() for name in graph.variables}
    config = {
        "vocab_size": len(data.tokenizer.vocabulary),
        "inputs": asdict(inputs),
        "padding": data.invalid_label,
        "rows": None if any_rows else rows,
        "carries": carries,
        "shapes": {name: kind.shape for name, kind in weights.items() if name in used},
        "graphs": {key: graph.text for key, graph in graphs.items()},
    }
    config |= {"start_id": data.tokenizer.start_id, "end_ids": data.tokenizer.end_ids}
    if plain:
        config["plain_graph"] = plain.block.config.graphs.get(0, "")
    architecture = architecture_of("own", "the block")
    block = architecture(make_config(architecture, config, "the block"))
    return Model(block, data.tokenizer, "stream" if carries else "sentence")
