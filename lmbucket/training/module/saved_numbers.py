"""Saves and restores the numbers in an optimizer or a metric, as JSON. Nothing is pickled."""

from numbers import Real
from typing import Any

import numpy as np

from lmbucket.backend import mx

_ARRAY = "array values"
_COUNTERS = ("num_update", "m_schedule", "count", "cur_step_ind", "base_lr")
_SAVED_IN_LISTS = (
    Real,
    mx.lr_scheduler.LRScheduler,
    mx.metric.EvalMetric,
    mx.metric._BinaryClassificationMetrics,
)
_SAVED = (*_SAVED_IN_LISTS, list, np.ndarray)


def numbers_of(holder: Any) -> Any:
    """Returns the numbers in the attributes of an optimizer, scheduler or metric, and its parts."""
    if isinstance(holder, Real):
        return np.asarray(holder).item()
    if isinstance(holder, np.ndarray):
        return {_ARRAY: holder.tolist(), "dtype": holder.dtype.name}
    if isinstance(holder, list):
        return [
            numbers_of(member) if isinstance(member, _SAVED_IN_LISTS) else None for member in holder
        ]
    return {
        name: numbers_of(value) for name, value in vars(holder).items() if isinstance(value, _SAVED)
    }


def restored(holder: Any, saved: Any) -> Any:
    """Puts what `numbers_of` gave back into `holder`, and returns it or its replacement."""
    if isinstance(saved, list):
        holder = holder if len(holder) == len(saved) else [None] * len(saved)
        return list(map(restored, holder, saved))
    if isinstance(saved, dict) and _ARRAY in saved:
        return np.array(saved[_ARRAY], saved["dtype"])
    if isinstance(saved, dict):
        for name, value in saved.items():
            vars(holder)[name] = restored(vars(holder).get(name, []), value)
        return holder
    return holder if saved is None else saved


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Returns the settings of an optimizer or a scheduler, without what changes as it runs."""
    settings = {
        name: value for name, value in numbers_of(optimizer).items() if name not in _COUNTERS
    }
    scheduler = getattr(optimizer, "lr_scheduler", None)
    if scheduler is not None:
        settings["lr_scheduler"] = settings_of(scheduler)
    return {"name": type(optimizer).__name__, **settings}
