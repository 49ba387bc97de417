"""Picks the fastest way to run a language model on a context."""

from lmbucket.backend import mx
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.language import LanguageBlock
from lmbucket.models.packed_path import PackedPath
from lmbucket.models.path import ModelPath
from lmbucket.models.recurrent import RecurrentLM
from lmbucket.models.stock_path import StockPath


def choose_path(block: LanguageBlock, ctx: mx.Context, tuned: bool = True) -> ModelPath:
    """A path owns its buffers: keep it for many batches, and to one thread at a time."""
    if runs_kernels(ctx, tuned) and type(block) is RecurrentLM and block.config.cell == "lstm":
        return PackedPath(block, ctx)
    return StockPath(block, ctx, tuned)
