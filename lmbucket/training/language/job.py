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
from lmbucket.models.weights import weights_of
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
    paths = {name: getattr(corpus, split) for name, corpus in corpora.items()}
    sources = {name: path for name, path in paths.items() if path}
    if not sources:
        return {}
    held_out = settings.held_out(corpora.values()) if split == "train" else []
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


def _log_summary(name: str, summary: Mapping[str, Any], vocab_size: int) -> None:
    line = (
        "{sentences:,} sentences ({split:,} split, {dropped:,} dropped), {tokens:,} tokens, "
        "{padding_share:.1%} padding"
    )
    log.info("%s: %s, vocabulary %s", name, line.format(**summary), f"{vocab_size:,}")


def _one_stream(streams: Mapping[str, Stream[Batch]], settings: TrainSettings) -> Stream[Batch]:
    """Returns the corpora's mix, or the one corpus with the epochs that the settings ask for."""
    if settings.corpora:
        weights = table_weights(settings.corpora)
        return mix_streams(streams, settings, *weights, seed=settings.seed)
    (stream,) = streams.values()
    steps = settings.steps_per_epoch
    if steps and steps != len(stream):
        return StreamOf(stream.batch_at, lambda: steps, **stream.fingerprint, steps_per_epoch=steps)
    return stream


def language_job(settings: TrainSettings, contexts: list[mx.Context]) -> Job:
    corpora = settings.named_corpora()
    # The model comes first, so that a mistake in it need not wait for the text.
    start = trained_model(settings) if settings.init else None
    architecture: Any
    if start:
        architecture, config = type(start.block), start.block.config
    else:
        architecture, config = fresh_config(settings, settings.model)
    rule = settings.in_context(start.context if start else "sentence")

    given_tokenizer = start.tokenizer if start else resumed_tokenizer(settings)
    train = _load(corpora, "train", settings, given_tokenizer)
    tokenizer = next(iter(train.values())).tokenizer
    assert tokenizer is not None
    vocabulary = tokenizer.vocabulary
    valid = _load(corpora, "valid", settings, tokenizer)
    test = _load(corpora, "test", settings, tokenizer)
    texts = text_reports(corpora, {"train": train, "valid": valid, "test": test}, start is not None)

    # Rows must fit a model whose positions are fixed. Any other gets the positions of its rows.
    length_setting = architecture.length_setting
    has_fixed_positions = length_setting and (
        start or length_setting in settings.network or find_preset(settings.model)[1].dataset
    )
    batching = settings
    if has_fixed_positions:
        batching = settings.within(getattr(config, length_setting), rule)
    start_id = start_id_of(config)
    streams = {
        name: _training_stream(store, batching, rule, number, start_id)
        for number, (name, store) in enumerate(train.items())
    }
    if length_setting and not has_fixed_positions:
        config = replace(config, **{length_setting: max(map(_longest_row, streams.values()))})

    block = start.block if start else architecture(replace(config, vocab_size=len(vocabulary)))
    batch_tokens = max(stream.summary()["tokens"] / len(stream) for stream in streams.values())
    require_room(settings, block, contexts, batch_tokens)
    counts = _label_counts(train, block.config.vocab_size, vocabulary.eos_id)
    if start:
        weights_of(block).place(contexts)
    else:
        block.initialize_weights(settings.seed, contexts)
        block.start_from_unigrams(np.log((counts + 1) / (counts + 1).sum()))
    model = Model(block, tokenizer, rule)
    precision = choose_precision(settings.precision, block, contexts, settings.kernels)
    sampler = CandidateSampler(counts, settings.samples) if settings.samples else None

    data = {name: {**train[name].counts, **streams[name].summary()} for name in train}
    for name, summary in data.items():
        _log_summary(name, summary, len(vocabulary))
    return Job(
        task=LanguageTask(block, settings.kernels, precision, sampler),
        model=model,
        stream=_one_stream(streams, settings),
        valid={name: held_out_stream(valid[name], rule, start_id=start_id) for name in valid},
        test={name: held_out_stream(test[name], rule, start_id=start_id) for name in test},
        data=data,
        samples=partial(_samples, model, contexts[0]),
        facts={"context": rule, "precision": precision, **texts},
        objective={"samples": settings.samples},
        first_weights=first_weights(settings, start),
        rate_factor=block.rate_factor(start is not None),
    )


def run(settings: TrainSettings) -> dict[str, Any]:
    result = run_training(settings, partial(language_job, settings))
    if not result:  # a worker other than the first
        return result
    for split in ("valid", "test"):
        tokens = sum(metrics["tokens"] for metrics in result[split].values())
        nll = sum(metrics["nll"] for metrics in result[split].values())
        result[f"{split}_tokens"] = tokens or None
        result[f"{split}_perplexity"] = perplexity(nll, tokens)
    return result
