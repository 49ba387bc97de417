"""The settings of `lmbucket pretrain`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

import tyro

from lmbucket.batching.pairs.framing import room_for_pair
from lmbucket.batching.pairs.masking import Strategy
from lmbucket.errors import (
    LmbucketError,
    refuse_settings,
    require_choice,
    require_integers,
    unknown_choice,
)
from lmbucket.kernels.native import Precision, require_trainable
from lmbucket.models.classifier import TASK_KINDS
from lmbucket.models.flags import PretrainFlags
from lmbucket.training.settings import Rates, RunSettings

DEFAULT_MODEL = "bert"
_READING = ("header", "format")
# The keys that only some kinds of task have.
_KEYS_BY_KIND = {
    "masked_words": ("side_sentences",),
    "next_sentence": ("side_sentences", "pairing", "mask"),
    "relevance": _READING,
    "ranking": _READING,
    "classification": (*_READING, "text", "text_b", "label"),
    "tagging": ("format", "words", "tags"),
}
KINDS = tuple(_KEYS_BY_KIND)


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """One `[tasks.NAME]` table."""

    train: str
    valid: str | None = None
    test: str | None = None
    kind: str | None = None  # one of KINDS; left out, the task's name
    weight: float | None = None
    second_weight: float | None = None
    batch_size: int | None = None
    side_sentences: int = 1
    pairing: Literal["next", "order"] = "next"
    mask: bool = True  # whether next_sentence also learns masked words
    header: bool = True  # false is --no-header for this task alone
    format: str | None = None  # of its files, since beside documents --format is theirs
    # The names of fields or columns. In CoNLL files, `words` and `tags` are numbers from 1.
    text: str | None = None
    text_b: str | None = None
    label: str | None = None
    words: str | int | None = None
    tags: str | int | None = None

    def __post_init__(self) -> None:
        require_integers(self, "side_sentences", "batch_size")
        require_integers(
            self, *(key for key in ("words", "tags") if isinstance(getattr(self, key), int))
        )
        if len(set(self.columns)) < len(self.columns) or (self.words and self.words == self.tags):
            raise LmbucketError(
                "a task names one column twice; give the text and the label each its own"
            )

    @property
    def columns(self) -> tuple[str, str, str]:
        """Those of a classification."""
        return self.text or "text", self.text_b or "text_b", self.label or "label"

    @property
    def reads_documents(self) -> bool:
        return self.kind in ("masked_words", "next_sentence")

    @property
    def heads(self) -> tuple[str | None, ...]:
        both = self.kind == "next_sentence" and self.mask
        return ("masked_words", self.kind) if both else (self.kind,)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings, PretrainFlags):
    """Train or fine-tune an encoder such as BERT. Several tasks are set in a --config file."""

    train: str | None = None
    """The data of one task, without a --config file: documents, or what --kind says."""
    valid: str | None = None
    """Held-out data for that task."""
    test: str | None = None
    """Data on which the best model is measured at the end."""
    kind: str | None = None
    """That task's kind, such as classification or tagging (default: pretraining on documents)."""
    tasks: tyro.conf.Suppress[dict[str, TaskSettings]] = field(default_factory=dict)
    header: bool = True
    """With --no-header, a table's columns are the text, or the query and passage, and the label."""
    model: str | None = None
    """A zoo architecture with fresh weights, such as bert_12_768_12 (default: a small BERT)."""
    lr: float | None = None
    """The peak learning rate (adamw: 0.001; 0.0001 with --model; 0.00005 with --init)."""
    weight_decay: float | None = None
    """Decoupled decay of the matrices (default: 0.01 for adamw, 0 for sgd)."""
    batch_size: int = 32
    """Rows in a batch, over all contexts and workers."""
    max_length: int | None = None
    """The most tokens in a row, [CLS] and [SEP] included (default: 128)."""
    masking: Strategy = "token"
    """Hide single tokens, whole words, or spans of words."""
    mask_probability: float = 0.15
    """The share of each row's tokens to predict."""
    max_predictions: int | None = None
    """The most tokens to predict in a row."""
    precision: Precision = "float32"
    """int16 (on any CPU) and bf16 round the factors of matrix products. int8 cannot train."""

    COMMAND = "pretrain"
    RUN = "lmbucket.training.pretraining.job:run"
    NETWORK_FLAGS = PretrainFlags

    def __post_init__(self) -> None:
        super().__post_init__()
        require_trainable(self.precision)
        require_integers(self, "batch_size", "max_predictions")
        if self.max_length is not None:
            room_for_pair(self.max_length, "max_length")

    @classmethod
    def _rivals(cls, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        return {"batch_size": ["batch_size"]}  # the tasks' own

    def check(self) -> None:
        super().check()
        tasks = self.named_tasks()
        self.refuse_unused(tasks)
        if not any("masked_words" in task.heads for task in tasks.values()):
            masking = ("masking", "mask_probability", "max_predictions")
            refuse_settings(self, masking, "no task learns masked words")
        if not self.header and not any(
            "header" in _KEYS_BY_KIND[str(task.kind)] for task in tasks.values()
        ):
            raise LmbucketError("no task reads tables; leave out --no-header")
        if all(task.kind in TASK_KINDS for task in tasks.values()):
            refuse_settings(self, ["field"], "a task names its own columns, in [tasks.NAME]")
        for name, task in tasks.items():
            self._check_task(name, task)

    def _check_task(self, name: str, task: TaskSettings) -> None:
        unused = set(chain(*_KEYS_BY_KIND.values())) - set(_KEYS_BY_KIND[str(task.kind)])
        if not (self.header and task.header):
            unused |= {"text", "label"}
        for key in sorted(unused):
            if getattr(task, key) != getattr(TaskSettings, key):
                raise LmbucketError(f"[tasks.{name}] makes no use of {key}; leave it out")
        if task.kind in TASK_KINDS and name != task.kind and (name in KINDS or not name):
            raise LmbucketError(
                f"the task {name!r} needs a name of its own for its head; rename it"
            )

    def default_rates(self) -> Rates:
        """A recurrent model's rates would wreck a transformer, and a trained one above all."""
        if self.init:
            rate = 5e-5
        elif self.model in (None, DEFAULT_MODEL):
            rate = 1e-3
        else:
            rate = 1e-4
        if self.optimizer == "sgd":
            return Rates(100 * rate * (1 - self.momentum), 0.25, 0.0)
        return Rates(rate, 1.0, 0.01 if self.optimizer == "adamw" else 0.0)

    def named_tasks(self, lone_kind: str = "next_sentence") -> dict[str, TaskSettings]:
        """Returns the tasks, each with its kind. The one that --train makes is of `lone_kind`."""
        if self.tasks and (self.train or self.valid or self.test or self.kind):
            raise LmbucketError("give the data as [tasks.NAME] tables or as --train, not as both")
        tasks = self.tasks
        if self.train is not None:
            require_choice("kind", self.kind or lone_kind, KINDS)
            task = TaskSettings(train=self.train, valid=self.valid, test=self.test)
            tasks = {self.kind or lone_kind: task}
        if not tasks:
            raise LmbucketError(
                "there is nothing to train on; give --train DOCUMENTS, or --config with "
                "[tasks.NAME] tables (docs/pretraining.md)"
            )
        for name, task in tasks.items():
            if (task.kind or name) not in KINDS:
                raise unknown_choice(f"kind in [tasks.{name}]:", task.kind or name, KINDS)
        return {name: replace(task, kind=task.kind or name) for name, task in tasks.items()}
