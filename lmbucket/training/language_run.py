"""Training a language model."""

from functools import partial
from typing import Any

from lmbucket.models.language_task import perplexity
from lmbucket.training.language_job import language_job
from lmbucket.training.language_settings import TrainSettings
from lmbucket.training.run import run_training


def run(settings: TrainSettings) -> dict[str, Any]:
    settings.named_corpora()  # complain about missing text before anything else
    result = run_training(settings, partial(language_job, settings))
    if not result:
        return result
    pooled: dict[str, Any] = {}
    for split in ("valid", "test"):
        tokens = sum(own["tokens"] for own in result[split].values())
        nll = sum(own["nll"] for own in result[split].values())
        pooled[f"{split}_tokens"] = tokens or None
        pooled[f"{split}_perplexity"] = perplexity(nll / tokens) if tokens else None
    return {**result, **pooled}
