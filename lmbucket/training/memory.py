"""Refuses a run that cannot fit in memory, before it takes any."""

import math

from lmbucket.backend import mx
from lmbucket.models.architecture import Architecture
from lmbucket.models.weights import named_parameters
from lmbucket.resources import require_memory
from lmbucket.training.settings import RunSettings


def require_room(
    settings: RunSettings, block: Architecture, contexts: list[mx.Context], batch_tokens: float
) -> None:
    shapes = [parameter.shape for parameter in named_parameters(block).values()]
    weights = 4 * sum(map(math.prod, shapes))
    state = weights * (1 + (2 if settings.optimizer != "sgd" else bool(settings.momentum)))
    # For the backward pass a token keeps each layer's output; those over words come in blocks.
    tables = (block.config.vocab_size, getattr(block.config, "max_length", 0))
    kept = (
        4 * batch_tokens * sum(shape[0] for shape in shapes if shape[1:] and shape[0] not in tables)
    )
    shards, job = settings.workers * len(contexts), f"training {weights // 4:,} weights"
    smaller = (
        "lower --hidden, --layers or --max-vocab"
        if settings.init is None
        else "--init a smaller model"
    )
    fewer = "lower --batch-size, and make up for it with --accumulate"
    on_host = 2 * state  # a checkpoint's arrays, and its file's content
    if contexts[0].device_type != "gpu":
        on_host += shards * (state + weights)
        require_memory(on_host, job, smaller)
        require_memory(on_host + kept, f"{job} on {batch_tokens:,.0f} tokens a batch", fewer)
        return
    require_memory(on_host, job, smaller)
    for ctx in contexts:
        free = mx.context.gpu_memory_info(ctx.device_id)[0]
        require_memory(state + weights, f"{job} on {ctx}", smaller, free)
        require_memory(state + weights + kept / shards, f"a batch on {ctx}", fewer, free)
