"""A checkpoint's files, each fetched from the hub only when it is about to be read."""

from dataclasses import dataclass
from pathlib import Path

from lmbucket.errors import LmbucketError, log
from lmbucket.files import downloads
from lmbucket.files.tensors import StoredArray, open_safetensors
from lmbucket.models.forms.hub import CONFIG, read_json

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


class Checkpoint:
    """A folder, or `OWNER/NAME[@REVISION]` on the hub."""

    def __init__(self, source: str) -> None:
        self.folder = Path(source)
        self._source = source
        self._name, _, self._revision = source.partition("@")
        self._hub_files: set[str] = set()  # empty for a folder, and while only the cache is read
        self._outage: Exception | None = None  # what keeps the hub from giving the model
        if self.folder.is_dir():
            return
        try:
            self._hub_files = self._list_files()
        except Exception as error:  # the client's errors share no base class over its versions
            self._outage = error
        # Asked for by the branch's name, so that the cache notes the commit for a later outage.
        self.folder = self._download(CONFIG).parent
        if self._outage:
            log.info("using the cached hf:%s, since the hub does not give it now", source)
        self._revision = self.folder.name  # the commit, in case the branch moves meanwhile

    def fetch(self, *names: str) -> list[Path]:
        """Returns the paths of the named files, without those that the checkpoint lacks."""
        for name in names:
            if name in self._hub_files:
                self._download(name)
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def _list_files(self) -> set[str]:
        """Asks the hub for the model's files. It waits less long if the cache could stand in."""
        # Slow to import, and folders do without it.
        from huggingface_hub import HfApi, constants, try_to_load_from_cache

        revision = self._revision or None
        seconds = constants.HF_HUB_ETAG_TIMEOUT
        if try_to_load_from_cache(self._name, CONFIG, revision=revision):
            seconds = min(seconds, downloads.TIMEOUT_SECONDS)
        model = HfApi().model_info(self._name, revision=revision, timeout=seconds)
        return {file.rfilename for file in model.siblings or ()}

    def _download(self, name: str) -> Path:
        """Returns the file's path in the cache. Only a transfer shows a bar, on a terminal."""
        from huggingface_hub import hf_hub_download

        revision = self._revision or None
        is_offline = self._outage is not None
        try:
            path = hf_hub_download(self._name, name, revision=revision, local_files_only=is_offline)
        except Exception as error:
            raise self._refusal(self._outage or error) from error
        return Path(path)

    def _refusal(self, error: Exception) -> LmbucketError:
        from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        remedy = "Check the name and the connection"
        if isinstance(error, GatedRepoError):
            cause = "it is gated"
            remedy = f"Ask for access on the model's page, and {log_in}"
        elif isinstance(error, RepositoryNotFoundError):
            cause = "the hub does not show it"
            remedy = f"Check the name. If it is private, {log_in}"
        return LmbucketError(
            f"cannot fetch hf:{self._source} ({cause}). {remedy}; or give a folder that holds its "
            "config.json, model.safetensors and tokenizer.json"
        )

    def tensors(self) -> dict[str, StoredArray]:
        """Returns the arrays of the one weights file, or else of the shards in the index."""
        import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that some checkpoints hold)

        files = self.fetch(_WEIGHTS, _INDEX)
        if not files and self._outage:  # a cache may hold the config without the weights
            raise self._refusal(self._outage)
        if not files:
            raise LmbucketError(
                f"{self.folder} has no {_WEIGHTS}. Pickled weights are never read; save the model "
                "again with transformers' save_pretrained"
            )
        names = [_WEIGHTS]
        if files[0].name == _INDEX:
            names = sorted(set(read_json(files[0], _Index).weight_map.values()))
            if strays := [name for name in names if Path(name).name != name]:
                raise LmbucketError(f"{files[0]} names {strays[0]}, outside its folder; restore it")
            self.fetch(*names)
        shards = (open_safetensors(self.folder / name)[0] for name in names)
        return {name: array for shard in shards for name, array in shard.items()}
