"""Which classifier a checkpoint of transformers has. Its tensors alone do not always say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.models.classifier import RELEVANCE, Classifier
from lmbucket.models.forms.hub import read_json

WORD_OUTPUT = "classifier."  # in every family
FOR_TEXTS, FOR_WORDS = "ForSequenceClassification", "ForTokenClassification"
_MULTI_LABEL = "multi_label_classification"


@dataclass(frozen=True)
class _Stated:
    architectures: list[str] | None = None
    id2label: dict[int, str | int | float | bool] | None = None
    problem_type: str | None = None


def read_classifier(form: Any, tensors: Mapping[str, Any], path: Path) -> Classifier | None:
    """Returns None if the checkpoint has none. Raises if it has one that cannot be used."""
    text_weight, word_weight = f"{form.text_output}weight", f"{WORD_OUTPUT}weight"
    if text_weight not in tensors and word_weight not in tensors:
        return None
    stated = read_json(path, _Stated)
    tags_words = _tags_words(form, tensors, stated, path)
    weight = word_weight if tags_words else text_weight
    before = None if tags_words else f"{form.text_dense or form.names['pooler']}weight"
    for name in filter(None, (weight, before)):
        if name not in tensors:
            raise LmbucketError(f"the checkpoint lacks its tensor {name}; fetch it again")
    outputs = len(tensors[weight])
    activation = None if tags_words else form.dense_activation
    if outputs == 1 and not tags_words:
        return replace(RELEVANCE, activation=activation)
    if stated.problem_type == "regression":
        raise LmbucketError(f"{path} makes it a regression, which has no labels; choose another")
    names = stated.id2label or {number: f"LABEL_{number}" for number in range(outputs)}
    if sorted(names) != list(range(outputs)):
        raise LmbucketError(f"id2label in {path} does not name its {outputs} outputs; mend that")
    kind: Any = "tagging" if tags_words else "classification"
    return Classifier(
        name=kind,
        kind=kind,
        labels=tuple(str(names[number]) for number in range(outputs)),
        activation=activation,
        multi_label=stated.problem_type == _MULTI_LABEL and not tags_words,
    )


def _tags_words(form: Any, tensors: Mapping[str, Any], stated: _Stated, path: Path) -> bool:
    """A class of another name may do anything with the same tensors, so it is not believed."""
    classes = stated.architectures or []
    for ending in (FOR_TEXTS, FOR_WORDS):
        if any(f"{family}{ending}" in classes for family in (form.class_prefix, "Roberta")):
            return ending == FOR_WORDS
    if form.text_dense and f"{form.text_dense}weight" in tensors:
        return False
    is_one_score = len(tensors.get(f"{form.text_output}weight", ())) == 1
    if is_one_score and not form.text_dense:
        return False
    raise LmbucketError(
        f"it may label texts or tag words; set architectures in {path} to "
        f"{form.class_prefix}{FOR_TEXTS} or {form.class_prefix}{FOR_WORDS}"
    )


def classifier_settings(classifier: Classifier) -> dict[str, Any]:
    """Returns what a config.json says of a classifier."""
    labels = classifier.labels[-classifier.outputs :]
    settings: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
    return settings | {"problem_type": _MULTI_LABEL} if classifier.multi_label else settings
