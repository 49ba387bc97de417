"""From text to stores: in a folder to keep, or in temporary files for one run."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

from lmbucket.corpus.sentence_blocks import Sentences
from lmbucket.corpus.store import ARRAYS, Store
from lmbucket.corpus.store_folder import store_folder
from lmbucket.corpus.token_ids import WordNumbers, encoded_blocks, write_arrays
from lmbucket.corpus.word_cache import Block
from lmbucket.errors import LmbucketError, log, refuse_settings, unknown_choice
from lmbucket.text.sources import data_files, is_store
from lmbucket.tokenization.learning import learn_subwords
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, EOS, SPECIALS
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import (
    SUBWORD_KINDS,
    TEXT_RULES,
    TextOptions,
    Tokenizer,
    open_tokenizer,
    subword_tokenizer,
)
from lmbucket.tokenization.vocabulary import Vocabulary

KINDS = ("word", "char", *SUBWORD_KINDS)
_DEFAULTS = TextOptions()
_WORD_RULES = ("lowercase", "split_punctuation")  # without which ids stand for other words

Source = str | Path


def _named_tokenizer(options: TextOptions) -> Tokenizer | None:
    """Returns the tokenizer that the options point to, or None if it is to be learnt."""
    if options.tokenizer not in KINDS:
        if not Path(options.tokenizer).exists():
            raise unknown_choice("tokenizer", options.tokenizer, [*KINDS, "the path of a file"])
        tokenizer = open_tokenizer(Path(options.tokenizer), options.rules)
    elif options.vocab is None:
        return None
    elif Path(options.vocab).is_dir():
        tokenizer = Tokenizer.load(options.vocab)
    else:
        vocabulary = Vocabulary.load(options.vocab, options.encoding)
        characters = options.tokenizer == "char"
        space = [" "] if characters and " " not in vocabulary.ids else []  # a list cannot show it
        unk = vocabulary.unk
        eos = vocabulary.eos or EOS
        pad = vocabulary.pad
        vocabulary = Vocabulary(vocabulary.tokens + space, unk=unk, eos=eos, pad=pad)
        tokenizer = Tokenizer(vocabulary, characters=characters)
    fits = len(tokenizer.vocabulary) <= (options.max_vocab or 0)
    unused = ["min_count"] if fits else ["min_count", "max_vocab"]
    refuse_settings(options, unused, "a vocabulary that is given cannot be cut down")
    return tokenizer.with_rules(options.rules)


def _new_rules(options: TextOptions) -> TextRules:
    if not any(getattr(options, name) for name in TEXT_RULES if name != "language"):
        refuse_settings(
            options, ["language"], "no --split-sentences or --lowercase uses a language"
        )
    if options.tokenizer != "byte-bpe":
        return options.rules
    # It splits punctuation from words anyway, and added spaces would not come out again.
    return replace(options.rules, verbatim=True, whole_texts=True, split_punctuation=False)


def _rules_in_use(rules: TextRules, options: TextOptions, bert_specials: bool) -> TextRules:
    if bert_specials:  # whose pairs are made of a document's lines
        rules = replace(rules, whole_texts=False, text_unit="line")
    if options.unit not in (None, "line") and not rules.reads_whole:
        raise LmbucketError(
            f"--unit {options.unit} would change nothing, since here every line break ends a "
            "sentence. Line breaks are kept by GPT-2, and by a new model with --tokenizer "
            "byte-bpe, without --split-sentences or --join-lines"
        )
    return replace(rules, text_unit=options.unit or rules.text_unit)


def _learn(
    counts: Mapping[str, int], options: TextOptions, rules: TextRules, bert_specials: bool
) -> Tokenizer:
    kind = options.tokenizer
    size = options.max_vocab
    min_count = options.min_count
    if kind in SUBWORD_KINDS:
        document = learn_subwords(kind, counts, size, min_count, options.lowercase)
        return subword_tokenizer(document, f"the {kind} tokenizer", rules)
    specials = BERT_SPECIALS if bert_specials else SPECIALS
    vocabulary = Vocabulary.from_counts(counts, size, min_count, specials)
    return Tokenizer(vocabulary, rules, characters=kind == "char")


def _encode(
    corpora: Sequence[Sequence[Source]],
    options: TextOptions,
    tokenizer: Tokenizer | None,
    scratch: Callable[[], IO[bytes]],
    bert_specials: bool = False,
    without: Collection[Path] = (),
) -> tuple[Tokenizer, list[tuple[Iterable[Block], Sentences]]]:
    """Returns the tokenizer, and for each corpus its blocks of ids and its `Sentences`.

    Text is read once, since it may come from a pipe.
    """
    for inputs in corpora:
        for source in inputs:
            data_files(source)  # a wrong path fails now, not after hours of reading the others
    tokenizer = tokenizer or _named_tokenizer(options)
    rules = tokenizer.rules if tokenizer else _new_rules(options)
    rules = _rules_in_use(rules, options, bert_specials)
    texts = [Sentences(inputs, options, rules, without) for inputs in corpora]
    if tokenizer:
        tokenizer = tokenizer.changed(**asdict(rules))
        return tokenizer, [(encoded_blocks(text, tokenizer), text) for text in texts]
    split = {"char": rules.characters, "byte-bpe": rules.spaced_words}.get(options.tokenizer)
    words = WordNumbers(rules, split)
    spools = [(words.spool(text, scratch()), text) for text in texts]
    tokenizer = _learn(words.counts(), options, rules, bert_specials)
    translate = words.translator(tokenizer)
    return tokenizer, [(map(partial(translate, text), blocks), text) for blocks, text in spools]


def prepare(
    inputs: Source | Sequence[Source], out: Source, options: TextOptions = _DEFAULTS
) -> Store:
    """Tokenizes files, folders or "-" into the store `out`, which appears whole or not at all."""
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not inputs:
        raise LmbucketError("there is no input to prepare; name a file, a folder or -")
    with store_folder(Path(out)) as folder, ExitStack() as stack:
        tokenizer, [(blocks, text)] = _encode(
            [inputs], options, None, lambda: stack.enter_context(TemporaryFile(dir=folder))
        )
        files = {name: stack.enter_context((folder / f"{name}.bin").open("w+b")) for name in ARRAYS}
        contents = write_arrays(blocks, text, tokenizer, files)
        os.fsync(files["tokens"].fileno())  # the slow part, while an earlier store still stands
        tokenizer.save(folder)
        contents.save(folder)
        return Store.from_files(files, contents, tokenizer)


def _shared_tokenizer(
    stores: Mapping[str, Store], options: TextOptions, given: Tokenizer | None, resumes: bool
) -> Tokenizer | None:
    tokenizer = given or _named_tokenizer(options)
    for name, store in stores.items():
        if store.tokenizer is None:
            continue
        if tokenizer is None:
            tokenizer = store.tokenizer
            tokenizer.require_agreement(options, f"the prepared store {name}")
            if options.min_count > 1:  # it may be the store's own, which is not recorded
                log.warning("%s is prepared already, so --min-count does not change it", name)
        rules = store.tokenizer.rules
        if options.unit != rules.text_unit:
            refuse_settings(options, ["unit"], f"{name} was prepared by the {rules.text_unit}")
        differences = ["vocabulary"] if store.tokenizer.vocabulary != tokenizer.vocabulary else []
        for rule in () if resumes else _WORD_RULES:
            if getattr(rules, rule) != getattr(tokenizer.rules, rule):
                differences.append(f"setting of --{rule.replace('_', '-')}")
        if differences:
            raise LmbucketError(
                f"the store {name} was made with another {differences[0]}; give its text instead, "
                "or prepare it again with --vocab set to the model folder or the training store "
                "(for a hub's model, with --tokenizer set to its tokenizer.json)"
            )
    return tokenizer


def _is_within(path: Path, others: Collection[Path]) -> bool:
    return path.exists() and any(path.resolve().is_relative_to(other.resolve()) for other in others)


def load_corpora(
    sources: Sequence[Source | Store],
    options: TextOptions = _DEFAULTS,
    tokenizer: Tokenizer | None = None,
    *,
    bert_specials: bool = False,
    held_out: Iterable[Source | None] = (),
    resumes: bool = False,
) -> list[Store]:
    """Returns a store for each source, be it prepared or text, all with the same vocabulary.

    Without `tokenizer`, that of the prepared stores is used, or else one is built from all the
    sources. Text goes into unnamed temporary files, which vanish with the process. What is
    `held_out` is left out of the sources that are folders. A run that `resumes` keeps the stores
    that it began with, whatever their rules.
    """
    without = [Path(path) for path in held_out if path is not None and Path(path).exists()]
    stores: dict[int, Store] = {}
    raw: dict[int, Source] = {}
    for at, source in enumerate(sources):
        if isinstance(source, Store):
            stores[at] = source
        elif is_store(source):
            stores[at] = Store.open(source)
        else:
            raw[at] = source
            if _is_within(Path(source), without):
                log.warning(
                    "warning: %s is trained on and also held out, which flatters it", source
                )
    named = {str(sources[at]): store for at, store in stores.items()}
    tokenizer = _shared_tokenizer(named, options, tokenizer, resumes)
    if raw:
        encoded = _temporary_stores(list(raw.values()), options, tokenizer, bert_specials, without)
        stores.update(zip(raw, encoded, strict=True))
    return [stores[at] for at in range(len(sources))]


def _temporary_stores(
    sources: Sequence[Source],
    options: TextOptions,
    given: Tokenizer | None,
    bert_specials: bool,
    without: Collection[Path],
) -> list[Store]:
    stores = []
    try:
        with ExitStack() as stack:

            def scratch() -> IO[bytes]:
                return stack.enter_context(TemporaryFile())

            corpora = [[source] for source in sources]
            tokenizer, encoded = _encode(corpora, options, given, scratch, bert_specials, without)
            for blocks, text in encoded:
                files = {name: scratch() for name in ARRAYS}
                contents = write_arrays(blocks, text, tokenizer, files)
                stores.append(Store.from_files(files, contents, tokenizer))
    except OSError as error:
        if error.filename:
            raise
        raise LmbucketError(
            f"cannot keep the encoded text in {gettempdir()}: {error.strerror}; free some space, "
            "set TMPDIR to another folder, or use `lmbucket prepare`"
        ) from error
    return stores
