"""Scores and predictions, from a whole epoch of any data."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.iterators.language_iter import WindowIter
from lmbucket.models.graphs.flow import Mode
from lmbucket.training.module.agreement import Purpose
from lmbucket.training.module.batches import (
    Part,
    Splitter,
    real_labels,
    require_one_label,
    tasks_of,
)
from lmbucket.training.module.bucketed_block import BucketedBlock
from lmbucket.training.module.epochs import whole_epochs
from lmbucket.training.module.failures import clear_block_failures
from lmbucket.training.module.iterables import IterableIter
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.task import ModuleTask, by_task, new_metrics
from lmbucket.training.module.windows import CarriedStates

Sums = dict[str, tuple[float, float]]  # by task, the summed loss and its count


@dataclass(frozen=True)
class Prediction:
    outputs: NDArray  # without filler rows
    axis: int  # of their rows
    batch: Any
    # Each row's length, by the number of each input (or the labels) whose steps the outputs fit.
    lengths: dict[int, np.ndarray]


@dataclass(frozen=True)
class Evaluator:
    bucketed: BucketedBlock
    split: Splitter
    loss: Any  # as the user gave it

    def task(self, tasks: Mapping[str, Any], metric: Any) -> ModuleTask:
        losses = by_task(self.loss, list(tasks), "loss")
        task = ModuleTask(self.bucketed, {name: LabelLoss(loss) for name, loss in losses.items()})
        task.task_metrics = new_metrics(metric, list(tasks))
        return task

    def score(self, data: Any, metric: Any, limit: int | None) -> tuple[dict[str, Any], Sums]:
        """Returns what `BucketingModule.score` does, and each task's summed loss and count."""
        task = self.task(tasks_of(data), metric)
        sums: Sums = dict.fromkeys(tasks_of(data), (0.0, 0.0))
        for batch, name, iterator in whole_epochs(data, limit):
            require_one_label(batch)
            parts = self.split(batch, name, iterator)
            total, count = sums[name]
            sums[name] = total + task.total(parts), count + real_labels(parts)
        return task.results(sums), sums

    def predictions(self, data: Any, limit: int | None) -> Iterator[Prediction]:
        carried = CarriedStates()
        for batch, name, iterator in whole_epochs(data, limit):
            parts = self.split(batch, name, iterator)
            outputs = []
            for part in map(carried.continued, parts):
                with clear_block_failures(part):
                    run = self.bucketed.route(part, Purpose(training=False)).start(part, Mode())
                    whole = run.output().as_in_context(parts[0].ctx)
                carried.keep(part, run.states)
                unflattened, axis, followed = _arranged(whole, part, bool(batch.label))
                outputs.append(unflattened)
            rows = sum(part.rows for part in parts) - (batch.pad or 0)
            if rows:
                joined = mx.nd.concat(*outputs, dim=axis).slice_axis(axis, 0, rows)
                lengths = {n: self._lengths(batch, iterator, n, axis) for n in followed}
                yield Prediction(joined, axis, batch, lengths)

    def _lengths(self, batch: Any, iterator: Any, number: int, axis: int) -> np.ndarray:
        """Returns each row's length in input `number`, or in the labels if the batch has any."""
        ids = (batch.label or batch.data)[number].asnumpy().swapaxes(0, axis)
        if number:  # the batch's own lengths are those of its first array
            real = ids != np.array(self.split.padding_of(iterator))
        else:
            real = self.split.unpadded(batch, iterator, ids)
        real = real.reshape(*ids.shape[:2], -1).any(axis=2)
        return (real * np.arange(1, ids.shape[1] + 1)).max(axis=1)

    def in_order(self, data: Any) -> list[NDArray]:
        """Returns the block's answer for each example, without padding, in the data's order."""
        if "" not in tasks_of(data) or isinstance(data, WindowIter):
            raise LmbucketError(
                "in_order is for one task's sentences; predict each task apart, and take windows "
                "in the order that they come"
            )
        numbers: list[int] = []
        answers: list[NDArray] = []
        predictions = deque(self.predictions(data, None))
        followed = _followed_input(predictions)
        while predictions:
            prediction = predictions.popleft()  # so that its memory goes as the answers come
            rows = prediction.outputs.asnumpy().swapaxes(0, prediction.axis)
            numbers += _example_numbers(prediction.batch, data, len(numbers), len(rows))
            for row in range(len(rows)):
                answer = rows[row]
                if followed in prediction.lengths:
                    answer = answer[: prediction.lengths[followed][row]]
                if not answer.size:
                    raise LmbucketError(
                        f"example {numbers[len(answers)]} has no label, and so no answer; to "
                        "answer every token, pass labels=False to from_sentences"
                    )
                answers.append(to_ndarray(np.atleast_1d(answer), prediction.outputs.context))
        times = np.bincount(numbers, minlength=_example_count(data))
        wrong = np.flatnonzero(times != 1)
        if wrong.size:
            raise LmbucketError(
                f"example {wrong[0]} was served {times[wrong[0]]} times, so the answers cannot be "
                "put in order; serve each one once and whole, as from_sentences does with "
                "labels=False and buckets that are long enough"
            )
        return [answers[place] for place in np.argsort(numbers)]


def _arranged(outputs: NDArray, part: Part, is_labelled: bool) -> tuple[NDArray, int, list[int]]:
    """Returns the outputs with a row axis, that axis, and the arrays whose steps they fit.

    Those arrays are given by number: the labels as 0, or without labels any of the inputs.
    """
    shapes = {0: part.labels.shape}
    if not is_labelled:
        inputs = enumerate(part.data[: len(part.data) - part.bucket.states])
        shapes |= {
            number: array.shape
            for number, array in inputs
            if array.ndim == 2 and part.axes[number] == part.axis
        }
    for shape in shapes.values():
        followed = [n for n, other in shapes.items() if other == shape and len(shape) > 1]
        has_steps = len(shape) > 1 and shape[1 - part.axis] > 1
        if outputs.shape[:-1] == (math.prod(shape),) and (has_steps or len(shape) == 1):
            return outputs.reshape((*shape, -1)), part.axis, followed
        fits_rows = len(outputs) == part.width and outputs.ndim == len(shape) and not is_labelled
        if outputs.shape[: len(shape)] == shape and not fits_rows:
            return outputs, part.axis, followed
    if len(outputs) != part.width:
        raise LmbucketError(
            f"the block returned shape {outputs.shape} for data of shape {part.data[0].shape}; "
            "give an answer for each row, or for each id in the data's layout"
        )
    return outputs, 0, []


def _followed_input(predictions: Iterable[Prediction]) -> int | None:
    """Returns the number of the input whose steps the outputs fit in every batch, or None."""
    by_step = [prediction.lengths for prediction in predictions if prediction.lengths]
    if not by_step:
        return None
    fitting = [number for number in by_step[0] if all(number in lengths for lengths in by_step)]
    for other in fitting[1:]:
        if any((lengths[other] != lengths[fitting[0]]).any() for lengths in by_step):
            raise LmbucketError(
                f"the outputs may have a step for each of input {fitting[0] + 1} or of input "
                f"{other + 1}, whose lengths differ; serve labels as long as the answers, or leave "
                "out in_order"
            )
    return fitting[0] if fitting else None


def _example_numbers(batch: Any, data: Any, served: int, rows: int) -> list[int]:
    """Returns the numbers of a batch's examples. `served` examples came before its `rows`."""
    if batch.index is not None:
        return np.asarray(batch.index)[:rows].tolist()
    if isinstance(data, IterableIter):  # a loader has an order of its own, and a list has none
        is_in_order = data.examples() is None
        data = data.source
    else:
        rolls_over = getattr(data, "last_batch_handle", None) == "roll_over"
        is_in_order = getattr(data, "shuffle", None) is False and not rolls_over
    if is_in_order:
        return list(range(served, served + rows))
    raise LmbucketError(
        f"a {type(data).__name__} does not say which examples a batch holds; give its batches an "
        "index, or leave out in_order"
    )


def _example_count(data: Any) -> int:
    """Returns the number of examples in the data, or 0 if that is not known."""
    if isinstance(data, IterableIter):
        return data.examples() or 0
    if isinstance(data, mx.io.NDArrayIter):
        return len(data.data[0][1])
    return len(getattr(getattr(data, "stream", None), "store", ()))
