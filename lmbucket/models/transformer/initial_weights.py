"""The weights that a new Transformer starts from."""

from collections.abc import Collection

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.weights import named_parameters
from lmbucket.randomness import keyed_generator
from lmbucket.rounding import ceil_div


def _sinusoids(positions: int, width: int) -> np.ndarray:
    """Near positions then start alike. Random embeddings take far longer to learn that."""
    frequencies = np.geomspace(1.5, 1 / positions, ceil_div(width, 2)).repeat(2)[:width]
    phases = np.arange(width) % 2 * np.pi / 2
    return np.sin(np.arange(positions)[:, None] * frequencies + phases).astype(np.float32)


def draw_weights(
    block: mx.gluon.Block, width: int, seed: int, names: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """Returns fresh arrays for the parameters in `names`, or for all."""
    # The usual 0.02 suits a width of 768; narrower models start learning sooner from wider draws.
    deviation = 0.02 * (768 / width) ** 0.5
    weights = {}
    for number, (name, parameter) in enumerate(named_parameters(block).items()):
        if names is not None and name not in names:
            continue
        if name.endswith("gamma"):
            weights[name] = np.ones(parameter.shape, np.float32)
        elif len(parameter.shape) == 1:
            weights[name] = np.zeros(parameter.shape, np.float32)
        elif "position" in name:
            weights[name] = _sinusoids(*parameter.shape) * deviation
        else:
            generator = keyed_generator(seed, "weights", index=number)
            weights[name] = generator.standard_normal(parameter.shape, np.float32) * deviation
    return weights
