"""BERT and RoBERTa checkpoints in transformers' form, read without PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from lmbucket.backend import mx
from lmbucket.corpus.tokenizer import Tokenizer, load_tokenizer
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.bert.hub_names import common_spelling, hub_name
from lmbucket.models.bert.network import HEADS, BertConfig, BertNetwork
from lmbucket.models.folder import Model
from lmbucket.models.weights import named_parameters, set_weights

T = TypeVar("T")
_WEIGHTS = "model*.safetensors"
_FILES = ["config.json", _WEIGHTS, "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "approx_gelu", "relu": "relu"}
# Parts that a checkpoint may lack as a whole. They get fresh weights and count as untrained.
_OPTIONAL = {
    "pooler": "bert.pooler.",
    "masked_words": "bert.decoder.",
    "next_sentence": "bert.classifier.",
    "relevance": "relevance.",
    "ranking": "ranking.",
}


@dataclass(frozen=True)
class _Kind:
    model_type: str = "bert"


@dataclass(frozen=True)
class _HubConfig:
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = None
    position_embedding_type: str = "absolute"
    tie_word_embeddings: bool = True
    is_decoder: bool = False


@dataclass(frozen=True)
class _TokenizerConfig:
    do_lower_case: bool = True


def is_hf_folder(path: str | Path) -> bool:
    return (Path(path) / "config.json").is_file()


def load_hf(name_or_folder: str | Path, contexts: Sequence[mx.Context]) -> Model:
    """A model from a folder in transformers' form, or from the hub as `[hf:]OWNER/NAME`."""
    source = str(name_or_folder).removeprefix("hf:")
    folder = Path(source) if Path(source).is_dir() else _download(source)
    config = _read_config(folder / "config.json")
    tokenizer = _read_tokenizer(folder)
    if len(tokenizer.vocabulary) > config.vocab_size:
        raise LmbucketError(
            f"{folder}: the tokenizer has {len(tokenizer.vocabulary):,} tokens and the model "
            f"{config.vocab_size:,}; check that they belong together"
        )
    network = BertNetwork(config)
    tensors = _read_tensors(folder)
    if any(name.startswith(f"encoder.layer.{config.layers}.") for name in tensors):
        raise LmbucketError(
            f"{folder}: the weights have more layers than the {config.layers} of config.json; "
            "check that the two belong together"
        )
    if config.roberta:
        _fold_roberta_embeddings(tensors, config)
    if config.roberta or len(tensors.get("classifier.bias", ())) != 1:
        # Only a cross-encoder's one score over the pooler is a relevance head.
        tensors = {name: t for name, t in tensors.items() if not name.startswith("classifier.")}

    sources = {name: hub_name(name) for name in named_parameters(network)}
    weights = {name: tensors[source] for name, source in sources.items() if source in tensors}
    absent = [part for part, at in _OPTIONAL.items() if not any(n.startswith(at) for n in weights)]
    prefixes = tuple(_OPTIONAL[part] for part in absent)
    weights |= network.fresh_weights(0, [name for name in sources if name.startswith(prefixes)])
    for name, parameter in named_parameters(network).items():
        if name not in weights or weights[name].shape != parameter.shape:
            found = f"has shape {weights[name].shape}" if name in weights else "is missing"
            raise LmbucketError(
                f"{folder}: the tensor {sources[name]} {found}, and config.json calls for shape "
                f"{parameter.shape}; check that the two belong together, or download them again"
            )
    set_weights(network, weights, folder, contexts)
    network.config = replace(config, trained_heads=tuple(h for h in HEADS if h not in absent))
    return Model(network, tokenizer)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the client's errors share no base class over its versions
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LmbucketError(
            f"cannot fetch hf:{name} ({cause}). Check the name and the connection, or give a "
            "folder that holds its config.json, model.safetensors and tokenizer.json"
        ) from error


def _read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LmbucketError(f"cannot use {path} ({error}); restore it") from error


def _read_config(path: Path) -> BertConfig:
    kind = _read_json(path, _Kind).model_type
    if kind not in ("bert", "roberta"):
        raise unknown_choice(f"model_type in {path}:", kind, ("bert", "roberta"))
    found = _read_json(path, _HubConfig)
    if found.hidden_act not in _ACTIVATIONS:
        raise unknown_choice(f"hidden_act in {path}:", found.hidden_act, _ACTIVATIONS)
    for name in ("position_embedding_type", "tie_word_embeddings", "is_decoder"):
        if getattr(found, name) != getattr(_HubConfig, name):
            raise LmbucketError(
                f"{path}: {name} is {getattr(found, name)!r}, and GluonNLP's BERT has only "
                f"{getattr(_HubConfig, name)!r}; choose another checkpoint"
            )
    roberta = kind == "roberta"
    # RoBERTa counts its positions from one past the padding id.
    unused = 1 + (1 if found.pad_token_id is None else found.pad_token_id) if roberta else 0
    return BertConfig(
        vocab_size=found.vocab_size,
        layers=found.num_hidden_layers,
        units=found.hidden_size,
        hidden=found.intermediate_size,
        heads=found.num_attention_heads,
        max_length=found.max_position_embeddings - unused,
        dropout=found.hidden_dropout_prob,
        roberta=roberta,
        segments=found.type_vocab_size,
        activation=_ACTIVATIONS[found.hidden_act],
        layer_norm_eps=found.layer_norm_eps,
    )


def _read_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return load_tokenizer(folder / "tokenizer.json")
    if not (folder / "vocab.txt").is_file():
        raise LmbucketError(f"{folder} has neither tokenizer.json nor vocab.txt; add the model's")
    settings = folder / "tokenizer_config.json"
    found = _read_json(settings, _TokenizerConfig) if settings.is_file() else _TokenizerConfig()
    return load_tokenizer(folder / "vocab.txt", lowercase=found.do_lower_case)


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    paths = sorted(folder.glob(_WEIGHTS))
    if not paths:
        raise LmbucketError(
            f"{folder} has no model.safetensors. Pickled weights are never read; save the model "
            "again with transformers' save_pretrained"
        )
    tensors: dict[str, np.ndarray] = {}
    for path in paths:
        try:
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                tensors |= {common_spelling(name): file.get_tensor(name) for name in names}
        except (SafetensorError, OSError, TypeError) as error:
            raise LmbucketError(
                f"cannot read {path} ({error}); download it again, or save it as float32"
            ) from error
    return tensors


def _fold_roberta_embeddings(tensors: dict[str, np.ndarray], config: BertConfig) -> None:
    """GluonNLP's RoBERTa has no segments and no unused positions: keep one table for both."""
    name = "embeddings.position_embeddings.weight"
    segments = tensors.get("embeddings.token_type_embeddings.weight")
    if name in tensors and segments is not None and segments.shape[1:] == tensors[name].shape[1:]:
        tensors[name] = tensors[name][-config.max_length :].astype(np.float32) + segments[0]
    else:
        tensors.pop(name, None)  # reported as missing: it is of no use without the other
