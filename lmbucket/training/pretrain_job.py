"""From the settings of `pretrain` to a job: the network, the mix of tasks and their losses."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.mix import mix_streams, table_weights
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.bert.network import HEADS, BertConfig, BertNetwork
from lmbucket.models.bert.task import BertTask
from lmbucket.models.folder import Model
from lmbucket.models.sources import open_model
from lmbucket.models.zoo.catalog import ZOO, zoo_config
from lmbucket.training.job import Job
from lmbucket.training.pretrain_data import PretrainData
from lmbucket.training.pretrain_settings import SIZES, PretrainSettings, TaskSettings
from lmbucket.training.run import run_training

DEFAULT_UNITS, DEFAULT_LENGTH = 128, 128

log = logging.getLogger(__name__)


def _fresh_config(settings: PretrainSettings) -> BertConfig:
    """The architecture, before the size of the vocabulary is known."""
    given = {name: getattr(settings, name) for name in (*SIZES, "dropout")}
    sizes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    length = settings.max_length or DEFAULT_LENGTH
    if settings.model is None:
        units = settings.units or DEFAULT_UNITS
        heads = 1 if units % 32 else units // 32
        sizes = {"layers": 2, "units": units, "hidden": 4 * units, "heads": heads, **sizes}
        return BertConfig(vocab_size=1, max_length=length, trained_heads=(), **sizes)
    names = [name for name, entry in ZOO.items() if entry.kind == "bert"]
    if settings.model not in names:
        raise unknown_choice("model", settings.model, names)
    config = zoo_config(settings.model, 1, **sizes)
    return replace(config, max_length=max(config.max_length, length), trained_heads=())


def _trained_model(name: str, settings: PretrainSettings, contexts: list[mx.Context]) -> Model:
    model = open_model(name, contexts)
    if not isinstance(model.block, BertNetwork):
        raise LmbucketError(f"{name} is not a BERT model; train it with `lmbucket train --init`")
    config = model.block.config
    if (settings.max_length or 0) > config.max_length:
        raise LmbucketError(
            f"max_length is {settings.max_length}, and {name} has {config.max_length} positions; "
            "lower it"
        )
    return model.with_dropout(settings.dropout, contexts)


def _tasks(settings: PretrainSettings, config: BertConfig) -> dict[str, TaskSettings]:
    tasks = settings.named_tasks("masked_words" if config.roberta else "next_sentence")
    for name, task in tasks.items():
        if config.roberta and task.kind == "next_sentence":
            raise LmbucketError(
                f'RoBERTa has no next-sentence head; give task {name!r} the kind "masked_words"'
            )
    return tasks


def pretraining_job(settings: PretrainSettings, contexts: list[mx.Context]) -> Job:
    start = _trained_model(settings.init, settings, contexts) if settings.init else None
    config = start.block.config if start else _fresh_config(settings)
    tasks = _tasks(settings, config)
    data = PretrainData(settings, tasks, start.tokenizer if start else None)
    length = settings.max_length or min(DEFAULT_LENGTH, config.max_length)
    train, valid, test = (data.streams(split, length) for split in ("train", "valid", "test"))
    stream = mix_streams(train, settings, *table_weights(tasks), seed=settings.seed)

    unigrams = data.unigram_losses()
    if start:
        network = start.block
    else:
        network = BertNetwork(replace(config, vocab_size=len(data.tokenizer.vocabulary)))
        network.initialize_weights(settings.seed, contexts)
        if unigrams:  # or the first thousand steps would go on learning how common each word is
            network.decoder.bias.set_data(mx.nd.array(-np.mean(list(unigrams.values()), axis=0)))
    fed = {head for name, task in tasks.items() if stream.shares[name] for head in task.heads}
    heads = tuple(head for head in HEADS if head in fed or head in config.trained_heads)
    network.config = replace(network.config, trained_heads=heads)

    summaries = {name: own.summary() for name, own in train.items()}
    for name, summary in summaries.items():
        line = "{rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {padding_share:.1%} padding"
        log.info("%s: %s", name, line.format(**summary))
    task = BertTask(network, tuned=settings.kernels, unigrams=unigrams)
    return Job(task, Model(network, data.tokenizer), stream, valid, test, summaries)


def run(settings: PretrainSettings) -> dict[str, Any]:
    settings.named_tasks()  # complain about missing data before anything else
    return run_training(settings, partial(pretraining_job, settings))
