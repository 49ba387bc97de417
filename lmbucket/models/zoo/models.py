"""Zoo models with their weights: fresh, from GluonNLP's store, or from local files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.backend import gluonnlp, mx, parse_contexts
from lmbucket.corpus.vocabulary import Vocabulary
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.manifests import read_manifest
from lmbucket.models.folder import ContextRule, Model
from lmbucket.models.zoo.catalog import ZOO, architecture, zoo_block, zoo_config, zoo_entry
from lmbucket.models.zoo.params import Arrays, infer_settings, load_gluonnlp, read_params
from lmbucket.models.zoo.store import fetch_vocabulary, fetch_weights, pretrained_datasets
from lmbucket.models.zoo.tokenizers import tokenizer_for

EXPORT_VERSION = 1
_HEAD_WIDTH = 64  # in every BERT of the zoo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Description:
    """What an export says of itself in FILE.export.json, since arrays cannot say it."""

    kind: str
    config: dict[str, Any]
    context: ContextRule
    details: dict[str, Any]  # what the format's own loader needs


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def get_model(
    name: str,
    vocab: Any = None,
    *,
    dataset_name: str | None = None,
    pretrained: bool | None = None,
    ctx: Any = None,
    seed: int = 0,
    **overrides: Any,
) -> tuple[mx.gluon.Block, Any]:
    """A zoo model that is ready to run, and its vocabulary.

    With `vocab` (ours, GluonNLP's, a dict of ids or a file) the weights are drawn from `seed`.
    Without one, the vocabulary is `dataset_name`'s, and so are the weights unless `pretrained`
    is False. `overrides` change the architecture, under our names or GluonNLP's.
    """
    contexts = parse_contexts(ctx)
    overrides.pop("hparam_allow_override", None)  # always allowed here
    if vocab is not None and (pretrained or dataset_name):
        raise LmbucketError("a dataset brings its own vocabulary; leave out vocab or the dataset")
    zoo_config(name, 1, **overrides)  # a mistake should not wait for a download
    if vocab is None and pretrained is not False:
        model = pretrained_model(name, dataset_name, contexts, **overrides)
        return model.block, model.tokenizer.vocabulary
    if vocab is None:
        vocab = fetch_vocabulary(_dataset(name, dataset_name))
    if isinstance(vocab, str | Path):
        vocab = Vocabulary.load(vocab)
    size = max(vocab.values(), default=-1) + 1 if isinstance(vocab, Mapping) else len(vocab)
    block = zoo_block(name, size, **overrides)
    block.initialize_weights(seed, contexts)
    return block, vocab


def zoo_listing() -> list[dict[str, Any]]:
    """Each model's name, kind, main settings and pretrained datasets, the default one first."""
    listing = []
    for name, entry in ZOO.items():
        config = msgspec.to_builtins(zoo_config(name, 1))
        listing.append(
            {
                "name": name,
                "kind": entry.kind,
                "layers": config["layers"],
                "embed": config.get("embed", config.get("units")),
                "hidden": config["hidden"],
                "datasets": sorted(pretrained_datasets(name), key=lambda d: d != entry.dataset),
            }
        )
    return listing


def _dataset(name: str, dataset: str | None) -> str:
    dataset = dataset or zoo_entry(name).dataset
    if dataset not in pretrained_datasets(name):
        raise unknown_choice(f"dataset for {name}:", dataset, pretrained_datasets(name))
    return dataset


def pretrained_model(
    name: str, dataset: str | None, contexts: Sequence[mx.Context], **overrides: Any
) -> Model:
    dataset = _dataset(name, dataset)
    vocabulary, params = fetch_vocabulary(dataset), fetch_weights(name, dataset)
    model = _from_files(params, vocabulary, name, contexts, overrides)
    # GluonNLP trained its recurrent models on one continuous stream.
    return Model(model.block, model.tokenizer, "sentence" if ZOO[name].kind == "bert" else "stream")


def local_model(
    params: Path, vocabulary: Path | None, name: str | None, contexts: Sequence[mx.Context]
) -> Model:
    """From a file of GluonNLP's parameters. `name` supplies what the shapes do not show."""
    if vocabulary is None and params.is_file():
        near = [
            beside(params, ".tokenizer"),
            beside(params, ".vocab"),
            params.with_suffix(".vocab"),
        ]
        vocabulary = next((path for path in near if path.exists()), None)
        if vocabulary is None:
            raise LmbucketError(
                f"{params} has no vocabulary beside it; put one at {near[-1]}, or name the model "
                f"as {params}:VOCABULARY"
            )
    return _from_files(params, vocabulary or params, name, contexts, {})


def _from_files(
    params: Path,
    vocabulary: Path,
    name: str | None,
    contexts: Sequence[mx.Context],
    overrides: Mapping[str, Any],
) -> Model:
    arrays: Arrays = read_params(params)
    if name and not any("." in key for key in arrays):
        arrays = _read_legacy(params, name, len(Vocabulary.load(vocabulary)))
    kind, settings = infer_settings(arrays, params)
    context: ContextRule = "sentence"
    if (place := beside(params, ".export.json")).is_file():
        description = read_manifest(place, "export", EXPORT_VERSION, Description)
        settings, context = description.config | settings, description.context
    elif name is None and kind == "bert":
        settings["heads"] = max(1, settings["units"] // _HEAD_WIDTH)
        log.warning("%s does not say how many attention heads it has; taking %d", params,
                    settings["heads"])  # fmt: skip
    if name and ZOO[name].kind != kind:
        raise LmbucketError(f"{params} holds a model of kind {kind}, not {name}; check the name")
    if name:
        config = zoo_config(name, **{**settings, **overrides})
    else:
        config = msgspec.convert(settings, architecture(kind).Config)
    tokenizer = tokenizer_for(vocabulary, kind == "bert")
    size = len(tokenizer.vocabulary)
    if size > config.vocab_size or (size < config.vocab_size and kind != "bert"):
        raise LmbucketError(
            f"{vocabulary} has {size:,} tokens and {params} has {config.vocab_size:,}; give the "
            "vocabulary that the model was trained with"
        )
    if kind != "bert" and tokenizer.vocabulary.eos_id is None:
        raise LmbucketError(f"{vocabulary} has no end-of-sentence token; give the model's own")
    block = architecture(kind)(config)
    load_gluonnlp(block, arrays, params, contexts)
    return Model(block, tokenizer, context)


def _read_legacy(params: Path, name: str, vocab_size: int) -> Arrays:
    """Files from the old `save_params` use names that only GluonNLP's own class knows."""
    theirs, _ = gluonnlp().model.get_model(name, vocab=range(vocab_size), pretrained=False)
    try:
        theirs.load_parameters(str(params))
    except (AssertionError, ValueError) as error:
        raise LmbucketError(f"{params} does not fit {name} with this vocabulary") from error
    return {key: p.data().asnumpy() for key, p in theirs._collect_params_with_prefix().items()}
