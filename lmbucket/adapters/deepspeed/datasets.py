"""The datasets of DeepSpeed's BERT example, as Gluon Datasets of NDArrays padded to one length."""

import logging
import zlib
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.adapters.deepspeed.batch_types import BatchType, PretrainDataType, TokenInstance
from lmbucket.adapters.deepspeed.partitions import (
    get_random_partition,
    pretraining_partition,
    read_documents,
    read_pairs,
)
from lmbucket.attributes import FixedAttributes, constructor_remedies
from lmbucket.backend import mx, parse_contexts
from lmbucket.batching.pairs.documents import DocumentRows, Pairing
from lmbucket.batching.pairs.framing import (
    Ids,
    frame_rows,
    room_for_pair,
    to_ids,
    truncate_input_sequence,
)
from lmbucket.batching.pairs.labelled_pairs import LabelledPairs
from lmbucket.batching.pairs.masking import NO_LABEL, TokenMasker
from lmbucket.errors import LmbucketError, require_integer, unknown_choice
from lmbucket.iterators.arrays import to_served
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization.special_tokens import SpecialTokens, token_ids
from lmbucket.tokenization.tokenizer import TextOptions

Item = tuple[mx.nd.NDArray, ...]
# The item being made. Its masks are keyed on it, and a subclass's methods do not pass it on.
_ROW: ContextVar[int | None] = ContextVar("row", default=None)
_MASKER_SETTINGS = {
    "masked_lm_prob": "probability",
    "max_predictions_per_seq": "max_predictions",
    "seed": "seed",
}


class _FramedDataset(FixedAttributes, mx.gluon.data.Dataset):
    """Items start with the batch type, of shape (1,), and the ids, attention mask and segments."""

    batch_type: BatchType
    _fixed: ClassVar = constructor_remedies("tokenizer")

    def __init__(self, tokenizer: Any, max_seq_len: int, ctx: Any) -> None:
        self.tokenizer = tokenizer
        self.max_seq_len = max_seq_len
        self.ctx = parse_contexts(ctx)[0]
        self._special = SpecialTokens.of(tokenizer, ("cls", "sep"))

    def _frame(self, pair: tuple[Ids, Ids | None]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the pair's padded ids, its attention mask and its segments."""
        needed = sum(len(side) + 1 for side in pair if side is not None) + 1
        if needed > self.max_seq_len:
            raise LmbucketError(
                f"a pair has {needed} tokens, and max_seq_len was set to {self.max_seq_len}; "
                "pass the length to the constructor, which cuts the pairs"
            )
        row = frame_rows([pair], self.max_seq_len, self._special)
        mask = (np.arange(self.max_seq_len) < row["lengths"][0]).astype(np.int32)
        return row["inputs"][0], mask, row["segments"][0]

    def _item(self, *arrays: np.ndarray) -> Item:
        kind = np.array([self.batch_type], np.int32)
        return tuple(to_served(array, self.ctx) for array in (kind, *arrays))

    def _log_size(self, logger: Any, path: str | Path) -> None:
        (logger or logging.getLogger(__name__)).info(f"read {len(self):,} pairs from {path}")


class QAFinetuningDataset(_FramedDataset):
    """One file of query, passage and label. An item ends with its float label, of shape (1,)."""

    batch_type = BatchType.QP_BATCH
    fp16 = False

    def __init__(
        self,
        tokenizer: Any,
        file_path: str | Path,
        logger: Any,
        max_seq_len: int,
        *,
        ctx: Any = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(tokenizer, max_seq_len, ctx)
        fields = self.batch_type == BatchType.RANKING_BATCH
        rows = read_pairs(Path(file_path), encoding)
        share = require_integer("max_seq_len", max_seq_len) // 2
        self._pairs = LabelledPairs(rows, tokenizer, max_seq_len, fields=fields, query_share=share)
        self._log_size(logger, file_path)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Item:
        row = range(len(self))[index]
        label = self._pairs.labels[row : row + 1].astype("float16" if self.fp16 else "float32")
        return self._item(*self._frame(self._pairs[row]), label)


class QADataset(QAFinetuningDataset):
    """Partition `index` of a folder of such files."""

    def __init__(
        self,
        tokenizer: Any,
        folder: str | Path,
        logger: Any,
        max_seq_len: int,
        index: int,
        **options: Any,
    ) -> None:
        path = get_random_partition(folder, index)
        super().__init__(tokenizer, path, logger, max_seq_len, **options)


class RankingDataset(QADataset):
    """As QADataset, with one [SEP] between the fields that `<sep>` divides a passage into."""

    batch_type = BatchType.RANKING_BATCH

    def __init__(
        self,
        tokenizer: Any,
        folder: str | Path,
        logger: Any,
        max_seq_len: int,
        index: int,
        fp16: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, folder, logger, max_seq_len, index, **options)
        self.fp16 = fp16


class PreTrainingDataset(_FramedDataset):
    """Masked sentence pairs. An item ends with is_next (0 where B follows A) and the labels.

    `index` picks the partition and is the first epoch; `set_epoch` draws fresh pairs and masks.
    Validation data keeps the same ones in every epoch. Every item is made by
    `create_training_instance`, which calls `create_masked_lm_predictions`.
    """

    batch_type = BatchType.PRETRAIN_BATCH
    _fixed: ClassVar = constructor_remedies(vocab_words="another tokenizer")

    def __init__(
        self,
        tokenizer: Any,
        folder: str | Path,
        logger: Any,
        max_seq_length: int,
        index: int,
        data_type: PretrainDataType = PretrainDataType.NUMPY,
        max_predictions_per_seq: int = 20,
        *,
        seed: int = 0,
        ctx: Any = None,
        pairing: Pairing = "next",
        side_sentences: int = 1,
        encoding: str | None = None,
        **masking: Any,
    ) -> None:
        super().__init__(tokenizer, max_seq_length, ctx)
        if pairing == "none":
            raise unknown_choice("pairing", pairing, ("next", "order"))
        self.data_type = data_type
        self.seed = seed
        self._masker = TokenMasker.from_tokenizer(
            tokenizer, max_predictions=max_predictions_per_seq, seed=seed, **masking
        )
        self.masked_lm_prob = self._masker.probability
        self.max_predictions_per_seq = max_predictions_per_seq
        self.__dict__["vocab_words"] = list(token_ids(tokenizer))
        self._words = {number: word for word, number in token_ids(tokenizer).items()}
        path = pretraining_partition(Path(folder), require_integer("index", index, 0))
        documents = read_documents(path, tokenizer, TextOptions(encoding=encoding))
        self._documents = DocumentRows(documents, max_seq_length, pairing, side_sentences)
        self.set_epoch(index)
        self._log_size(logger, path)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data_type" and value not in list(PretrainDataType):
            raise unknown_choice("data_type", value, PretrainDataType.__members__)
        if name in _MASKER_SETTINGS and "_masker" in vars(self):
            try:
                setattr(self._masker, _MASKER_SETTINGS[name], value)
            except LmbucketError as error:
                raise LmbucketError(f"{name}: {error}") from None
        super().__setattr__(name, value)
        if name in ("seed", "data_type") and "_rows" in vars(self):
            self._draw()

    @property
    def max_seq_length(self) -> int:
        return self.max_seq_len

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        self.max_seq_len = length

    def set_epoch(self, epoch: int) -> None:
        self._requested_epoch = require_integer("epoch", epoch, 0)
        self._draw()

    def _draw(self) -> None:
        self._epoch = 0 if self.data_type == PretrainDataType.VALIDATION else self._requested_epoch
        self._rows = self._documents.draw(keyed_generator(self.seed, "pairs", self._epoch))

    def __len__(self) -> int:
        return len(self._documents)

    def _to_tokens(self, ids: Any) -> list[str]:
        # A vocabulary file that repeats a line has an id without a token.
        mask = self._words[self._masker.mask_id]
        return [self._words.get(number, mask) for number in np.asarray(ids).tolist()]

    def __getitem__(self, index: int) -> Item:
        row = range(len(self))[index]
        a, b = self._rows[row]
        is_next = int(np.asarray(self._rows.labels)[row])
        before = _ROW.set(row)
        try:
            return self.create_training_instance(
                TokenInstance(self._to_tokens(a), self._to_tokens(b), is_next)
            )
        finally:
            _ROW.reset(before)

    def create_training_instance(self, instance: Any) -> Item:
        """Returns an item from anything whose `get_values()` gives tokens A, B and `is_next`."""
        if not hasattr(instance, "get_values"):
            raise LmbucketError(
                f"the instance {instance!r:.60} has no get_values(); give it one that returns "
                "tokens A, tokens B and is_next"
            )
        *sides, is_next = instance.get_values()
        a, b = (to_ids(side, self.tokenizer) for side in sides)
        room = room_for_pair(self.max_seq_len)
        if len(a) + len(b) > room:
            truncate_input_sequence(a, b, room, seed=self.seed)
        ids, mask, segments = self._frame((a, b))
        labels = np.full_like(ids, NO_LABEL)
        length = mask.sum()
        tokens, targets = self.create_masked_lm_predictions(self._to_tokens(ids[:length]))
        if not len(tokens) == len(targets) == length:
            raise LmbucketError(
                f"create_masked_lm_predictions gave {len(tokens)} tokens and {len(targets)} labels "
                f"for {length} tokens; return one of each for every token"
            )
        ids[:length] = to_ids(tokens, self.tokenizer)
        labels[:length] = targets
        return self._item(ids, mask, segments, np.array([is_next], np.int32), labels)

    def create_masked_lm_predictions(self, tokens: Sequence[str]) -> tuple[list[str], list[int]]:
        """Returns the masked tokens and their labels: the id where one is predicted, and else -1.

        The masks follow from the seed, the epoch and the item's index, or outside an item its ids.
        """
        ids = np.array([to_ids(tokens, self.tokenizer)], np.int32)
        row = _ROW.get()
        step = zlib.crc32(ids.tobytes()) if row is None else row
        (masked,), (labels,) = self._masker.mask(ids, step=step, epoch=self._epoch)
        words = list(tokens)
        changed = np.flatnonzero(masked != ids[0])
        for position, word in zip(changed, self._to_tokens(masked[changed]), strict=True):
            words[position] = word
        return words, labels.tolist()
