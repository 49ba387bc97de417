"""A checkpoint's files, each fetched from the hub only when it is about to be read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray, open_safetensors
from lmbucket.models.hub.form import CONFIG, read_json

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class _Index:
    weight_map: dict[str, str]


class Checkpoint:
    """A folder, or `OWNER/NAME[@REVISION]` on the hub."""

    def __init__(self, source: str) -> None:
        self.folder, self._source, self._is_local = Path(source), source, Path(source).is_dir()
        self._name, _, self._revision = source.partition("@")
        self.fetch(CONFIG)
        self._revision = self.folder.name  # the commit, in case the branch moves meanwhile

    def fetch(self, *names: str) -> list[Path]:
        """Those of the files that it has."""
        if not self._is_local:
            self.folder = self._download(list(names))
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def _download(self, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download  # slow to import, and folders do without it
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            """Shows after a second, so not for files that are in the cache already."""

            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **{**keywords, "delay": 1})

        try:
            folder = snapshot_download(
                self._name, revision=self._revision or None, allow_patterns=names, tqdm_class=Bar
            )
            return Path(folder)
        except Exception as error:  # the client's errors share no base class over its versions
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise LmbucketError(
                f"cannot fetch hf:{self._source} ({cause}). Check the name and the connection, or "
                "give a folder that holds its config.json, model.safetensors and tokenizer.json"
            ) from error

    def tensors(self) -> dict[str, StoredArray]:
        """From the one file, or else from the shards that the index names."""
        import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that some checkpoints hold)

        found = self.fetch(_WEIGHTS, _INDEX)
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
