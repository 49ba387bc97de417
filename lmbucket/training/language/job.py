"""From the settings of `train` to a job: the data, the model and the task."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.language.held_out import ContextRule, held_out_stream
from lmbucket.batching.language.rows import Delimiters
from lmbucket.batching.language.sentences import SentenceStream
from lmbucket.batching.language.windows import WindowStream
from lmbucket.batching.mixing.mix import mix_streams, table_weights
from lmbucket.batching.stream import Batch, Stream, StreamOf
from lmbucket.corpus.blocks import mapped_blocks
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.corpus.unknown import text_reports
from lmbucket.errors import log
from lmbucket.inference.loaded import LoadedModel
from lmbucket.kernels.candidates import CandidateSampler
from lmbucket.models.architecture import choose_precision
from lmbucket.models.folder import Model
from lmbucket.models.language.scorer import start_id_of
from lmbucket.models.language.task import LanguageTask
from lmbucket.models.perplexity import perplexity
from lmbucket.models.registry import find_preset
from lmbucket.models.weights import place_weights
from lmbucket.randomness import keyed_seed
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.training.job import Job
from lmbucket.training.language.settings import Corpus, TrainSettings
from lmbucket.training.memory import require_room
from lmbucket.training.network import first_weights, fresh_config, trained_model
from lmbucket.training.run import run_training
from lmbucket.training.state.earlier import resumed_tokenizer, resumes

_COUNTED_AT_MOST = 1 << 22


def _load(
    corpora: Mapping[str, Corpus], split: str, settings: TrainSettings, tokenizer: Tokenizer | None
) -> dict[str, Store]:
    sources = {name: path for name, own in corpora.items() if (path := getattr(own, split))}
    held_out = settings.held_out(corpora.values()) if split == "train" else []
    if not sources:
        return {}
    stores = load_corpora(
        list(sources.values()), settings, tokenizer, held_out=held_out, resumes=resumes(settings)
    )
    return dict(zip(sources, stores, strict=True))


def _label_counts(stores: Mapping[str, Store], words: int, eos: int | None) -> np.ndarray:
    counts = np.zeros(words)
    for store in stores.values():
        stride = len(store.tokens) // _COUNTED_AT_MOST + 1  # a sample will do for a large store
        for block in mapped_blocks(store.tokens, stride << 14):
            counts += stride * np.bincount(block[::stride], minlength=words)
        if eos is not None:
            counts[eos] += len(store)
    return counts


def _training_stream(
    store: Store, settings: TrainSettings, rule: ContextRule, number: int, start_id: int | None
) -> SentenceStream | WindowStream:
    delimiters = Delimiters.of(store, start=start_id)
    if rule == "stream":
        return WindowStream(store, settings.batch_size, settings.window, delimiters=delimiters)
    seed = keyed_seed(settings.seed, "corpus", index=number) if number else settings.seed
    return SentenceStream(store, settings, delimiters=delimiters, seed=seed)


def _longest_row(stream: SentenceStream | WindowStream) -> int:
    if isinstance(stream, WindowStream):
        return stream.window
    return min(stream.buckets[-1], int(stream.delimiters.lengths(stream.store).max()))


def _samples(model: Model, ctx: mx.Context) -> list[str]:
    needs_prompt = not model.tokenizer.vocabulary.opens
    return [] if needs_prompt else LoadedModel(model, ctx).generate(count=5, seed=0)


def language_job(settings: TrainSettings, contexts: list[mx.Context]) -> Job:
    corpora = settings.named_corpora()
    start = trained_model(settings) if settings.init else None
    fresh: Any = start or fresh_config(
        settings, settings.model
    )  # a mistake need not await the text
    rule = settings.in_context(start.context if start else "sentence")
    train = _load(
        corpora, "train", settings, start.tokenizer if start else resumed_tokenizer(settings)
    )
    tokenizer = next(iter(train.values())).tokenizer
    assert tokenizer is not None
    valid, test = (_load(corpora, split, settings, tokenizer) for split in ("valid", "test"))
    texts = text_reports(corpora, {"train": train, "valid": valid, "test": test}, start is not None)
    vocabulary = tokenizer.vocabulary
    architecture, config = (type(start.block), start.block.config) if start else fresh
    length = architecture.length_setting
    is_fixed = start or length in settings.network or find_preset(settings.model)[1].dataset
    batching = settings.within(getattr(config, length), rule) if length and is_fixed else settings
    start_id = start_id_of(config)
    streams = {
        name: _training_stream(train[name], batching, rule, n, start_id)
        for n, name in enumerate(train)
    }
    if start:
        block = start.block
    else:
        if length and not is_fixed:  # a position that no row reaches would stay untrained
            config = replace(config, **{length: max(map(_longest_row, streams.values()))})
        block = architecture(replace(config, vocab_size=len(vocabulary)))
    require_room(
        settings,
        block,
        contexts,
        max(own.summary()["tokens"] / len(own) for own in streams.values()),
    )
    if start:
        place_weights(block, contexts)
    else:
        block.initialize_weights(settings.seed, contexts)
    model = Model(block, tokenizer, rule)
    precision = choose_precision(settings.precision, block, contexts, settings.kernels)

    data = {name: {**train[name].counts, **streams[name].summary()} for name in train}
    for name, summary in data.items():
        log.info(
            "%s: %s",
            name,
            "{sentences:,} sentences ({split:,} split, {dropped:,} dropped), {tokens:,} tokens, "
            "{padding_share:.1%} padding, vocabulary {0:,}".format(len(vocabulary), **summary),
        )
    stream: Stream[Batch] = next(iter(streams.values()))
    if settings.corpora:
        stream = mix_streams(streams, settings, *table_weights(corpora), seed=settings.seed)
    elif (steps := settings.steps_per_epoch) and steps != len(stream):
        stream = StreamOf(
            stream.batch_at, lambda: steps, **stream.fingerprint, steps_per_epoch=steps
        )
    counts = _label_counts(train, block.config.vocab_size, vocabulary.eos_id)
    if start is None:  # or the first steps would go on learning how common each word is
        block.decoder.bias.set_data(mx.nd.array(np.log((counts + 1) / (counts + 1).sum())))
    sampler = CandidateSampler(counts, settings.samples) if settings.samples else None
    return Job(
        LanguageTask(block, settings.kernels, precision, sampler),
        model,
        stream,
        {name: held_out_stream(store, rule, start_id=start_id) for name, store in valid.items()},
        {name: held_out_stream(store, rule, start_id=start_id) for name, store in test.items()},
        data,
        partial(_samples, model, contexts[0]),
        {"context": rule, "precision": precision, **texts},
        {"samples": settings.samples},
        first_weights(settings, start),
        block.rate_factor(start is not None),
    )


def run(settings: TrainSettings) -> dict[str, Any]:
    result = run_training(settings, partial(language_job, settings))
    for split in ("valid", "test") if result else ():
        tokens, nll = (sum(own[key] for own in result[split].values()) for key in ("tokens", "nll"))
        result |= {
            f"{split}_tokens": tokens or None,
            f"{split}_perplexity": perplexity(nll, tokens),
        }
    return result
