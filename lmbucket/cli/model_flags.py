"""The flags of every command that uses a trained model."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import tyro

from lmbucket.inference.score_options import ContextOptions
from lmbucket.kernels.native import Precision
from lmbucket.threads import use_threads

if TYPE_CHECKING:
    from lmbucket.inference.loaded import LoadedModel


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: tyro.conf.Positional[str]
    """A model folder, ZOO_NAME[:DATASET], hf:OWNER/NAME[@REVISION] or FILE.params[:VOCABULARY]."""
    ctx: str = "cpu"
    """Where to run: cpu or gpu:0."""
    threads: int | None = None
    """All cores, if left out."""
    precision: Precision = "float32"
    """int16 and bf16 round the factors of matrix products; int8 keeps the weights in 8 bits."""
    json: bool = False
    """Print JSON."""

    def load(self) -> "LoadedModel":
        use_threads(self.threads)
        from lmbucket.inference.loaded import load_model  # MXNet reads the threads as it loads

        return load_model(self.model, self.ctx, precision=self.precision)


@dataclass(frozen=True, kw_only=True)
class ScoringFlags(ContextOptions, ModelFlags):
    pass


@dataclass(frozen=True, kw_only=True)
class EndFlags:
    eos: bool = True
    """Score the end token after each text. Leave it out for fragments and forced choices."""


def values_of(flags: object, *option_classes: type) -> dict[str, Any]:
    """Returns, by name, the values of the flags that these base classes of `flags` declare."""
    return {
        field.name: getattr(flags, field.name)
        for option_class in option_classes
        for field in fields(option_class)
    }
