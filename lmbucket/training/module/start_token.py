"""A pretrained decoder must get its texts after its own start token."""

from typing import Any

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.language_iter import LanguageIter
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.scorer import start_id_of


def require_start_token(block: mx.gluon.Block, *iterators: Any) -> None:
    """Refuses an iterator that puts another token before each text."""
    start_id = start_id_of(block.config) if isinstance(block, LanguageBlock) else None
    for iterator in iterators:
        if start_id is None or not isinstance(iterator, LanguageIter):
            continue
        opener = iterator.stream.delimiters.opener
        if opener not in (None, start_id):
            raise LmbucketError(
                f"this model reads a text after token {start_id}, and the iterator puts {opener} "
                "there; give from_corpus the loaded model's own tokenizer, as tokenizer="
            )
