"""Batches for masked words and next sentence, drawn from documents: passages, or pairs of them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from lmbucket.attributes import constructor_remedies
from lmbucket.batching.pairs.framing import FRAME, Ids, room_for_pair, trimmed_lengths
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.batching.pairs.pair_stream import PairStream
from lmbucket.batching.stream import Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log, require_choice, require_integer
from lmbucket.randomness import count_heads, keyed_generator
from lmbucket.rounding import ceil_div
from lmbucket.tokenization.special_tokens import SpecialTokens

Pairing = Literal["next", "order", "none"]
_NEAR = 32  # in a lone document, a negative is at least this many passages away


class Documents(NamedTuple):
    """A store's three arrays, for text that another toolkit's tokenizer has encoded."""

    tokens: np.ndarray
    offsets: np.ndarray
    documents: np.ndarray


@dataclass(frozen=True)
class DrawnRows:
    """One epoch's rows as runs of `tokens`. A label is 0 where B follows A, and 1 where not."""

    tokens: np.ndarray
    starts: np.ndarray  # (rows, sides)
    sizes: np.ndarray  # (rows, sides)
    labels: np.ndarray | None = None
    truncated: int = 0

    @property
    def lengths(self) -> np.ndarray:
        frame = FRAME - 1 if self.labels is None else FRAME  # a lone passage has one [SEP]
        return self.sizes.sum(axis=1) + frame

    def __getitem__(self, row: int) -> tuple[Ids, Ids | None]:
        runs = zip(self.starts[row].tolist(), self.sizes[row].tolist(), strict=True)
        sides = [self.tokens[start : start + size] for start, size in runs]
        if len(sides) == 1:
            return sides[0], None
        return sides[0], sides[1]


class DocumentRows:
    """A store's documents, cut into passages of `side_sentences` sentences.

    With "next", each passage is followed by its neighbour or, half of the time, by a passage of
    another document. With "order", the two neighbours are swapped half of the time. With "none",
    each passage is a row, or several if it is long. Every draw has the same number of rows.
    """

    def __init__(
        self,
        store: Store | Documents,
        max_length: int,
        pairing: Pairing = "next",
        side_sentences: int = 1,
    ) -> None:
        require_choice("pairing", pairing, get_args(Pairing))
        self._tokens = store.tokens
        self.pairing = pairing
        self._room = room_for_pair(max_length, "the maximum length")
        if pairing == "none":
            self._room += 1  # a lone passage has one [SEP]
        document = np.repeat(np.arange(len(store.documents) - 1), np.diff(store.documents))
        within = np.arange(len(document)) - store.documents[document]
        first = np.flatnonzero(within % require_integer("side_sentences", side_sentences) == 0)
        sizes = np.diff(store.offsets[np.append(first, len(document))])
        first = first[sizes > 0]
        self._sizes = sizes[sizes > 0]
        self._starts = store.offsets[first]
        self._document = document[first]
        if not len(first):
            raise LmbucketError("there are no sentences to mask; check that the text is not empty")
        if pairing == "none":
            self._split_long_passages()
        else:
            self._anchors = np.flatnonzero(self._document[:-1] == self._document[1:])
            self._check_pairs()

    def _split_long_passages(self) -> None:
        pieces = ceil_div(self._sizes, self._room)
        piece_numbers = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
        skipped = self._room * piece_numbers
        self._starts = np.repeat(self._starts, pieces) + skipped
        self._sizes = np.minimum(np.repeat(self._sizes, pieces) - skipped, self._room)

    def _check_pairs(self) -> None:
        lone = self.pairing == "next" and self._document[0] == self._document[-1]
        if not len(self._anchors) or (lone and len(self._sizes) < 3):
            raise LmbucketError(
                "the text is too short for sentence pairs: it needs a document of two passages or "
                "more, and another to draw from. Put a sentence on each line, and a blank line "
                "only between documents"
            )
        if lone:
            log.warning(
                "the text is one document, so negative pairs come from distant places in it; "
                "a blank line between documents would mark them"
            )

    def __len__(self) -> int:
        return len(self._sizes if self.pairing == "none" else self._anchors)

    @property
    def unpaired(self) -> int:
        """The number of passages that are a whole document, and so serve only as negatives."""
        return 0 if self.pairing == "none" else int((np.bincount(self._document) == 1).sum())

    def draw(self, generator: np.random.Generator) -> DrawnRows:
        if self.pairing == "none":
            return DrawnRows(self._tokens, self._starts[:, None], self._sizes[:, None])
        sides = np.column_stack([self._anchors, self._anchors + 1])
        negative = generator.random(len(sides)) < 0.5
        if self.pairing == "order":
            sides[negative] = sides[negative, ::-1]
        else:
            sides[negative, 1] = self._elsewhere(self._anchors[negative], generator)
        whole = self._sizes[sides]
        kept = np.column_stack(trimmed_lengths(whole[:, 0], whole[:, 1], self._room))
        starts = self._starts[sides] + count_heads(generator, whole - kept)
        truncated = int((kept < whole).any(axis=1).sum())
        return DrawnRows(self._tokens, starts, kept, negative.astype(np.int32), truncated)

    def _elsewhere(self, anchors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Draws for each anchor a passage outside its document, or far off in a lone one."""
        total = len(self._sizes)
        if self._document[0] == self._document[-1]:
            near = min(_NEAR, (total - 3) // 2)
            low, high = np.maximum(anchors - near, 0), np.minimum(anchors + 2 + near, total)
        else:
            document = self._document[anchors]
            low, high = (
                self._document.searchsorted(document),
                self._document.searchsorted(document, "right"),
            )
        drawn = generator.integers(total - (high - low))
        return np.where(drawn < low, drawn, drawn + high - low)


class DocumentPairStream(PairStream):
    """Pairs that are drawn afresh each epoch from a store's documents; see `DocumentRows`.

    "pair_labels" is 0 where B follows A. A `masker` adds "masked_positions", "masked_labels" and
    "masked_weights", in the form that GluonNLP's BERT takes.
    """

    _fixed: ClassVar = constructor_remedies("store", "max_length")

    def __init__(
        self,
        store: Store,
        masker: TokenMasker | None = None,
        *,
        pairing: Pairing = "next",
        side_sentences: int = 1,
        batch_size: int = 32,
        max_length: int = 128,
        length_step: int = 4,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        special = SpecialTokens.of(store.tokenizer, ("cls", "sep"))
        super().__init__(special, batch_size, max_length, length_step, seed, shuffle)
        if masker is not None and masker.time_major:
            raise LmbucketError("streams are batch-major; give the layout to the iterator instead")
        self.store = store
        self.masker = masker
        self._side_sentences = side_sentences
        self._documents = DocumentRows(store, max_length, pairing, side_sentences)
        self.head = "" if pairing == "none" else "next_sentence"

    def __len__(self) -> int:
        return ceil_div(len(self._documents), self.batch_size)

    def _rows(self, epoch: int) -> DrawnRows:
        return self._documents.draw(keyed_generator(self.seed, "pairs", epoch))

    def _targets(self, rows: Any, batch: Batch, epoch: int, number: int) -> dict[str, np.ndarray]:
        if self.masker is None:
            return {}
        # Padding stands in as the mask, which is special even where the padding id is not.
        real = np.arange(batch.bucket_key) < batch["lengths"][:, None]
        ids = np.where(real, batch["inputs"], self.masker.mask_id)
        masked, positions, labels, weights = self.masker.mask_with_positions(
            ids, step=number, epoch=epoch
        )
        return {
            "inputs": np.where(real, masked, batch["inputs"]),
            "masked_positions": positions,
            "masked_labels": labels,
            "masked_weights": weights,
        }

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            **super().fingerprint,
            "corpus": self.store.fingerprint,
            "pairing": self._documents.pairing,
            "side_sentences": self._side_sentences,
            "masking": None if self.masker is None else self.masker.fingerprint,
        }

    def summary(self) -> dict[str, Any]:
        return {
            "sentences": len(self.store),
            "documents": len(self.store.documents) - 1,
            "unpaired": self._documents.unpaired,
            **super().summary(),
        }
