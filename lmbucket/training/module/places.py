"""Where a fit's iterators, optimizer and metrics stand, as JSON. Nothing is pickled."""

from numbers import Real
from typing import Any

import numpy as np

from lmbucket.backend import mx

_ARRAY = "array values"
_COUNTERS = ("num_update", "m_schedule", "count", "cur_step_ind", "base_lr")
_HOLDERS = (
    mx.lr_scheduler.LRScheduler,
    mx.metric.EvalMetric,
    mx.metric._BinaryClassificationMetrics,
)


def numbers_of(holder: Any) -> Any:
    """The numbers in the attributes of an optimizer, a scheduler or a metric, and of its parts."""
    if isinstance(holder, Real):
        return np.asarray(holder).item()
    if isinstance(holder, np.ndarray):
        return {_ARRAY: holder.tolist(), "dtype": holder.dtype.name}
    if isinstance(holder, list):
        return [
            numbers_of(each) if isinstance(each, (Real, *_HOLDERS)) else None for each in holder
        ]
    kept = (Real, list, np.ndarray, *_HOLDERS)
    return {name: numbers_of(v) for name, v in vars(holder).items() if isinstance(v, kept)}


def restored(holder: Any, saved: Any) -> Any:
    if isinstance(saved, list):
        holder = holder if len(holder) == len(saved) else [None] * len(saved)
        return list(map(restored, holder, saved))
    if isinstance(saved, dict) and _ARRAY in saved:
        return np.array(saved[_ARRAY], saved["dtype"])
    if isinstance(saved, dict):
        for name, value in saved.items():
            vars(holder)[name] = restored(vars(holder).get(name, []), value)
    return holder if saved is None or isinstance(saved, dict) else saved


def settings_of(optimizer: Any) -> dict[str, Any]:
    """An optimizer's or a scheduler's, without what changes as it runs."""
    found = {n: v for n, v in numbers_of(optimizer).items() if n not in _COUNTERS}
    if (scheduler := getattr(optimizer, "lr_scheduler", None)) is not None:
        found["lr_scheduler"] = settings_of(scheduler)
    return {"name": type(optimizer).__name__, **found}
