"""A checkpoint's files, each fetched from the hub only when it is about to be read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.files import downloads
from lmbucket.files.tensors import StoredArray, open_safetensors
from lmbucket.models.forms.hub import CONFIG, read_json

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


class Checkpoint:
    """A folder, or `OWNER/NAME[@REVISION]` on the hub."""

    def __init__(self, source: str) -> None:
        self.folder, self._source, self._is_local = Path(source), source, Path(source).is_dir()
        self._name, _, self._revision = source.partition("@")
        self._outage = None if self._is_local else self._ask_hub()
        self.fetch(CONFIG)
        if self._outage:
            log.info("using the cached hf:%s, since the hub does not give it now", source)
        self._revision = self.folder.name  # the commit, in case the branch moves meanwhile

    def fetch(self, *names: str) -> list[Path]:
        """Those of the files that it has."""
        if not self._is_local:
            self.folder = self._download([CONFIG, *names])  # or the client warns of no match
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def _ask_hub(self) -> Exception | None:
        """What keeps the hub from giving the model, if anything. The download would ask the same
        with no time limit, and so never turn to the cache."""
        # Slow to import, and folders do without it.
        from huggingface_hub import HfApi, constants, try_to_load_from_cache

        revision, seconds = self._revision or None, constants.HF_HUB_ETAG_TIMEOUT
        try:
            if try_to_load_from_cache(self._name, CONFIG, revision=revision):
                seconds = min(seconds, downloads.TIMEOUT_SECONDS)
            HfApi().model_info(self._name, revision=revision, timeout=seconds)
        except Exception as error:  # the client's errors share no base class over its versions
            return error
        return None

    def _download(self, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            """Shows after a second, so not for files that are in the cache already."""

            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **{**keywords, "delay": 1})

        try:
            folder = snapshot_download(
                self._name,
                revision=self._revision or None,
                allow_patterns=names,
                tqdm_class=Bar,
                local_files_only=self._outage is not None,
            )
            return Path(folder)
        except Exception as error:
            raise self._refusal(self._outage or error) from error

    def _refusal(self, error: Exception) -> LmbucketError:
        from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        remedy = "Check the name and the connection"
        if isinstance(error, GatedRepoError):
            cause, remedy = "it is gated", f"Ask for access on the model's page, and {log_in}"
        elif isinstance(error, RepositoryNotFoundError):
            cause, remedy = (
                "the hub does not show it",
                f"Check the name. If it is private, {log_in}",
            )
        return LmbucketError(
            f"cannot fetch hf:{self._source} ({cause}). {remedy}; or give a folder that holds its "
            "config.json, model.safetensors and tokenizer.json"
        )

    def tensors(self) -> dict[str, StoredArray]:
        """From the one file, or else from the shards that the index names."""
        import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that some checkpoints hold)

        found = self.fetch(_WEIGHTS, _INDEX)
        if not found and self._outage:  # a cache may hold the config without the weights
            raise self._refusal(self._outage)
        if not found:
            raise LmbucketError(
                f"{self.folder} has no {_WEIGHTS}. Pickled weights are never read; save the model "
                "again with transformers' save_pretrained"
            )
        names = [_WEIGHTS]
        if found[0].name == _INDEX:
            names = sorted(set(read_json(found[0], _Index).weight_map.values()))
            if strays := [name for name in names if Path(name).name != name]:
                raise LmbucketError(f"{found[0]} names {strays[0]}, outside its folder; restore it")
            self.fetch(*names)
        shards = (open_safetensors(self.folder / name)[0] for name in names)
        return {name: array for shard in shards for name, array in shard.items()}
