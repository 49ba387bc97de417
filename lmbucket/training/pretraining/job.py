"""From the settings of `pretrain` to a job: the network, the mix of tasks and their losses."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.mixing.mix import mix_streams, table_weights
from lmbucket.errors import LmbucketError, log
from lmbucket.models.architecture import choose_precision
from lmbucket.models.folder import Model
from lmbucket.models.registry import find_preset
from lmbucket.models.weights import weights_of
from lmbucket.training.job import Job
from lmbucket.training.memory import require_room
from lmbucket.training.network import first_weights, fresh_config, resumed_config, trained_model
from lmbucket.training.pretraining.data import PretrainData
from lmbucket.training.pretraining.heads import with_fed_heads, with_task_heads
from lmbucket.training.pretraining.settings import DEFAULT_MODEL, PretrainSettings, TaskSettings
from lmbucket.training.run import run_training
from lmbucket.training.state.earlier import resumed_tokenizer

DEFAULT_LENGTH = 128


def _fresh(settings: PretrainSettings) -> tuple[Any, Any]:
    """A model of the zoo keeps its positions; any other gets as many as a row can have."""
    name = settings.model or DEFAULT_MODEL
    length = settings.max_length or DEFAULT_LENGTH
    architecture, config = fresh_config(settings, name)
    if find_preset(name)[1].dataset or "max_length" in settings.network:
        length = max(length, config.max_length)
    return architecture, replace(config, max_length=length, trained_heads=(), classifiers=None)


def _tasks(settings: PretrainSettings, heads: tuple[str, ...]) -> dict[str, TaskSettings]:
    tasks = settings.named_tasks("next_sentence" if "next_sentence" in heads else "masked_words")
    for name, task in tasks.items():
        if task.kind not in heads:
            raise LmbucketError(
                f"this model has no {task.kind} head; give task {name!r} a kind among {heads}"
            )
    return tasks


def pretraining_job(settings: PretrainSettings, contexts: list[mx.Context]) -> Job:
    start = trained_model(settings) if settings.init else None
    architecture, config = (type(start.block), start.block.config) if start else _fresh(settings)
    if (settings.max_length or 0) > config.max_length:
        raise LmbucketError(
            f"max_length is {settings.max_length}, and {settings.init} has {config.max_length} "
            "positions; lower it"
        )
    tasks = _tasks(settings, config.offered_kinds)
    tokenizer = start.tokenizer if start else resumed_tokenizer(settings)
    length = settings.max_length or min(DEFAULT_LENGTH, config.max_length)
    data = PretrainData(settings, tasks, tokenizer, length, config.separators or 1)
    first_config = config
    config = with_task_heads(
        architecture, config, resumed_config(settings, architecture), tasks, data
    )
    heads = config.all_classifiers
    train, valid, test = (data.streams(split, heads) for split in ("train", "valid", "test"))
    stream = mix_streams(train, settings, *table_weights(tasks), seed=settings.seed)

    unigrams = data.unigram_losses()
    summaries = {name: task_stream.summary() for name, task_stream in train.items()}
    vocab_size = len(data.tokenizer.vocabulary)
    config = with_fed_heads(config, first_config, tasks, stream.shares)
    if start:
        network = cast(Any, start.block).with_config(config, settings.seed)
    else:
        network = architecture(replace(config, vocab_size=vocab_size))
    batch_tokens = max(summary["tokens"] / summary["batches"] for summary in summaries.values())
    require_room(settings, network, contexts, batch_tokens)
    if start:
        weights_of(network).place(contexts)
    else:
        network.initialize_weights(settings.seed, contexts)
        if unigrams:  # or the first thousand steps would go on learning how common each word is
            network.decoder.bias.set_data(mx.nd.array(-np.mean(list(unigrams.values()), axis=0)))

    for name, summary in summaries.items():
        line = "{rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {padding_share:.1%} padding"
        log.info("%s: %s", name, line.format(**summary))
    precision = choose_precision(settings.precision, network, contexts, settings.kernels)
    return Job(
        task=network.task(settings.kernels, precision, unigrams),
        model=Model(network, data.tokenizer),
        stream=stream,
        valid=valid,
        test=test,
        data=summaries,
        facts={"precision": precision, **data.reports(start is not None)},
        first_weights=first_weights(settings, start),
    )


def run(settings: PretrainSettings) -> dict[str, Any]:
    return run_training(settings, partial(pretraining_job, settings))
