"""Zoo models with their weights: fresh, or from GluonNLP's store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from lmbucket.backend import mx, parse_contexts
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.files.ndarrays import read_ndarrays
from lmbucket.models import registry
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model
from lmbucket.models.hub.loading import hub_block, hub_tokenizer, load_hf
from lmbucket.models.settings import Preset
from lmbucket.models.weights import named_parameters
from lmbucket.models.zoo.local import config_of, filled_block, recognise
from lmbucket.models.zoo.store import fetch_vocabulary, fetch_weights, pretrained_datasets
from lmbucket.numpy_mode import follow_mode, in_classic_mode
from lmbucket.tokenization.vocabulary import Vocabulary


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
    use_pooler: bool | None = None,
    use_decoder: bool | None = None,
    use_classifier: bool | None = None,
    **overrides: Any,
) -> tuple[Any, Any]:
    """Returns a zoo model or `hf:OWNER/NAME`, ready to run, and its vocabulary.

    With `vocab` (ours, GluonNLP's, a dict of ids or a file) the weights are drawn from `seed`.
    Without one, the vocabulary is `dataset_name`'s, and so are the weights unless `pretrained`
    is False. `overrides` change the architecture, under our names or GluonNLP's.

    With any of the `use_` switches, an encoder comes as GluonNLP's own model with those parts.
    """
    contexts = parse_contexts(ctx)
    overrides.pop("hparam_allow_override", None)  # always allowed here
    switches = {
        "use_pooler": use_pooler,
        "use_decoder": use_decoder,
        "use_classifier": use_classifier,
    }
    parts = {part: is_used for part, is_used in switches.items() if is_used is not None}
    if vocab is not None and (pretrained or dataset_name):
        raise LmbucketError("a dataset brings its own vocabulary; leave out vocab or the dataset")
    is_hub = name.startswith("hf:")
    if is_hub and dataset_name:
        raise LmbucketError(f"{name} has one set of weights; leave out dataset_name")
    if not is_hub:
        registry.preset_config(name, 1, **overrides)  # a mistake should not wait for a download
    if vocab is None and pretrained is not False:
        if is_hub:
            model = load_hf(name, contexts, overrides)
        else:
            model = pretrained_model(name, dataset_name, contexts, **overrides)
        block, vocab = model.block, model.tokenizer.vocabulary
    else:
        block, vocab = _without_weights(name, vocab, dataset_name, overrides)
        block.initialize_weights(seed, contexts)
    follow_mode(named_parameters(block).values())
    return block.gluonnlp_encoder(**parts) if parts else block, vocab


def _without_weights(
    name: str, vocab: Any, dataset_name: str | None, overrides: dict[str, Any]
) -> tuple[Architecture, Any]:
    if name.startswith("hf:") and vocab is None:
        block, tokenizer = hub_block(name, overrides)
        return block, tokenizer.vocabulary
    vocab = _vocabulary(name, vocab, dataset_name)
    size = max(vocab.values(), default=-1) + 1 if isinstance(vocab, Mapping) else len(vocab)
    if name.startswith("hf:"):
        return hub_block(name, overrides | {"vocab_size": size})[0], vocab
    return registry.preset_block(name, size, **overrides), vocab


def _vocabulary(name: str, vocab: Any, dataset_name: str | None) -> Any:
    if vocab is None:
        dataset, hub = _dataset(name, dataset_name), zoo()[name].hub
        return hub_tokenizer(hub).vocabulary if hub else fetch_vocabulary(dataset)
    return Vocabulary.load(vocab) if isinstance(vocab, str | Path) else vocab


def zoo_listing() -> list[dict[str, Any]]:
    """Returns each model's name, kind, sizes and pretrained datasets, the default one first."""
    listing = []
    for name, entry in zoo().items():
        architecture = registry.find_preset(name)[0]
        config = msgspec.to_builtins(registry.preset_config(name, 1))
        sizes = {
            size: config[architecture.synonyms.get(size, size)]
            for size in ("layers", "embed", "hidden")
        }
        datasets = sorted(_datasets(name), key=lambda dataset: dataset != entry.dataset)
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
    stated = registry.config_settings(registry.find_preset(name)[0], overrides, name)
    if hub := zoo()[name].hub:
        return load_hf(f"hf:{hub}", contexts, stated)
    vocabulary, params = fetch_vocabulary(dataset), fetch_weights(name, dataset)
    arrays = read_ndarrays(params)
    architecture, form, shown = recognise(arrays, params, name)
    block = architecture(config_of(architecture, shown, stated, name, params))
    tokenizer = form.tokenizer(vocabulary)
    block = filled_block(block, arrays, params, tokenizer, vocabulary, contexts)
    return Model(block, tokenizer, form.context)
