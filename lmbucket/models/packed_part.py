"""What the parts of a model that run in C share: they load the weights once for each version."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray
from lmbucket.models.weights import Parameter, weights_of


class PackedPart(ABC):
    """A body or an output head on the kernels.

    One that `trains` works on the memory of the block's own arrays. Any other reads copies, or the
    model's file, so that another thread may run the block meanwhile.
    """

    uses_operators = False

    def __init__(self, block: Any, ctx: mx.Context, *, trains: bool) -> None:
        self._block = block
        self._ctx = ctx
        self._trains = trains
        self._weights = weights_of(block)
        self._loaded_version: int | None = None

    @abstractmethod
    def _load(self) -> None:
        """Hands each parameter's `_value` to the kernels."""

    def refresh(self) -> None:
        """Loads the weights if they are new. Call it before any kernel reads one."""
        version = self._weights.version
        if version != self._loaded_version:
            self._load()
            self._loaded_version = version

    def _value(self, parameter: Parameter) -> np.ndarray:
        if np.dtype(parameter.dtype) != np.float32:
            raise LmbucketError(
                f"{parameter.name} is {np.dtype(parameter.dtype)}, and the kernels read float32 "
                'weights; call block.cast("float32"), and use `precision` for fewer bits'
            )
        if self._trains:
            return self._weights.view(parameter, self._ctx)
        return self._weights.read(parameter)

    def _dense_value(self, parameter: Parameter) -> np.ndarray:
        """For a kernel that takes rows from it. A file may hold a matrix transposed."""
        return np.ascontiguousarray(self._value(parameter))

    def _stored_or_value(self, parameter: Parameter) -> np.ndarray | StoredArray:
        """For a matrix that is packed straight from its file, if it is still there."""
        stored = self._weights.stored_rows(parameter)
        return self._value(parameter) if stored is None else stored

    def _values(self, parameters: Iterable[Parameter]) -> Any:
        return tuple(self._value(parameter) for parameter in parameters)

    def _gradient(self, parameter: Parameter) -> np.ndarray:
        return self._weights.gradient(parameter, self._ctx)

    def _gradients(self, parameters: Iterable[Parameter]) -> Any:
        return tuple(self._gradient(parameter) for parameter in parameters)
