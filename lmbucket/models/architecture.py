"""All that lmbucket knows of a kind of model. Nothing outside it asks what kind a model is."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, get_args

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.language.held_out import ContextRule
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.kernels.native import Precision, usable_precision
from lmbucket.models.forms.gluonnlp import GluonNlpForm
from lmbucket.models.forms.hub import HubForm
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.scorer import Scorer
from lmbucket.models.settings import Preset, Settings
from lmbucket.models.weights import Arrays, Weights, set_weights, weight_bytes
from lmbucket.numpy_mode import converts_arrays, in_classic_mode
from lmbucket.resources import require_memory
from lmbucket.tokenization.tokenizer import Tokenizer

# A subclass's own methods of these names run in classic mode, whatever the caller's.
_WITHOUT_ARRAYS = ("__init__", "scorer")
_WITH_ARRAYS = ("forward", "features", "begin_state")


class Architecture(mx.gluon.Block):
    """A Gluon block that is built from a `Config` dataclass, which has a `vocab_size`."""

    kind: ClassVar[str]  # stored in model folders, so it never changes
    Config: ClassVar[Any]
    command: ClassVar[str | None]  # the one that trains it
    presets: ClassVar[Mapping[str, Preset]] = {}
    synonyms: ClassVar[Mapping[str, str]] = {}  # other names for settings of its Config
    fixed: ClassVar[Settings] = {}  # settings that other models have, and this one cannot vary
    drop_rates: ClassVar[tuple[str, ...]] = ("dropout",)  # `dropout=0` turns them all off
    penalties: ClassVar[tuple[str, ...]] = ()  # like the rates, these may change after training
    gluonnlp: ClassVar[GluonNlpForm | None] = None
    hub: ClassVar[Mapping[str, HubForm]] = {}  # by transformers' `model_type`
    # Settings whose preset value is not their Config's default. A paused run keeps its own.
    kept_on_resume: ClassVar[tuple[str, ...]] = ()

    # Left in NumPy mode, Gluon would make parameters that classic operators refuse.
    initialize = in_classic_mode(mx.gluon.Block.initialize)
    load_parameters = in_classic_mode(mx.gluon.Block.load_parameters)
    save_parameters = in_classic_mode(mx.gluon.Block.save_parameters)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self._weights_owner = Weights(self)  # see `weights_of`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for names, wrap in ((_WITHOUT_ARRAYS, in_classic_mode), (_WITH_ARRAYS, converts_arrays)):
            for name in names:
                method = vars(cls).get(name)
                if inspect.isfunction(method):
                    setattr(cls, name, wrap(method))

    @property
    def format_version(self) -> int:
        """That of its model folder, so that releases that would misread it refuse it."""
        return 1

    def fresh_weights(self, seed: int) -> dict[str, np.ndarray]:
        raise NotImplementedError

    @in_classic_mode
    def initialize_weights(self, seed: int, contexts: Sequence[mx.Context]) -> None:
        """Draws fresh weights: the same on every context and worker, from no global generator."""
        hosts = sum(map(is_host, contexts))
        needed = weight_bytes(self) * (1 + 2 * hosts)  # as drawn, and each with its gradient
        require_memory(needed, "this model", "lower its hidden size, layers or vocabulary")
        set_weights(self, self.fresh_weights(seed), "the fresh weights", contexts)

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        """Whether its body runs in the C kernels there, and not on stock operators."""
        return False

    def scoring_bytes(self, precision: Precision) -> float:
        """Returns the least memory that a scorer on a CPU needs for the weights."""
        return weight_bytes(self)

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        raise NotImplementedError

    @classmethod
    def from_checkpoint(
        cls,
        arrays: Arrays,
        params: Path,
        vocabulary: Path,
        name: str | None,
        contexts: Sequence[mx.Context],
    ) -> "tuple[Architecture, Tokenizer, ContextRule] | None":
        """Opens a .params file that is not GluonNLP's, or returns None. `name` is a preset's."""
        return None

    def with_only(self, task: str) -> "Architecture":
        """Returns a model with the same weights, whose only trained head is that task's."""
        raise LmbucketError(f"a model of kind {self.kind} has no tasks; leave out --task")

    def gluonnlp_encoder(self, **parts: bool) -> mx.gluon.HybridBlock:
        """Returns GluonNLP's model over this one's own layers. See `LoadedModel.encoder`."""
        raise LmbucketError(
            f"a model of kind {self.kind} has no encoder, nor use_pooler, use_decoder or "
            "use_classifier; choose a BERT"
        )

    def hub_form(self) -> HubForm:
        """Returns the form in which it is exported for transformers."""
        if len(self.hub) != 1:
            raise LmbucketError(
                f"transformers has no model of kind {self.kind}; choose another format"
            )
        return next(iter(self.hub.values()))

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        """Returns the names of its inputs, and its outputs, for any length and batch."""
        raise LmbucketError(f"a model of kind {self.kind} has no symbol to export")

    def build_onnx(self, graph: Graph) -> None:
        raise LmbucketError(f"a model of kind {self.kind} has no ONNX graph to export")


def choose_precision(
    wanted: Precision, block: Architecture, contexts: list[mx.Context], use_kernels: bool = True
) -> Precision:
    """Returns `wanted`, or raises if the products cannot run in it."""
    require_choice("precision", wanted, get_args(Precision))
    if wanted != "float32" and not all(block.runs_packed(ctx, use_kernels) for ctx in contexts):
        raise LmbucketError(
            f"precision {wanted} is for models that run on the C kernels of a CPU; choose float32"
        )
    return usable_precision(wanted)
