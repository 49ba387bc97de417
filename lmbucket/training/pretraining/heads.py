"""Which heads a run's model has, given its tasks and the model that it starts from."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lmbucket.batching.pairs.examples import Examples, TextExamples
from lmbucket.errors import LmbucketError, log
from lmbucket.models.classifier import PAIR_HEADS, TASK_KINDS, Classifier
from lmbucket.training.pretraining.data import PretrainData
from lmbucket.training.pretraining.settings import TaskSettings

_MOST_LISTED = 20
_FEW_EXAMPLES = 100
_LEFT_OUT = "the head %s is left out, since no task goes on training it"


def with_task_heads(
    architecture: Any,
    config: Any,
    resumed: Any,
    tasks: Mapping[str, TaskSettings],
    data: PretrainData,
) -> Any:
    """Returns the config with a head for each task. `resumed` is that of a paused run, or None.

    The classifiers of other tasks are left out, since training moves the body under them.
    """
    kinds, classifiers = {task.kind for task in tasks.values()}, []
    for kind in PAIR_HEADS:
        if kind not in kinds and kinds.intersection(TASK_KINDS):
            if kind in config.trained:
                log.info(_LEFT_OUT, kind)
            others = tuple(head for head in config.trained_heads if head != kind)
            config = replace(config, trained_heads=others)
            continue
        head = (resumed or config).all_classifiers[kind]
        if kind in kinds and not resumed and kind not in config.trained:
            head = architecture.in_family_form(config, head)
        if head.activation:  # every model has the plain ones
            classifiers.append(head)
    earlier = {head.name: head for head in config.task_classifiers}
    for name, task in tasks.items():
        if task.kind in TASK_KINDS:
            head = _task_head(name, task, data.examples(name, "train"), earlier.pop(name, None))
            classifiers.append(architecture.in_family_form(config, head))
    for name in earlier:
        log.info(_LEFT_OUT, name)
    config = replace(config, classifiers=tuple(classifiers))
    return config if config.task_classifiers else replace(config, classifier_dropout=None)


def with_fed_heads(
    config: Any, first_config: Any, tasks: Mapping[str, TaskSettings], shares: Mapping[str, float]
) -> Any:
    """Returns the config, in which a head counts as trained if its task gets any steps."""
    trained = set(config.trained_heads)
    for name, task in tasks.items():
        if shares[name]:
            trained.update(task.heads)
        elif task.kind in TASK_KINDS:
            earlier = first_config.all_classifiers.get(name)
            if earlier is None or not earlier.fits(config.all_classifiers[name]):
                raise LmbucketError(
                    f"task {name!r} has no weight, so its new head would be noise; raise it"
                )
    heads = (kind for kind in config.offered_kinds if kind in trained and kind not in TASK_KINDS)
    return replace(config, trained_heads=tuple(heads))


def _task_head(
    name: str, task: TaskSettings, examples: Examples, earlier: Classifier | None
) -> Classifier:
    """A trained head of the task's name is kept if it has all of the task's labels."""
    counts = examples.label_counts
    _describe_labels(name, counts)
    pairs = examples.are_pairs if isinstance(examples, TextExamples) else None
    if earlier and earlier.kind == task.kind and set(counts) <= set(earlier.labels):
        return replace(earlier, pairs=pairs, multi_label=False)
    if earlier:
        log.info("%s: the model's head of this name has other labels, so a new one is drawn", name)
    if len(counts) < 2:
        raise LmbucketError(
            f"task {name!r}: all of {task.train} has the label {min(counts)!r:.60}; add examples "
            "of another, or check which column holds the labels"
        )
    kind: Any = task.kind
    return Classifier(name=name, kind=kind, labels=tuple(counts), pairs=pairs)


def _describe_labels(name: str, counts: Mapping[str, int]) -> None:
    listed = [f"{label:.40} ({count:,})" for label, count in list(counts.items())[:_MOST_LISTED]]
    log.info("%s: %s labels: %s", name, f"{len(counts):,}", ", ".join(listed))
    if 2 * len(counts) > sum(counts.values()) > _FEW_EXAMPLES:
        log.warning("warning: most labels of %s occur once; is that the right column?", name)
    alike = defaultdict(list)
    for label in counts:
        meaning: object = label.casefold()
        with suppress(ValueError):
            meaning = float(label)
        alike[meaning].append(label)
    if spellings := next((labels for labels in alike.values() if len(labels) > 1), None):
        log.warning("warning: %s has both %.40r and %.40r, as two labels", name, *spellings[:2])
