"""What `from_sentences` takes beside the sentences, and the stream and arrays that serve it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.batching.language.inputs import Inputs, read_inputs
from lmbucket.batching.language.labelled import LabelledStream
from lmbucket.batching.language.labels import read_labels
from lmbucket.batching.language.paired import MultiInputStream, PairedStream
from lmbucket.batching.language.sentences import BucketOptions, SentenceStream
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log


@dataclass(frozen=True)
class Companions:
    """The keywords of `BucketSentenceIter.from_sentences` that decide what a batch holds."""

    labels: Any = None
    label_width: int | None = None
    targets: Iterable[Sequence[int]] | None = None
    target_name: str | None = None
    inputs: Mapping[str, Iterable[Sequence[int]]] | None = None
    aligned: Iterable[str] | None = None
    with_lengths: bool = False

    def __post_init__(self) -> None:
        if self.targets is not None and self.labels is not None:
            raise LmbucketError("targets bring their own labels; give labels or targets, not both")
        if self.targets is not None and self.inputs is not None:
            raise LmbucketError("inputs go with labels, not with targets; leave out one of the two")
        if self.target_name is not None and self.targets is None:
            raise LmbucketError("target_name names the targets, and there are none; leave it out")
        if self.label_width is not None and (self.labels is None or self.labels is False):
            raise LmbucketError("label_width counts each sentence's labels; give labels too")
        if self.with_lengths and self.are_absent:
            raise LmbucketError(
                "with_lengths goes with labels, targets or inputs; use batch.lengths"
            )

    @property
    def are_absent(self) -> bool:
        """Whether the batches are a plain language model's."""
        return self.labels is None and self.targets is None and self.inputs is None

    def checked_inputs(self, store: Store) -> Inputs:
        inputs = read_inputs(self.inputs, self.aligned, store)
        if self.with_lengths and self.aligned is None:
            for name, ids in inputs.separate.items():
                if np.array_equal(ids.lengths, store.lengths):
                    log.warning(
                        "inputs[%r] is as long as every sentence, and is served with lengths of "
                        "its own. Pass aligned=[%r] if it has an id for each token, or else "
                        "aligned=[]",
                        name,
                        name,
                    )
        return inputs

    def stream(
        self,
        store: Store,
        inputs: Inputs,
        bucketing: BucketOptions,
        buckets: Iterable[Any],
        **order: Any,
    ) -> SentenceStream | PairedStream | MultiInputStream:
        """Returns the stream that serves these keywords.

        A stream of several widths reads `buckets`; the others have theirs in `bucketing`.
        """
        if self.are_absent:
            return SentenceStream(store, bucketing, **order)
        if self.targets is not None:
            targets = Store.from_sentences(self.targets)
            return PairedStream(store, bucketing, targets, buckets, **order)
        labels = read_labels(self.labels, self.label_width, store.lengths)
        if inputs.separate:
            return MultiInputStream(store, bucketing, labels, inputs, buckets, **order)
        return LabelledStream(store, bucketing, labels, inputs, **order)

    def arrays(self, data_name: str, inputs: Inputs) -> list[tuple[str, str]]:
        """Returns the arrays that follow the data, as (served name, name in the stream)."""
        ids = []
        lengths = [(f"{data_name}_length", "input_lengths")]
        if self.targets is not None:
            name = "target" if self.target_name is None else self.target_name
            ids.append((name, "targets"))
            lengths.append((f"{name}_length", "target_lengths"))
        for name in inputs.names:
            if name in inputs.aligned:
                ids.append((name, f"aligned/{name}"))
            else:
                ids.append((name, f"inputs/{name}"))
                lengths.append((f"{name}_length", f"input_lengths/{name}"))
        return ids + lengths if self.with_lengths else ids


def largest_further_id(stream: Any, inputs: Inputs) -> int:
    """Returns the largest id in the stream's targets and further inputs, or 0 if it has none."""
    stores = [*inputs.aligned.values(), *inputs.separate.values()]
    if isinstance(stream, PairedStream):
        stores.append(stream.targets)
    return max((int(store.tokens.max(initial=0)) for store in stores), default=0)
