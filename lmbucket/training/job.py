"""Everything that a run trains and measures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lmbucket.batching.stream import Batch, Stream
from lmbucket.models.folder import Model
from lmbucket.models.task import Task


@dataclass(frozen=True)
class Job:
    task: Task
    model: Model
    stream: Stream[Batch]
    valid: Mapping[str, Stream[Batch]] = field(default_factory=dict)
    test: Mapping[str, Stream[Batch]] = field(default_factory=dict)
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # for the report
    samples: Callable[[], list[str]] = list  # for the report, from the best weights
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the result
    objective: Mapping[str, Any] = field(default_factory=dict)  # settings of the loss itself
    first_weights: int = 0  # a checksum, if the run begins from a trained model
    rate_factor: float = 1.0  # on the default learning rate
