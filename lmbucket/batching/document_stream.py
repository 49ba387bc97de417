"""Batches for masked words and next-sentence prediction."""

from typing import Any

import numpy as np

from lmbucket.batching.batch import Batch
from lmbucket.batching.document_rows import DocumentRows, DrawnRows, Pairing
from lmbucket.batching.masking import TokenMasker
from lmbucket.batching.pair_stream import PairStream
from lmbucket.batching.special_tokens import SpecialTokens
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.randomness import keyed_generator


class DocumentPairStream(PairStream):
    """Pairs that are drawn afresh each epoch from a store's documents; see `DocumentRows`.

    "pair_labels" is 0 where B follows A. A `masker` adds "masked_positions", "masked_labels" and
    "masked_weights", in the form that GluonNLP's BERT takes.
    """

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
        self.store, self.masker, self._side_sentences = store, masker, side_sentences
        self._documents = DocumentRows(store, max_length, pairing, side_sentences)
        self.head = "" if pairing == "none" else "next_sentence"

    def __len__(self) -> int:
        return -(-len(self._documents) // self.batch_size)

    def _rows(self, epoch: int) -> DrawnRows:
        return self._documents.draw(keyed_generator(self.seed, "pairs", epoch))

    def _targets(self, rows: Any, batch: Batch, epoch: int, number: int) -> dict[str, np.ndarray]:
        if self.masker is None:
            return {}
        # Padding stands in as the mask, which is special even where the padding id is not.
        real = np.arange(batch.bucket_key) < batch["lengths"][:, None]
        ids = np.where(real, batch["inputs"], self.masker.mask_id)
        masked, *targets = self.masker.mask_with_positions(ids, step=number, epoch=epoch)
        names = ("masked_positions", "masked_labels", "masked_weights")
        inputs = np.where(real, masked, batch["inputs"])
        return {"inputs": inputs, **dict(zip(names, targets, strict=True))}

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            **super().fingerprint,
            "corpus": self.store.fingerprint,
            "pairing": self._documents.pairing,
            "side_sentences": self._side_sentences,
            "masking": self.masker and self.masker.fingerprint,
        }

    def summary(self) -> dict[str, Any]:
        counts = {"sentences": len(self.store), "documents": len(self.store.documents) - 1}
        return {**counts, "unpaired": self._documents.unpaired, **super().summary()}
