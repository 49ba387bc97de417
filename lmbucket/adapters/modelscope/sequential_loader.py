"""Loaders one after another, and loaders built from a project's settings."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.adapters.modelscope.data_loader import DataLoader, setting
from lmbucket.adapters.modelscope.lazy_dataset import LazyDataset
from lmbucket.adapters.pytext.samplers import EvalBatchSampler
from lmbucket.batching.state import Resumable, State
from lmbucket.errors import LmbucketError

Collate = Callable[[list[Any]], Any] | None


class SequentialDataLoaderWrapper(Resumable):
    """Yields `(data_file, batch)`, loader after loader. `index` and `lengths` are the loader's."""

    lengths: Any = None

    def __init__(self, data_loaders: Iterable[DataLoader]) -> None:
        self.data_loaders = list(data_loaders)
        self.index = np.empty(0, np.int64)
        self._sampler = EvalBatchSampler()
        self._begun = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data_loaders":
            value = value if isinstance(value, list) else list(value)
            for number, loader in enumerate(value):
                if not hasattr(getattr(loader, "dataset", None), "data_file"):
                    raise LmbucketError(
                        f"loader {number} has no dataset.data_file; use a LazyDataset"
                    )
            self.data_file_to_dataset = {
                loader.dataset.data_file: loader.dataset for loader in value
            }
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return sum(map(len, self.data_loaders))

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._begin()

    def _begin(self) -> Iterator[tuple[Any, Any]]:
        # Named by number: a file may come twice, or move between a save and a resume.
        tasks = {f"loader {n}": loader for n, loader in enumerate(self.data_loaders) if len(loader)}
        self._begun = True
        return self._with_files(self._sampler.batchify(tasks) if tasks else (), tasks)

    def _with_files(
        self, turns: Iterable[tuple[str, Any]], tasks: dict[str, DataLoader]
    ) -> Iterator[tuple[Any, Any]]:
        for name, batch in turns:
            self.index = getattr(tasks[name], "index", self.index)
            self.lengths = getattr(tasks[name], "lengths", None)
            yield tasks[name].dataset.data_file, batch

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._sampler.fingerprint

    def _place(self) -> dict[str, Any]:
        if not self._begun:
            self._begin()  # so that the state holds the loaders' too
        return self._sampler._place()

    def _go_to(self, state: State) -> None:
        self._sampler._go_to(state)
        self._begin()  # checks the files now, not at the next loop
        self._sampler._go_to(state)


def _required(hparams: Any, *names: str) -> Any:
    for name in names:
        hparams = setting(hparams, name)
        if hparams is None:
            raise LmbucketError(f"hparams.{'.'.join(names)} is missing; add it to the settings")
    return hparams


def get_data_loader(
    batch_size: int,
    reader: Any,
    hparams: Any,
    file: str | Path,
    collate_fn: Collate,
    is_test: bool,
    **options: Any,
) -> DataLoader:
    """Returns a loader over one file, set by `hparams.Trainer`. `options` go to `DataLoader`."""
    trainer = _required(hparams, "Trainer")
    dataset = LazyDataset(file, reader)
    return DataLoader(dataset, batch_size, trainer, collate_fn, is_test=is_test, **options)


def get_sequential_data_loader(
    batch_size: int,
    reader: Any,
    hparams: Any,
    data_paths: Iterable[str | Path],
    collate_fn: Collate,
    data_type: str,
    **options: Any,
) -> SequentialDataLoaderWrapper:
    """Returns loaders over `{data_type}.{tokenizer_type}.jsonl` in each folder, one after another.

    Any `data_type` but "train" is read as a test set.
    """
    name = f"{data_type}.{_required(hparams, 'BPETextField', 'tokenizer_type')}.jsonl"
    folders = [data_paths] if isinstance(data_paths, str | Path) else data_paths
    # Strings, spelt as given, since callers look them up in data_file_to_dataset.
    files = [os.path.join(folder, name) for folder in folders]  # noqa: PTH118
    return SequentialDataLoaderWrapper(
        get_data_loader(
            batch_size, reader, hparams, file, collate_fn, data_type != "train", **options
        )
        for file in files
    )
