"""A classifier's held-out metrics, from statistics that add up over batches and shards."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmbucket.batching.pairs.pair_stream import PairBatch
from lmbucket.models.classifier import PAIR_HEADS, Classifier
from lmbucket.models.entities import Entity, find_entities, marks_entities

Sums = Mapping[str, Any]


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the probability that a pair labelled 0.5 or more outscores one labelled less, with
    ties counting half. Returns None unless both kinds are there."""
    relevant, others = scores[labels >= 0.5], np.sort(scores[labels < 0.5])
    if not len(relevant) or not len(others):
        return None
    beaten = others.searchsorted(relevant, "left") + others.searchsorted(relevant, "right")
    return float(beaten.mean() / 2 / len(others))


def mean_reciprocal_rank(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> float | None:
    """Returns the mean over the groups with a relevant passage, against which any tie goes."""
    relevant = labels >= 0.5
    if not relevant.any():
        return None
    best = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(best, groups[relevant], scores[relevant])
    ahead = np.bincount(groups[~relevant & (scores >= best[groups])], minlength=len(best))
    return float(np.mean(1 / (1 + ahead[np.unique(groups[relevant])])))


def macro_f1(chosen: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean F1 of the labels that were either wanted or chosen."""
    size = max(chosen.max(), labels.max()) + 1
    hits = np.bincount(labels[chosen == labels], minlength=size)
    mentions = np.bincount(labels, minlength=size) + np.bincount(chosen, minlength=size)
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))


def entity_scores(chosen: list[list[str]], tags: list[list[str]]) -> dict[str, float]:
    """Compares the sentences' entities. One counts if its type and both its ends are right."""

    def entities(sentences: list[list[str]]) -> set[tuple[int, Entity]]:
        return {
            (number, entity)
            for number, sentence in enumerate(sentences)
            for entity in find_entities(sentence)
        }

    predicted, wanted = entities(chosen), entities(tags)
    hits = len(predicted & wanted)
    return {
        "entity_f1": 2 * hits / (len(predicted) + len(wanted) or 1),
        "entity_precision": hits / (len(predicted) or 1),
        "entity_recall": hits / (len(wanted) or 1),
        "entities": len(wanted),
    }


def statistics(
    classifier: Classifier, batch: PairBatch, logits: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    """Returns a batch's sums for `classifier_metrics`.

    Ranks and F1 do not add up, but arrays in which each batch fills its own examples do.
    """
    if classifier.kind == "next_sentence":
        return {"hits": int(np.count_nonzero(logits.argmax(axis=1) == labels))}
    real = slice(len(labels))
    examples = batch.index[real]
    if classifier.kind in PAIR_HEADS:
        columns = {"scores": logits[:, 0], "labels": labels, "groups": batch["groups"][real]}
    else:
        columns = {"chosen": logits.argmax(axis=1), "labels": labels}
    if classifier.tags_words:
        rows, positions = np.nonzero(batch["tagged"])
        words_before = batch["tagged"].cumsum(axis=1)[rows, positions] - 1
        examples = batch["first_words"][rows] + words_before
        columns["opens_sentence"] = batch["opens_sentence"][rows] * (words_before == 0)
    sums = {name: np.zeros(batch.examples) for name in columns}
    for name, values in columns.items():
        sums[name][examples] = values
    return sums


def classifier_metrics(classifier: Classifier, sums: Sums, count: int) -> dict[str, Any]:
    """A metric that the data does not define is None."""

    def integers(name: str) -> np.ndarray:
        return np.rint(sums[name]).astype(np.intp)

    if classifier.kind == "next_sentence":
        return {"next_sentence_accuracy": float(sums["hits"]) / count, "pairs": count}
    if classifier.kind in PAIR_HEADS:
        scores, grades = np.asarray(sums["scores"]), np.asarray(sums["labels"])
        return {
            "auc": area_under_curve(scores, grades),
            "mean_reciprocal_rank": mean_reciprocal_rank(scores, grades, integers("groups")),
            "pairs": count,
        }
    chosen, labels = integers("chosen"), integers("labels")
    metrics: dict[str, Any] = {"accuracy": float(np.mean(chosen == labels))}
    if not classifier.tags_words:
        return metrics | {"macro_f1": macro_f1(chosen, labels), "examples": count}
    if marks_entities(classifier.labels):
        starts = np.flatnonzero(integers("opens_sentence"))[1:]

        def sentences(numbers: np.ndarray) -> list[list[str]]:
            return [[classifier.labels[tag] for tag in run] for run in np.split(numbers, starts)]

        metrics |= entity_scores(sentences(chosen), sentences(labels))
    return metrics | {"words": count}
