"""The architecture whose config is a graph."""

from dataclasses import dataclass

from lmbucket.backend import mx
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.architecture import Architecture
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.models.graphs.inputs import GraphInputs
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.own.scorer import GraphScorer
from lmbucket.models.scorer import Scorer
from lmbucket.models.weights import weights_of
from lmbucket.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class OwnConfig:
    vocab_size: int
    inputs: GraphInputs
    padding: int
    rows: int | None  # if the graph has its batch size built in
    carries: bool  # whether it was trained to go on from the states that it returns
    shapes: dict[str, tuple[int, ...]]  # of the parameters
    graphs: dict[int, str]  # symbols' JSON, by the length that each is for; 0 is any
    # Where `graphs` have fused layers, which only the kernels run: the block's own graph for any
    # length, or "" if it has none.
    plain_graph: str | None = None
    start_id: int | None = None  # these two are a pretrained decoder's
    end_ids: tuple[int, ...] | None = None


class OwnLM(Architecture):
    kind = "own"
    Config = OwnConfig
    command = None

    def __init__(self, config: OwnConfig) -> None:
        super().__init__(config)
        for name, shape in config.shapes.items():
            self._reg_params[name] = mx.gluon.Parameter(name, "null", shape)
        self.params.update(self._reg_params)
        try:
            self.graphs = {key: SymbolGraph.parse(text) for key, text in config.graphs.items()}
            self._plain_graph = self.graphs.get(0)
            if config.plain_graph is not None:
                self._plain_graph = (
                    SymbolGraph.parse(config.plain_graph) if config.plain_graph else None
                )
        except (ValueError, LookupError, TypeError) as error:
            raise LmbucketError(f"the model's graph is damaged ({error}); restore it") from error

    @property
    def format_version(self) -> int:
        if self.config.start_id is not None or self.config.end_ids:
            return 3
        return 1 if self.config.plain_graph is None else 2

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return runs_kernels(ctx, use_kernels)

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        if not is_host(ctx):
            raise LmbucketError("a stored graph is scored on a CPU; leave out ctx")
        weights_of(self).place([ctx])  # the operators between the kernels need NDArrays
        return GraphScorer(self, tokenizer, ctx, precision)

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        if self._plain_graph is None:
            raise LmbucketError(
                "this block has a graph for each bucket's length, and a symbol is for any length; "
                "write it with gluon.rnn's layers, or call export on the block itself"
            )
        return list(self.config.inputs.kinds(1, 1)), self._plain_graph.symbol()

    def build_onnx(self, graph: Graph) -> None:
        raise LmbucketError("a block of your own has no ONNX form; use --format symbol")
