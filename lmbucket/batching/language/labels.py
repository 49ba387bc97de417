"""The labels that a caller gives with the sentences, checked and laid end to end."""

import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmbucket.errors import LmbucketError, require_integer


@dataclass(frozen=True)
class Labels:
    """A row's labels are its next ids, its tokens' `values`, its sentence's, or none."""

    kind: Literal["next", "token", "sentence", "none"]
    values: np.ndarray  # int32 or float32; under a `width`, a row of that many for each sentence
    width: int | None = None

    @property
    def can_be_split(self) -> bool:
        """Whether each piece of a long sentence would have labels to go with it."""
        return self.kind in ("next", "token")

    @property
    def fingerprint(self) -> dict[str, Any]:
        if self.kind in ("next", "none"):
            return {"labels": self.kind}
        checksum = zlib.crc32(self.values.data)
        fields: dict[str, Any] = {"labels": f"{len(self.values)} of checksum {checksum:08x}"}
        if self.width is not None:
            fields["label_width"] = self.width
        return fields


def read_labels(labels: Any, width: int | None, lengths: np.ndarray) -> Labels:
    """Checks `labels` and `label_width` of `from_sentences`, for sentences of these lengths."""
    if labels is None or labels is False:
        if labels is False and not lengths.all():
            raise LmbucketError(
                f"sentence {lengths.argmin() + 1:,} is empty, so there is nothing to predict "
                "from; leave it out"
            )
        return Labels("next" if labels is None else "none", np.zeros(0, np.int32))
    if width is not None:
        width = require_integer("label_width", width)
    entries = _entries(labels, len(lengths))
    by_token = width is None and bool(entries) and entries[0].ndim > 0
    for number, (entry, length) in enumerate(zip(entries, lengths.tolist(), strict=True), 1):
        _require_shape(number, entry.shape, length, width, by_token)
    values = np.array([value for entry in entries for value in entry.ravel().tolist()])
    if values.ndim != 1 or values.dtype.kind not in "biuf" or not (abs(values + 0.0) < 2**31).all():
        raise LmbucketError("labels must be finite numbers below 2^31; give each class a number")
    values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
    if width is not None:
        values = values.reshape(-1, width)
    return Labels("token" if by_token else "sentence", values, width)


def _entries(labels: Any, sentences: int) -> list[np.ndarray]:
    """Returns each sentence's label or labels, as an array."""
    if hasattr(labels, "asnumpy"):
        labels = labels.asnumpy()
    if not np.iterable(labels):
        raise LmbucketError(
            f"labels is {labels!r}; give a list with an entry for each sentence, or False for none"
        )
    entries = [entry.asnumpy() if hasattr(entry, "asnumpy") else entry for entry in labels]
    if len(entries) != sentences:
        raise LmbucketError(
            f"there are {sentences:,} sentences and {len(entries):,} entries in labels; give each "
            "sentence one label, or a list with one for each of its tokens"
        )
    return [np.asarray(entry, object if np.iterable(entry) else None) for entry in entries]


def _require_shape(
    number: int, shape: tuple[int, ...], length: int, width: int | None, by_token: bool
) -> None:
    if by_token:
        fits = shape == (length,)
        wanted = "a label for each token. For k labels a sentence, pass label_width=k"
    elif width is None:
        fits = length > 0 and shape == ()
        wanted = "tokens, and one label"
    else:
        fits = length > 0 and shape == (width,)
        wanted = f"tokens, and a list of {width} labels, as label_width says"
    if not fits:
        raise LmbucketError(
            f"sentence {number:,} has {length:,} tokens and labels of shape {shape}; "
            f"every sentence needs {wanted}"
        )
