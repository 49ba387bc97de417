"""A TransformerBlock's weights to and from a checkpoint of transformers, by a table of names."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.models.transformer.block import ENDINGS, NameTable, TransformerBlock, prefixes_by_part
from lmbucket.models.transformer.spec import Part
from lmbucket.models.weights import named_parameters, weights_of


class Source(NamedTuple):
    part: Part
    tensor: str  # its name in the checkpoint; empty for a part that such checkpoints lack


def sources_of(block: TransformerBlock, their_names: NameTable) -> dict[str, Source]:
    """Returns where each of the block's parameters comes from, by the parameter's name."""
    layers, parameters = block.spec.layers, named_parameters(block)
    their_prefixes = prefixes_by_part(their_names, layers)
    sources = {}
    for part, prefix in prefixes_by_part(block.names, layers).items():
        for ending, their_ending in ENDINGS.items():
            if prefix + ending in parameters:
                tensor = their_prefixes[part] + their_ending if part in their_prefixes else ""
                sources[prefix + ending] = Source(part, tensor)
    return sources


def their_tensors(block: TransformerBlock, their_names: NameTable) -> dict[str, np.ndarray]:
    """Returns the values of the parts that the table names. A tied matrix stands once.

    Parts that share a name lie one after the other along the first axis.
    """
    parameters, read = named_parameters(block), weights_of(block).read
    arrays = defaultdict(list)
    for name, source in sources_of(block, their_names).items():
        if source.tensor:
            arrays[source.tensor].append(read(parameters[name]))
    return {tensor: np.concatenate(arrays.pop(tensor), dtype=np.float32) for tensor in list(arrays)}


def require_no_more_layers(
    tensor_names: Collection[str], their_names: NameTable, layers: int, folder: Path
) -> None:
    before_number = their_names["query"].partition("{}")[0]
    if any(name.startswith(f"{before_number}{layers}.") for name in tensor_names):
        raise LmbucketError(
            f"{folder}: the weights have more layers than the {layers} of config.json; "
            "check that the two belong together"
        )


def require_shapes(
    block: TransformerBlock, weights: Mapping[str, Any], sources: Mapping[str, Source], folder: Path
) -> None:
    """Refuses missing or misshapen `weights`, under the checkpoint's own names for them."""
    for name, parameter in named_parameters(block).items():
        if name not in weights:
            problem = "is missing"
        elif weights[name].shape != parameter.shape:
            problem = f"has shape {weights[name].shape}"
        else:
            continue
        raise LmbucketError(
            f"{folder}: the tensor {sources[name].tensor} {problem}, and config.json calls for "
            f"shape {parameter.shape}; check that they belong together, or fetch them again"
        )
