"""What a resumed run must share with the one that it continues: meanings, not spellings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmbucket.batching.state import as_json, describe_changes
from lmbucket.batching.stream import Batch, Stream
from lmbucket.errors import LmbucketError
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import TEXT_RULES
from lmbucket.training.job import Job
from lmbucket.training.optimizer import LearningRateSchedule
from lmbucket.training.settings import RunSettings

Identity = dict[str, Any]


def fingerprints(streams: Mapping[str, Stream[Batch]]) -> Identity:
    return as_json({name: stream.fingerprint for name, stream in streams.items()})


def _stated(rules: TextRules) -> Identity:
    """Rules that are newer than format version 1 stand only where they are in use."""
    always = ("lowercase", "split_sentences", "split_punctuation")
    return {name: own for name in TEXT_RULES if (own := getattr(rules, name)) or name in always}


def identity_of(settings: RunSettings, job: Job) -> Identity:
    """Sizes count through the network, and the settings for text and batches through the data."""
    block, first = job.model.block, job.first_weights
    found = {
        n: getattr(settings, n) for n in ("optimizer", "warmup", "schedule", "accumulate", "seed")
    }
    if settings.momentum:
        found["optimizer"] += f" with momentum {settings.momentum}"
    found |= {"init": settings.init and os.path.normpath(settings.init), "first weights": first}
    found |= {"architecture": block.kind, "network": block.config}
    found |= {
        "text rules": _stated(job.model.tokenizer.rules),
        "training data": job.stream.fingerprint,
    }
    found |= {"validation data": fingerprints(job.valid), **job.objective}
    return as_json(settings.rates._asdict() | found)


def require_same(
    saved: Identity, now: Identity, schedule: LearningRateSchedule, folder: Path
) -> None:
    if "warmup" not in saved:
        raise LmbucketError(f"{folder} holds a run of BucketingModule.fit; choose another --out")
    # A field that only one of them has comes from another release.
    before = {name: value for name, value in saved.items() if name in now}
    if replace(schedule, warmup=before["warmup"]).warmup_steps == schedule.warmup_steps:
        del before["warmup"]
    if before.pop("first weights", None) == now["first weights"]:
        del before["init"]  # the same model under another name
    if changes := describe_changes(before, {name: now[name] for name in before}):
        raise LmbucketError(
            f"{folder} holds a run with other data or settings: {'; '.join(changes)}. "
            "Restore them to resume it, or choose another --out"
        )
