"""The files in which sentence-transformers says how a checkpoint embeds a text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from lmbucket.errors import LmbucketError
from lmbucket.models.forms.hub import Fetch, read_json
from lmbucket.models.pooling import Embedder, Pooling

_MODULES = "modules.json"
_ENCODER = "sentence_bert_config.json"
_PIPELINE = "config_sentence_transformers.json"
_PACKAGE = "sentence_transformers."
# Older files have a switch for each pooling. Those that are on lie side by side, in this order.
_SWITCHES: dict[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class _Module:
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """The class's name, in whichever module of the package a release keeps it."""
        return self.type.rpartition(".")[2] if self.type.startswith(_PACKAGE) else self.type


@dataclass(frozen=True)
class _Settings:
    """Those of all the files, whose keys differ."""

    max_seq_length: int | None = None
    model_max_length: float | None = None  # the tokenizer's, which is 1e30 for no limit
    do_lower_case: bool | None = None
    prompts: dict[str, str | None] | None = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: int | None = None
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


def _settings(fetch: Fetch, name: str) -> _Settings:
    files = fetch(name)
    return read_json(files[0], _Settings) if files else _Settings()


def read_embedder(fetch: Fetch, positions: int) -> Embedder | None:
    """Returns None for other checkpoints. A step that we lack is noted, and refused when it is
    needed, since the encoder has other uses."""
    files = fetch(_MODULES)
    modules = read_json(files[0], list[_Module]) if files else []
    names = [module.name for module in modules]
    if names in ([], ["Transformer"]):
        return None
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return Embedder(unsupported=f"the modules {', '.join(names)}")
    pooling_files = fetch(f"{Path(modules[1].path).name}/config.json")
    if not pooling_files:
        return Embedder(unsupported=f"a pooling whose {modules[1].path}/config.json is missing")
    pooler = read_json(pooling_files[0], _Settings)
    encoder, pipeline = _settings(fetch, _ENCODER), _settings(fetch, _PIPELINE)
    poolings = _poolings(pooler, read_json(pooling_files[0], dict[str, Any]))
    prompt = (pipeline.prompts or {}).get(pipeline.default_prompt_name or "") or ""
    if not set(poolings) <= set(get_args(Pooling)):
        return Embedder(unsupported=f"the pooling {' and '.join(poolings)}")
    if pipeline.truncate_dim or (prompt and not pooler.include_prompt):
        return Embedder(unsupported="truncate_dim, or a prompt that its pooling leaves out")
    length = encoder.max_seq_length or _settings(fetch, "tokenizer_config.json").model_max_length
    return Embedder(
        pooling=tuple(poolings),
        normalize="Normalize" in names,
        max_length=int(length) if length and length < positions else None,
        lowercase=bool(encoder.do_lower_case),
        prompt=prompt,
        others=_others(pipeline, pooler) or None,
    )


def _others(pipeline: _Settings, pooler: _Settings) -> dict[str, Any]:
    names = ("prompts", "default_prompt_name", "similarity_fn_name")
    others = {name: getattr(pipeline, name) for name in names if getattr(pipeline, name)}
    return others if pooler.include_prompt else others | {"include_prompt": False}


def _poolings(pooler: _Settings, switches: dict[str, Any]) -> list[Any]:
    if isinstance(pooler.pooling_mode, str):
        return [pooler.pooling_mode]
    switched_on = [pooling for pooling, switch in _SWITCHES.items() if switches.get(switch)]
    return pooler.pooling_mode or switched_on or ["mean"]


def embedder_files(embedder: Embedder, width: int, positions: int) -> dict[str, Any]:
    """Returns the content of each file by its name, in the form that all releases read."""
    if embedder.unsupported:
        raise LmbucketError(
            f"this checkpoint embeds with {embedder.unsupported}, which the export would lose; use "
            "the checkpoint itself, or export one of its heads with --task"
        )
    others = dict(embedder.others or {})
    steps = {"": "Transformer", "1_Pooling": "Pooling"}
    if embedder.normalize:
        steps["2_Normalize"] = "Normalize"
    pooling: dict[str, Any] = {"pooling_mode": list(embedder.pooling)}
    if list(embedder.pooling) == [name for name in _SWITCHES if name in embedder.pooling]:
        pooling = {switch: name in embedder.pooling for name, switch in _SWITCHES.items()}
    if not others.pop("include_prompt", True):
        pooling["include_prompt"] = False
    files: dict[str, Any] = {
        _MODULES: [
            {"idx": number, "name": str(number), "path": path, "type": f"{_PACKAGE}models.{name}"}
            for number, (path, name) in enumerate(steps.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **pooling},
        _ENCODER: {
            "max_seq_length": embedder.max_length or positions,
            "do_lower_case": embedder.lowercase,
        },
    }
    return files | {_PIPELINE: others} if others else files
