"""Parameters under GluonNLP's names, to and from our blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import atomic_path
from lmbucket.models.weights import Arrays, named_parameters, set_weights, weights_of
from lmbucket.tokenization.tokenizer import Tokenizer


class GluonNlpForm(ABC):
    """How an architecture stands in GluonNLP."""

    context: ClassVar[ContextRule]  # the rule that GluonNLP trained it by
    unsure: ClassVar[tuple[str, ...]] = ()  # of its `settings`, those that may be wrong
    has_spare_rows = False  # whether its tables may be longer than its vocabulary

    @abstractmethod
    def settings(self, arrays: Arrays) -> dict[str, Any]:
        """Returns the settings that the arrays show. Raises KeyError for another model's."""

    def settle(
        self, shown: Mapping[str, Any], stated: Mapping[str, Any], zoo_name: str | None, place: Path
    ) -> dict[str, Any]:
        """Returns settings that follow from those `shown` by the arrays and those `stated`
        elsewhere. Refuses a file that could still be either of two models."""
        return {}

    @abstractmethod
    def tokenizer(self, vocabulary: Path) -> Tokenizer: ...

    @abstractmethod
    def parameters(self, block: Any) -> Mapping[str, mx.gluon.Parameter]:
        """Returns the block's parameters by GluonNLP's names. A tied one has two names."""

    @abstractmethod
    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        """Returns the name and arguments of the model in `gluonnlp.model` that loads `arrays`."""

    def arrays(self, block: Any) -> dict[str, np.ndarray]:
        read = weights_of(block).read
        return {name: read(parameter) for name, parameter in self.parameters(block).items()}

    def head_parameters(self, block: Any) -> Mapping[str, mx.gluon.Parameter]:
        """Returns trained parameters that GluonNLP's model lacks. They get a file of their own."""
        return {}

    def unsaved(self, block: Any) -> dict[str, np.ndarray]:
        """Returns fresh weights for the parameters that a file need not hold."""
        return {}

    def load(self, block: Any, arrays: Arrays, place: Path, contexts: Sequence[mx.Context]) -> None:
        ours = {parameter: name for name, parameter in named_parameters(block).items()}
        theirs = {**self.parameters(block), **self.head_parameters(block)}
        for name in arrays:
            if name not in theirs:
                raise LmbucketError(f"{place} holds {name}, which this model lacks; check the file")
        weights = {ours[theirs[name]]: arrays[name] for name in theirs if name in arrays}
        set_weights(block, self.unsaved(block) | weights, place, contexts)


def write_params(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes NumPy arrays or NDArrays as a .params file."""
    arrays = {name: mx.nd.array(array, mx.cpu(), array.dtype) for name, array in arrays.items()}
    with atomic_path(path) as partial:
        partial.touch()  # fails as an OSError, which says more than MXNet's error would
        try:
            mx.nd.save(str(partial), arrays)
        except mx.MXNetError as error:
            raise OSError(str(error).splitlines()[-1]) from error
