"""The weights that a Transformer starts from."""

from collections.abc import Collection

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.weights import named_parameters
from lmbucket.randomness import keyed_generator


def _waves(positions: int, units: int) -> np.ndarray:
    """Sinusoids, so that near positions start alike; random ones take far longer to learn that."""
    rates = np.geomspace(1.5, 1 / positions, -(-units // 2)).repeat(2)[:units]
    phases = np.arange(units) % 2 * np.pi / 2
    return np.sin(np.arange(positions)[:, None] * rates + phases).astype(np.float32)


def draw_weights(
    block: mx.gluon.Block, units: int, seed: int, names: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    # The usual 0.02 suits 768 units; narrower models start learning sooner from wider draws.
    spread, weights = 0.02 * (768 / units) ** 0.5, {}
    for number, (name, parameter) in enumerate(named_parameters(block).items()):
        if names is not None and name not in names:
            continue
        if len(parameter.shape) == 1:
            weights[name] = np.full(parameter.shape, name.endswith("gamma"), np.float32)
        elif "position" in name:
            weights[name] = _waves(*parameter.shape) * spread
        else:
            generator = keyed_generator(seed, "weights", index=number)
            weights[name] = generator.standard_normal(parameter.shape, np.float32) * spread
    return weights
