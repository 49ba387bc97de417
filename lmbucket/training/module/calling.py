"""Calls a user's block for a bucket, on arrays or on symbols, in the form that it takes."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, TypeAlias

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.numpy_mode import as_classic, in_current_mode
from lmbucket.training.module.batches import Bucket
from lmbucket.training.module.python_state import PythonState, layers, restoring_state

Block: TypeAlias = mx.gluon.Block
LayerHook = Callable[[str, Block, list[Any]], None]  # gets a layer's name, itself, and its arrays


def flattened(nest: Any) -> list[Any]:
    """Returns the arrays or symbols in nested lists, in order."""
    if isinstance(nest, list | tuple):
        return [leaf for part in nest for leaf in flattened(part)]
    if isinstance(nest, mx.sym.Symbol):
        return list(as_classic(nest))
    return [as_classic(nest)] if isinstance(nest, mx.nd.NDArray) else []


def _unflatten(nest: Any, leaves: Iterator[Any]) -> Any:
    """Returns nested lists in the shape of `nest`, with the next of `leaves` for each leaf."""
    if isinstance(nest, list | tuple):
        return [_unflatten(part, leaves) for part in nest]
    return next(leaves)


@contextmanager
def forward_hooks(
    block: Block, inputs: LayerHook, outputs: LayerHook | None = None
) -> Iterator[None]:
    """Hooks every layer, so that `inputs` sees what goes in and `outputs` what comes out."""
    with ExitStack() as hooks:
        for name, layer in layers(block):

            def before(layer: Block, given: Any, name: str = name) -> None:
                inputs(name, layer, flattened(given))

            def after(layer: Block, _: Any, returned: Any, name: str = name) -> None:
                if outputs is not None:
                    outputs(name, layer, flattened(returned))

            hooks.callback(layer.register_forward_pre_hook(before).detach)
            hooks.callback(layer.register_forward_hook(after).detach)
        yield


def _signature(block: Block) -> inspect.Signature:
    """Returns the signature of a call of the block, without `F` and Gluon's parameters."""
    if type(block).__call__ is not Block.__call__:
        return inspect.signature(block.__call__)
    if type(block).forward is not mx.gluon.HybridBlock.forward:
        return inspect.signature(block.forward)
    arguments = list(inspect.signature(block.hybrid_forward).parameters.values())
    if arguments and arguments[0].kind != inspect.Parameter.VAR_POSITIONAL:
        del arguments[0]
    return inspect.Signature(
        [argument for argument in arguments if argument.name not in block._reg_params]
    )


def takes(block: Block, arguments: int) -> bool:
    """Returns whether the block can be called with this many positional arguments."""
    try:
        _signature(block).bind(*range(arguments))
    except TypeError:
        return False
    return True


def first_states(block: Block, rows: int) -> Any:
    """Returns what the block's `begin_state` gives, or None if it has none that we can call."""
    try:
        with restoring_state(block), mx.autograd.pause():
            return block.begin_state(batch_size=rows)
    except (AttributeError, TypeError):
        return None


def _form_key(bucket: Bucket, arrays: int, on_symbols: bool) -> tuple[Bucket, int, bool]:
    """Returns what the form of a call depends on. The bucket's key is no part of that."""
    return bucket._replace(key=None), arrays, on_symbols


class Caller:
    """Passes a batch's arrays to a block, with its states nested as the block takes them.

    `blocks` is one block, or a dict with one for each task. `block` holds all their parameters.
    """

    def __init__(self, blocks: Any) -> None:
        self._heads = dict(blocks) if isinstance(blocks, Mapping) else None
        for head in (self._heads or {"": blocks}).values():
            if not isinstance(head, mx.gluon.Block):
                raise LmbucketError(f"BucketingModule wraps a Gluon block, not {head!r}")
        self.block: Block = Block(prefix="") if self._heads else blocks
        for name, head in (self._heads or {}).items():
            self.block.register_child(head, name)
        self._forms: dict[Any, list[Any]] = {}  # the form that worked, for each kind of call

    def head(self, task: str) -> Block:
        """Returns the block that runs this task."""
        if self._heads and not task:
            raise LmbucketError("there is a block for each task, so give the data as {task: iter}")
        if self._heads and task not in self._heads:
            raise unknown_choice("task", task, self._heads)
        return self._heads[task] if self._heads else self.block

    def set_bucket(self, bucket: Bucket) -> None:
        """Sets the block's `bucket_key` and `task`, if it has those attributes."""
        head = self.head(bucket.task)
        if bucket.key is not None and hasattr(head, "bucket_key"):
            head.bucket_key = bucket.key
        if bucket.task and hasattr(head, "task"):
            head.task = bucket.task

    def _possible_forms(self, bucket: Bucket, arrays: int) -> list[list[Any]]:
        """Returns the argument lists that the signature allows, as nests of array numbers."""
        head = self.head(bucket.task)
        first = arrays - bucket.states  # the number of the first state
        inputs = list(range(first))
        states = list(range(first, arrays))
        forms: list[list[Any]] = [inputs + states]
        if bucket.nesting:
            nested = _unflatten(bucket.nesting, count(first))
            forms = [[*inputs, nested], [*inputs, *nested]]
        elif states:
            declared = first_states(head, 1)
            if len(flattened(declared)) == len(states):
                forms.append([*inputs, _unflatten(declared, count(first))])
            forms.append([*inputs, states])
        if allowed := [form for form in forms if takes(head, len(form))]:
            return allowed
        raise LmbucketError(
            f"the block takes {_signature(head)}, and the data gives it {arrays} array(s); "
            "serve one for each argument, and any states through the iterator's init_states"
        )

    def __call__(self, bucket: Bucket, data: Sequence[Any]) -> list[Any]:
        """Calls the block, and returns its outputs as a flat list.

        A signature cannot tell one state from a list of one, so each form that it allows is tried.
        """
        head = self.head(bucket.task)
        self.set_bucket(bucket)
        key = _form_key(bucket, len(data), on_symbols=isinstance(data[0], mx.sym.Symbol))
        forms = (
            [self._forms[key]] if key in self._forms else self._possible_forms(bucket, len(data))
        )
        before = PythonState(head) if len(forms) > 1 else None
        failures = []
        for form in forms:
            try:
                outputs = flattened(head(*_unflatten(form, map(in_current_mode, data))))
            except LmbucketError:
                raise
            except Exception as error:
                failures.append(error)
                if before is not None:
                    before.restore()
                continue
            if not outputs:
                raise LmbucketError("the block returned no array; it must return its logits first")
            self._forms[key] = form
            return outputs
        raise failures[0]

    def allow_export(self, bucket: Bucket, data: Sequence[NDArray]) -> None:
        """Has the block cache a graph of its own, without which Gluon does not export it."""
        head = self.head(bucket.task)
        form = self._forms.get(_form_key(bucket, len(data), on_symbols=True))
        if form is None:
            form = self._forms.get(_form_key(bucket, len(data), on_symbols=False))
        if form and isinstance(head, mx.gluon.HybridBlock) and head._cached_op is None:
            self.set_bucket(bucket)
            # If this fails, export itself will say why.
            with suppress(Exception), warnings.catch_warnings(), data[0].context:
                warnings.filterwarnings("ignore", ".*not used by any computation")
                head._build_cache(*_unflatten(form, map(in_current_mode, data)))
