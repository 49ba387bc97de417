"""Zoo models with their weights: fresh, from GluonNLP's store, or from local files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.backend import gluonnlp, mx, parse_contexts
from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.files.manifests import read_manifest
from lmbucket.models import registry
from lmbucket.models.architecture import Architecture, Preset
from lmbucket.models.folder import Model
from lmbucket.models.hub.loading import hub_tokenizer, load_hf
from lmbucket.models.weights import Arrays, named_parameters
from lmbucket.models.zoo.params import GluonNlpForm, read_params
from lmbucket.models.zoo.store import fetch_vocabulary, fetch_weights, pretrained_datasets
from lmbucket.numpy_mode import follow_mode, in_classic_mode
from lmbucket.tokenization.tokenizer import load_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

EXPORT_VERSION = 1


@dataclass(frozen=True)
class Description:
    """What an export says of itself in FILE.export.json, since arrays cannot say it."""

    kind: str
    config: dict[str, Any]
    context: ContextRule
    details: dict[str, Any]  # what the format's own loader needs
    checksums: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each of its files


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def zoo() -> dict[str, Preset]:
    return {name: preset for name, _, preset in registry.presets() if preset.dataset}


@in_classic_mode
def get_model(
    name: str,
    vocab: Any = None,
    *,
    dataset_name: str | None = None,
    pretrained: bool | None = None,
    ctx: Any = None,
    seed: int = 0,
    **overrides: Any,
) -> tuple[Architecture, Any]:
    """A zoo model that is ready to run, and its vocabulary.

    With `vocab` (ours, GluonNLP's, a dict of ids or a file) the weights are drawn from `seed`.
    Without one, the vocabulary is `dataset_name`'s, and so are the weights unless `pretrained`
    is False. `overrides` change the architecture, under our names or GluonNLP's.
    """
    contexts = parse_contexts(ctx)
    overrides.pop("hparam_allow_override", None)  # always allowed here
    if vocab is not None and (pretrained or dataset_name):
        raise LmbucketError("a dataset brings its own vocabulary; leave out vocab or the dataset")
    registry.preset_config(name, 1, **overrides)  # a mistake should not wait for a download
    if vocab is None and pretrained is not False:
        model = pretrained_model(name, dataset_name, contexts, **overrides)
        block, vocab = model.block, model.tokenizer.vocabulary
    else:
        vocab = _vocabulary(name, vocab, dataset_name)
        size = max(vocab.values(), default=-1) + 1 if isinstance(vocab, Mapping) else len(vocab)
        block = registry.preset_block(name, size, **overrides)
        block.initialize_weights(seed, contexts)
    follow_mode(named_parameters(block).values())
    return block, vocab


def _vocabulary(name: str, vocab: Any, dataset_name: str | None) -> Any:
    if vocab is None:
        dataset, hub = _dataset(name, dataset_name), zoo()[name].hub
        return hub_tokenizer(hub).vocabulary if hub else fetch_vocabulary(dataset)
    return Vocabulary.load(vocab) if isinstance(vocab, str | Path) else vocab


def zoo_listing() -> list[dict[str, Any]]:
    """Each model's name, kind, main settings and pretrained datasets, the default one first."""
    listing = []
    for name, entry in zoo().items():
        architecture = registry.find_preset(name)[0]
        config = msgspec.to_builtins(registry.preset_config(name, 1))
        sizes = {n: config[architecture.synonyms.get(n, n)] for n in ("layers", "embed", "hidden")}
        datasets = sorted(_datasets(name), key=lambda each: each != entry.dataset)
        listing.append({"name": name, "kind": architecture.kind, **sizes, "datasets": datasets})
    return listing


def _datasets(name: str) -> list[str]:
    return [str(zoo()[name].dataset)] if zoo()[name].hub else pretrained_datasets(name)


def _dataset(name: str, dataset: str | None) -> str:
    require_choice("zoo model", name, zoo())
    dataset = dataset or str(zoo()[name].dataset)
    require_choice(f"dataset for {name}:", dataset, _datasets(name))
    return dataset


def pretrained_model(
    name: str, dataset: str | None, contexts: Sequence[mx.Context], **overrides: Any
) -> Model:
    dataset = _dataset(name, dataset)
    if hub := zoo()[name].hub:
        own = registry.own_settings(registry.find_preset(name)[0], overrides, name)
        return load_hf(f"hf:{hub}", contexts, own)
    vocabulary, params = fetch_vocabulary(dataset), fetch_weights(name, dataset)
    model = _from_files(params, vocabulary, name, contexts, overrides)
    assert model.block.gluonnlp is not None
    return replace(model, context=model.block.gluonnlp.context)


def local_model(
    params: Path, vocabulary: Path | None, name: str | None, contexts: Sequence[mx.Context]
) -> Model:
    """From GluonNLP's parameters or a checkpoint. `name` supplies what the shapes do not show."""
    if vocabulary is None and params.is_file():
        near = [
            *(beside(params, e) for e in (".tokenizer", ".vocab")),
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
    for each in registry.architectures() if name not in zoo() else ():
        if found := each.from_checkpoint(arrays, params, vocabulary, name, contexts):
            return Model(*found)
    if name is not None:
        require_choice("zoo model", name, zoo())
    if name and not any("." in key for key in arrays):
        arrays = _read_legacy(params, name, len(Vocabulary.load(vocabulary)))
    architecture, form, settings = _recognise(arrays, params)
    context: ContextRule = "sentence"
    if (place := beside(params, ".export.json")).is_file():
        description = read_manifest(place, "export", EXPORT_VERSION, Description)
        sure = {n: value for n, value in settings.items() if n not in form.unsure}
        settings, context = settings | description.config | sure, description.context
    elif name is None:
        settings |= form.guesses(settings, params)
    if name is None:
        config = registry.make_config(architecture, settings, params)
    elif registry.find_preset(name)[0] is architecture:
        config = registry.preset_config(name, **{**settings, **overrides})
    else:
        raise LmbucketError(
            f"{params} holds a model of kind {architecture.kind}, not {name}; check the name"
        )
    is_whole = vocabulary.is_dir() or vocabulary.name.endswith("tokenizer.json")
    tokenizer = load_tokenizer(vocabulary) if is_whole else form.tokenizer(vocabulary)
    size = len(tokenizer.vocabulary)
    if size > config.vocab_size or (size < config.vocab_size and not form.has_spare_rows):
        raise LmbucketError(
            f"{vocabulary} has {size:,} tokens and {params} has {config.vocab_size:,}; give the "
            "vocabulary that the model was trained with"
        )
    block = architecture(config)
    form.load(block, arrays, params, contexts)
    return Model(block, tokenizer, context)


def _recognise(arrays: Arrays, place: Path) -> tuple[type[Architecture], GluonNlpForm, dict]:
    for each in registry.architectures():
        with suppress(LookupError, ZeroDivisionError, TypeError):
            if each.gluonnlp:
                return each, each.gluonnlp, each.gluonnlp.settings(arrays)
    raise LmbucketError(
        f"{place} does not hold a whole model of GluonNLP's zoo, as save_parameters writes it, "
        "nor one of MXNet's language-model examples; check the file"
    )


def _read_legacy(params: Path, name: str, vocab_size: int) -> Arrays:
    """Files from the old `save_params` use names that only GluonNLP's own class knows."""
    theirs, _ = gluonnlp().model.get_model(name, vocab=range(vocab_size), pretrained=False)
    try:
        theirs.load_parameters(str(params))
    except (AssertionError, ValueError) as error:
        raise LmbucketError(f"{params} does not fit {name} with this vocabulary") from error
    return {key: p.data().asnumpy() for key, p in theirs._collect_params_with_prefix().items()}
