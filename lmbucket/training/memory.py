"""Refuses a run that cannot fit in memory, before it takes any."""

import math

from lmbucket.backend import mx
from lmbucket.models.architecture import Architecture
from lmbucket.models.weights import named_parameters
from lmbucket.resources import require_memory
from lmbucket.training.settings import RunSettings

_FLOAT_BYTES = 4


def require_room(
    settings: RunSettings, block: Architecture, contexts: list[mx.Context], batch_tokens: float
) -> None:
    """Raises unless the weights, the optimizer's state and a batch's activations fit."""
    shapes = [parameter.shape for parameter in named_parameters(block).values()]
    weight_count = sum(map(math.prod, shapes))
    weights = _FLOAT_BYTES * weight_count
    gradients = weights
    state = weights * (1 + _moments(settings))
    # For the backward pass a token keeps each layer's output; those over words come in blocks.
    tables = (block.config.vocab_size, getattr(block.config, "max_length", 0))
    width = sum(shape[0] for shape in shapes if len(shape) > 1 and shape[0] not in tables)
    activations = _FLOAT_BYTES * batch_tokens * width
    shards = settings.workers * len(contexts)

    job = f"training {weight_count:,} weights"
    if settings.init is None:
        smaller_model = "lower --hidden, --layers or --max-vocab"
    else:
        smaller_model = "--init a smaller model"
    smaller_batch = "lower --batch-size, and make up for it with --accumulate"

    on_host = 2 * state  # a checkpoint's arrays, and its file's content
    if contexts[0].device_type != "gpu":
        on_host += shards * (state + gradients)
        require_memory(on_host, job, smaller_model)
        with_batch = f"{job} on {batch_tokens:,.0f} tokens a batch"
        require_memory(on_host + activations, with_batch, smaller_batch)
        return
    require_memory(on_host, job, smaller_model)
    on_gpu = state + gradients
    for ctx in contexts:
        free = mx.context.gpu_memory_info(ctx.device_id)[0]
        require_memory(on_gpu, f"{job} on {ctx}", smaller_model, free)
        require_memory(on_gpu + activations / shards, f"a batch on {ctx}", smaller_batch, free)


def _moments(settings: RunSettings) -> int:
    """Returns how many numbers the optimizer keeps for each weight."""
    if settings.optimizer != "sgd":
        return 2
    return 1 if settings.momentum else 0
