"""The prompts of generation, checked and encoded as they arrive."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from more_itertools import chunked

from lmbucket.errors import LmbucketError, log
from lmbucket.models.scorer import Scorer
from lmbucket.tokenization.tokenizer import Tokenizer

_PROMPTS_AT_A_TIME = 64


@dataclass(frozen=True)
class Prompt:
    number: int  # its place among the prompts, from 0
    shown: str  # what each text begins with: as typed, unknown words and capitals included
    shown_ids: list[int]  # the ids that `shown` stands for
    ids: list[int]  # what the model reads


def encoded_prompts(scorer: Scorer, texts: Iterable[str]) -> Iterator[Prompt]:
    tokenizer = scorer.tokenizer
    has_warned = False
    for chunk in chunked(enumerate(texts), _PROMPTS_AT_A_TIME):
        id_lists = tokenizer.encode_batch([text for _, text in chunk])
        for (number, text), ids in zip(chunk, id_lists, strict=True):
            prompt = _prompt(tokenizer, number, text, ids)
            if scorer.window and len(prompt.ids) >= scorer.window and not has_warned:
                has_warned = True
                log.warning(
                    "prompt %d has %d tokens and the model sees %d at most, so its start is out "
                    "of sight",
                    number + 1,
                    len(prompt.ids),
                    scorer.window,
                )
            yield prompt


def _prompt(tokenizer: Tokenizer, number: int, text: str, ids: list[int]) -> Prompt:
    if not ids and not tokenizer.vocabulary.opens:
        raise LmbucketError(
            f"prompt {number + 1} is empty, and this model was never trained to predict a first "
            "word; give every text a prompt"
        )
    # Encoding drops a last space, which tells a model of characters that the word is over.
    space = tokenizer.vocab.get(" ") if tokenizer.unit == "char" else None
    read = [*ids, space] if space is not None and ids and text[-1].isspace() else ids
    return Prompt(number, text if tokenizer.rules.verbatim else text.rstrip(), ids, read)
