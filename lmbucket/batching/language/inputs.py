"""Further sequences of ids that go with each sentence, checked against the sentences."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_choice


@dataclass(frozen=True)
class Inputs:
    """The further inputs, by name.

    An `aligned` input has an id for each token; a `separate` one has its own length.

    Which is which is the caller's word, and never read off the data: in a small held-out set the
    lengths may agree by chance, and its batches must hold the same arrays as the training set's.
    """

    names: list[str]  # of both kinds, in the caller's order
    aligned: dict[str, Store]
    separate: dict[str, Store]

    @property
    def fingerprint(self) -> dict[str, Any]:
        if not self.names:
            return {}
        stores = self.aligned | self.separate
        return {
            "inputs": {name: stores[name].fingerprint["text"] for name in self.names},
            "input_order": self.names,
            "aligned": list(self.aligned),
        }


def read_inputs(inputs: Any, aligned: Iterable[str] | None, sentences: Store) -> Inputs:
    """Checks the arguments `inputs` and `aligned` of `from_sentences`, and stores the inputs."""
    inputs = {} if inputs is None else inputs
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise LmbucketError('inputs must be a dict of names, such as {"hypothesis": sentences}')
    aligned = () if aligned is None else aligned
    if isinstance(aligned, str) or not np.iterable(aligned):
        raise LmbucketError(f'aligned must be a list of names such as ["types"], not {aligned!r}')
    aligned_names = list(aligned)
    if aligned_names and not inputs:
        raise LmbucketError("aligned names some of the inputs, and there are none; leave it out")
    for name in aligned_names:
        require_choice("input in aligned", name, inputs)
    checked = Inputs(list(inputs), {}, {})
    for name, sequences in inputs.items():
        store = _stored(name, sequences, len(sentences))
        if name in aligned_names:
            _require_lengths(name, store.lengths, sentences.lengths)
            checked.aligned[name] = store
        else:
            checked.separate[name] = store
    return checked


def _stored(name: str, sequences: Any, sentences: int) -> Store:
    if not np.iterable(sequences):
        raise LmbucketError(f"inputs[{name!r}] is {sequences!r}; give a list for each sentence")
    try:
        store = Store.from_sentences(sequences)
    except LmbucketError as error:
        raise LmbucketError(f"inputs[{name!r}]: {error}") from None
    if len(store) != sentences:
        raise LmbucketError(
            f"there are {sentences:,} sentences and {len(store):,} entries in inputs[{name!r}]; "
            "give each sentence one"
        )
    return store


def _require_lengths(name: str, given: np.ndarray, wanted: np.ndarray) -> None:
    if (given != wanted).any():
        first = int((given != wanted).argmax())
        raise LmbucketError(
            f"sentence {first + 1:,} has {wanted[first]:,} tokens and {given[first]:,} ids in "
            f"inputs[{name!r}]; give it one for each token, or leave {name!r} out of aligned"
        )
