"""What a resumed run must share with the one that it continues: meanings, not spellings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmbucket.batching.state import as_json, describe_changes
from lmbucket.batching.stream import Batch, Stream
from lmbucket.errors import LmbucketError
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import TEXT_RULES
from lmbucket.training.optimizer import LearningRateSchedule

Identity = dict[str, Any]
_UNSTATED: Identity = {"accumulate": 1, "ignore_label": None}  # in a run that does not name them
_MOST_CHANGES = 12


def fingerprints(streams: Mapping[str, Stream[Batch]]) -> Identity:
    return as_json({name: stream.fingerprint for name, stream in streams.items()})


def stated_rules(rules: TextRules) -> Identity:
    """Returns the text rules by name. Those newer than format 1 are left out unless in use."""
    always = ("lowercase", "split_sentences", "split_punctuation")
    values = {name: getattr(rules, name) for name in TEXT_RULES}
    return {name: value for name, value in values.items() if value or name in always}


def is_of_fit(identity: Identity) -> bool:
    """Returns whether the run is one of `BucketingModule.fit`, and not of a command."""
    return identity.get("architecture") == "own"


def resume_error(folder: Path | None, what: str, changes: list[str], out: str) -> LmbucketError:
    """Returns the error for a folder whose run has `what`. `out` is the name of its setting."""
    listed = changes[:_MOST_CHANGES]
    if len(changes) > _MOST_CHANGES:
        listed.append(f"and {len(changes) - _MOST_CHANGES} more")
    return LmbucketError(
        f"{folder} holds a run with {what}: {'; '.join(listed)}. "
        f"Restore them to resume it, or choose another {out}"
    )


def require_same(
    saved: Identity, now: Identity, schedule: LearningRateSchedule, folder: Path
) -> None:
    """Raises unless the run in `folder`, whose identity is `saved`, can go on as `now`."""
    is_fit = is_of_fit(now)
    out = "out" if is_fit else "--out"
    if is_of_fit(saved) != is_fit:
        maker = "an lmbucket command" if is_fit else "BucketingModule.fit"
        raise LmbucketError(f"{folder} holds a run of {maker}; choose another {out}")
    # A field that only one of them has comes from another release.
    before = {name: value for name, value in (_UNSTATED | saved).items() if name in now}
    if "warmup" in before:
        if replace(schedule, warmup=before["warmup"]).warmup_steps == schedule.warmup_steps:
            del before["warmup"]
        if before.pop("first weights", None) == now["first weights"]:
            del before["init"]  # the same model under another name
    if is_fit:  # a block that could not be traced has no graph to compare
        network = now["network"]
        before["network"] = {
            name: network[name] if name in network and None in (value, network[name]) else value
            for name, value in before["network"].items()
        }
    if changes := describe_changes(before, {name: now[name] for name in before}):
        is_other_block = is_fit and before["network"] != now["network"]
        what = "another block" if is_other_block else "other data or settings"
        raise resume_error(folder, what, changes, out)
