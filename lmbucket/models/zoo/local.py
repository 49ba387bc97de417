"""A model from a .params file. What its arrays cannot show is stated, or it is refused."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError
from lmbucket.files.ndarrays import read_ndarrays
from lmbucket.models import registry
from lmbucket.models.architecture import Architecture
from lmbucket.models.folder import Model
from lmbucket.models.forms.gluonnlp import GluonNlpForm
from lmbucket.models.settings import Settings
from lmbucket.models.weights import Arrays
from lmbucket.models.zoo.exports import HEADS, TOKENIZER, VOCABULARY, beside, checked_description
from lmbucket.tokenization.tokenizer import SUBWORD_FILE, Tokenizer, load_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary


def local_model(
    params: Path,
    vocabulary: Path | None,
    contexts: Sequence[mx.Context],
    name: str | None,
    given: Settings,
) -> Model:
    """Opens GluonNLP's parameters, or a checkpoint of one of MXNet's examples. A preset's `name`,
    or the `given` settings, supply what the arrays do not show."""
    description = checked_description(params)
    arrays = read_ndarrays(params)
    vocabulary = vocabulary or _vocabulary_beside(params)
    is_zoo_name = name is not None and registry.find_preset(name)[1].dataset is not None
    if not is_zoo_name:
        model = _checkpoint_model(arrays, params, vocabulary, name, contexts)
        if model and given:
            raise LmbucketError(
                f"{params} is a checkpoint, which takes a cell's name alone; leave out "
                f"{min(given)}="
            )
        if model:
            return model
    if name and is_zoo_name and not any("." in key for key in arrays):
        arrays = _read_legacy(params, name, len(Vocabulary.load(vocabulary)))
    if description and HEADS in description.checksums_by_ending:
        arrays |= read_ndarrays(beside(params, HEADS))
    architecture, form, shown = recognise(arrays, params, name)
    given = registry.config_settings(architecture, given, str(params))
    if name and not is_zoo_name:  # such as rnn_relu, which names a cell and no sizes
        preset = registry.find_preset(name)[1].settings
        given = {setting: preset[setting] for setting in form.unsure if setting in preset}
        name = None
    recorded = description.config if description else {}
    certain = recorded | {
        setting: shown[setting] for setting in shown if setting not in form.unsure
    }
    for setting, value in given.items():
        if certain.get(setting, value) != value:
            raise LmbucketError(
                f"{params} has {setting}={certain[setting]}, not {value}; give its path alone"
            )
    config = config_of(architecture, shown, certain | given, name, params)
    tokenizer = _tokenizer(form, params, vocabulary, is_export=description is not None)
    block = filled_block(architecture(config), arrays, params, tokenizer, vocabulary, contexts)
    return Model(block, tokenizer, description.context if description else "sentence")


def _checkpoint_model(
    arrays: Arrays, params: Path, vocabulary: Path, name: str | None, contexts: Sequence[mx.Context]
) -> Model | None:
    for architecture in registry.architectures():
        opened = architecture.from_checkpoint(arrays, params, vocabulary, name, contexts)
        if opened:
            return Model(*opened)
    return None


def recognise(
    arrays: Arrays, place: Path, name: str | None
) -> tuple[type[Architecture], GluonNlpForm, dict[str, Any]]:
    """Returns the architecture, its form, and the settings that the arrays show."""
    for architecture in registry.architectures():
        form = architecture.gluonnlp
        if form is None:
            continue
        with suppress(LookupError, ZeroDivisionError, TypeError):
            shown = form.settings(arrays)
            if name and registry.find_preset(name)[0] is not architecture:
                raise LmbucketError(
                    f"{place} holds a model of kind {architecture.kind}, not {name}; check the name"
                )
            return architecture, form, shown
    raise LmbucketError(
        f"{place} does not hold a whole model of GluonNLP's zoo, as save_parameters writes it, "
        "nor one of MXNet's language-model examples; check the file"
    )


def config_of(
    architecture: type[Architecture],
    shown: Settings,
    stated: Settings,
    zoo_name: str | None,
    place: Path,
) -> Any:
    """What is stated comes before what the arrays show, and that before a zoo model's settings."""
    assert architecture.gluonnlp is not None
    settled = architecture.gluonnlp.settle(shown, stated, zoo_name, place)
    settings = {**shown, **stated, **settled}
    if zoo_name:
        return registry.preset_config(zoo_name, **settings)
    return registry.make_config(architecture, settings, place)


def filled_block(
    block: Architecture,
    arrays: Arrays,
    params: Path,
    tokenizer: Tokenizer,
    vocabulary: Path,
    contexts: Sequence[mx.Context],
) -> Architecture:
    """Returns the block with its weights, or refuses a tokenizer that does not fit them."""
    assert block.gluonnlp is not None
    size, rows = len(tokenizer.vocabulary), block.config.vocab_size
    if size > rows or (size < rows and not block.gluonnlp.has_spare_rows):
        raise LmbucketError(
            f"{vocabulary} has {size:,} tokens and {params} has {rows:,}; give the vocabulary that "
            "the model was trained with"
        )
    block.gluonnlp.load(block, arrays, params, contexts)
    return block


def _vocabulary_beside(params: Path) -> Path:
    places = [beside(params, TOKENIZER), beside(params, VOCABULARY), params.with_suffix(VOCABULARY)]
    for place in places:
        if place.exists():
            return place
    raise LmbucketError(
        f"{params} has no vocabulary beside it; put one at {places[-1]}, or name the model as "
        f"{params}:VOCABULARY"
    )


def _tokenizer(form: GluonNlpForm, params: Path, vocabulary: Path, *, is_export: bool) -> Tokenizer:
    """A list of tokens does not say how text is split, so an export's tokenizer comes first."""
    is_whole = vocabulary.is_dir() or vocabulary.name.endswith(SUBWORD_FILE)
    folder = beside(params, TOKENIZER)
    if vocabulary != folder and folder.is_dir():
        exported = load_tokenizer(folder)
        named = load_tokenizer(vocabulary).vocabulary if is_whole else Vocabulary.load(vocabulary)
        tokens = exported.vocabulary.tokens
        if named.tokens[: len(tokens)] == tokens:  # reading one may add special tokens at its end
            return exported
        if is_export:
            raise LmbucketError(
                f"{vocabulary} differs from the vocabulary that {params} was exported with; name "
                "the model without it"
            )
    if is_whole:
        return load_tokenizer(vocabulary)
    tokenizer = form.tokenizer(vocabulary)
    if tokenizer.unit == "word" and " " in tokenizer.vocab and tokenizer.vocabulary.eos != " ":
        raise LmbucketError(
            f"{vocabulary} holds a space, so it may list characters and not words; name the model "
            f"as {params}:FOLDER, with the folder that holds its tokenizer"
        )
    return tokenizer


def _read_legacy(params: Path, name: str, vocab_size: int) -> dict[str, Any]:
    """Files from the old `save_params` use names that only GluonNLP's own class knows."""
    theirs, _ = gluonnlp().model.get_model(name, vocab=range(vocab_size), pretrained=False)
    try:
        theirs.load_parameters(str(params))
    except (AssertionError, ValueError) as error:
        raise LmbucketError(f"{params} does not fit {name} with this vocabulary") from error
    parameters = theirs._collect_params_with_prefix()
    return {name: parameter.data().asnumpy() for name, parameter in parameters.items()}
