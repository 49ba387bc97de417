"""A block's weights: their names, their one owner, and NumPy arrays of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError
from lmbucket.files.tensors import StoredArray
from lmbucket.models.write_counts import is_copy_under_way, write_count, write_stamps

Arrays = Mapping[str, np.ndarray]
Parameter: TypeAlias = mx.gluon.Parameter
_other_names: WeakKeyDictionary[Parameter, str] = WeakKeyDictionary()


def parameter_paths(block: mx.gluon.Block, prefix: str = "") -> list[tuple[str, Parameter]]:
    """Returns each parameter with its path of attributes. A tied one comes under every path."""
    # Gluon's own walk would rename the parameters of recurrent layers.
    attributes = block._reg_params
    paths = [(prefix + name, parameter) for name, parameter in attributes.items()]
    # Also those that no attribute holds. A cell's wrapper gives its base cell's as its own.
    is_wrapper = isinstance(block, mx.gluon.rnn.ModifierCell)
    for name, parameter in () if is_wrapper else block.params.items():
        if parameter not in attributes.values():
            paths.append((prefix + name.removeprefix(block.prefix), parameter))
    for name, child in block._children.items():
        paths += parameter_paths(child, f"{prefix}{name}.")
    return paths


def named_parameters(block: mx.gluon.Block) -> dict[str, Parameter]:
    """Returns the parameters by path. A tied one stands once, under its first path."""
    first_names: dict[Parameter, str] = {}
    for name, parameter in parameter_paths(block):
        first_names.setdefault(parameter, _other_names.get(parameter, name))
    return {name: parameter for parameter, name in first_names.items()}


def rename(parameter: Parameter, name: str) -> None:
    """Has `named_parameters` give this name in place of the parameter's path."""
    _other_names[parameter] = name


def weight_bytes(block: mx.gluon.Block) -> int:
    shapes = [parameter.shape or (0,) for parameter in named_parameters(block).values()]
    return 4 * sum(math.prod(shape) for shape in shapes)


def note_update(parameters: Iterable[Parameter]) -> None:
    """Counts an optimizer's step. The kernels write to the arrays without MXNet's engine.

    The count is on each parameter, because several blocks may share one.
    """
    for parameter in parameters:
        parameter._lmbucket_updates = _updates_of(parameter) + 1


def _updates_of(parameter: Parameter) -> int:
    return getattr(parameter, "_lmbucket_updates", 0)


class _View(NamedTuple):
    """It ends when Gluon replaces the array, or an operator writes to it: MKLDNN may have moved or
    rearranged its memory."""

    array: NDArray  # kept alive, so that its id stays its own
    stamps: list[tuple[int, int]]
    values: np.ndarray


class Weights:
    """Owns a block's weights, whether they are in Gluon's arrays or still in their file.

    Whatever is worked out from the weights, such as a packed matrix, holds for one `version`.
    `refresh_version` increments it if the weights have changed since it last looked.
    """

    # Without a __dict__, BucketingModule does not take it for state of the block's own.
    __slots__ = (
        "_block",
        "_gradients",
        "_stamps",
        "_unplaced",
        "_updates",
        "_views",
        "_watched",
        "version",
    )

    def __init__(self, block: mx.gluon.Block) -> None:
        self._block = block
        self.version = 0
        self._unplaced: dict[Parameter, Any] = {}  # NumPy arrays or StoredArrays, on no context
        self._views: dict[tuple[Parameter, mx.Context], np.ndarray] = {}  # until `_stamps` change
        self._gradients: dict[tuple[Parameter, mx.Context], _View] = {}
        self._stamps: list[tuple[int, int]] = []  # each array's id and write count
        self._updates = 0  # by our optimizers, of all parameters together
        self._watched: list[NDArray] = []  # kept alive, so that their ids stay their own

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a block must not get views of the original's memory."""
        return Weights, (self._block,)

    def stored_rows(self, parameter: Parameter) -> StoredArray | None:
        """Returns the parameter if it is still in a file that can give a few rows at a time."""
        stored = self._unplaced.get(parameter)
        return stored if isinstance(stored, StoredArray) and stored.read_slabs else None

    def read(self, parameter: Parameter) -> np.ndarray:
        """Returns the parameter's values, in memory that no later change of it touches."""
        if parameter in self._unplaced:
            return np.asarray(self._unplaced[parameter], parameter.dtype)
        return parameter.list_data()[0].asnumpy()

    def view(self, parameter: Parameter, ctx: mx.Context) -> np.ndarray:
        """Returns the memory of the parameter's array on a CPU, to read until the next version."""
        values = self._views.get((parameter, ctx))
        if values is None:
            values = numpy_view(parameter.data(ctx), awaits_readers=False)
            self._views[parameter, ctx] = values
        return values

    def gradient(self, parameter: Parameter, ctx: mx.Context) -> np.ndarray:
        """Returns the memory of the parameter's gradient on a CPU, to add to at once."""
        array = parameter.grad(ctx)
        stamps = write_stamps([array])  # which waits for readers too
        view = self._gradients.get((parameter, ctx))
        if view is None or view.stamps != stamps:
            view = _View(array, stamps, numpy_view(array, awaits_readers=False))
            self._gradients[parameter, ctx] = view
        return view.values

    def refresh_version(self) -> None:
        """Increments the version if any weight on a CPU was replaced, written to or updated."""
        if self._unplaced:  # then nobody has had Gluon's arrays to change
            return
        stamps, updates = self._stamps, self._updates
        self._take_stamps()
        if self._stamps != stamps:
            self.mark_changed()
            if is_copy_under_way():  # what is packed now may be old, though the count is new
                self._stamps = []
        elif self._updates != updates:
            self.version += 1  # an update in C moves no memory, so the views hold

    def _take_stamps(self) -> None:
        arrays, updates = [], 0
        for _, parameter in parameter_paths(self._block):
            updates += _updates_of(parameter)
            for array, ctx in zip(parameter._data or (), parameter._ctx_list or (), strict=False):
                if is_host(ctx):  # nothing is packed from a device, and looking would stall it
                    arrays.append(array)
        self._stamps = [(id(array), write_count(array)) for array in arrays]
        self._watched, self._updates = arrays, updates

    def mark_changed(self) -> None:
        self.version += 1
        self._views.clear()

    def assign(
        self, arrays: Mapping[str, Any], source: object, contexts: Sequence[mx.Context] | None
    ) -> None:
        """See `set_weights`."""
        parameters = named_parameters(self._block)
        for name, parameter in parameters.items():
            _require_fit(name, parameter, arrays, source)
        for name, parameter in parameters.items():
            if contexts is None:
                _fill(parameter, arrays[name])
            else:
                parameter.shape = arrays[name].shape
                self._unplaced[parameter] = arrays[name]
        self.mark_changed()
        if contexts:
            self.place(contexts)

    def place(self, contexts: Sequence[mx.Context]) -> None:
        """Puts the weights that are on no context yet into Gluon's arrays. The version stays."""
        if not self._unplaced:
            return
        for parameter in list(self._unplaced):
            values = self.read(parameter)
            parameter.initialize(mx.init.Zero(), list(contexts), force_reinit=True)
            _fill(parameter, values)
            del self._unplaced[parameter]
        self._take_stamps()


def _require_fit(
    name: str, parameter: Parameter, arrays: Mapping[str, Any], source: object
) -> None:
    if name not in arrays:
        raise LmbucketError(f"{source} has no weights for {name}; is it this model's file?")
    shape = arrays[name].shape
    fits = len(shape) == len(parameter.shape) and all(
        wanted in (0, size) for wanted, size in zip(parameter.shape, shape, strict=True)
    )
    if not fits:
        raise LmbucketError(
            f"{source}: {name} has shape {shape}, and the model needs {parameter.shape}; "
            "check that the weights, settings and vocabulary belong together"
        )


def _fill(parameter: Parameter, values: Any) -> None:
    array = mx.nd.array(np.asarray(values), dtype=parameter.dtype)
    if parameter._data and isinstance(parameter._data[0], mx.np.ndarray):
        array = array.as_np_ndarray()
    for copy in parameter._data or ():
        if is_host(copy.context) and copy.stype == "default":
            numpy_view(copy)  # MKLDNN may have left a filter in a layout that takes no values
    parameter.set_data(array)
    for copy in parameter.list_data():
        copy.wait_to_read()  # or the queue would hold a second copy of every weight


def weights_of(block: mx.gluon.Block) -> Weights:
    """Returns an Architecture's owner of weights. Any other block gets a new one each time."""
    return getattr(block, "_weights_owner", None) or Weights(block)


def get_weights(block: mx.gluon.Block) -> dict[str, np.ndarray]:
    weights = weights_of(block)
    return {name: weights.read(parameter) for name, parameter in named_parameters(block).items()}


def set_weights(
    block: mx.gluon.Block,
    arrays: Mapping[str, Any],
    source: object,
    contexts: Sequence[mx.Context] | None = None,
) -> None:
    """Gives every parameter its array. `source` says in errors where they came from.

    Pass `contexts` for a block that is not yet initialised. With an empty list, an Architecture's
    stored arrays stay in their file until `Weights.place`.
    """
    weights_of(block).assign(arrays, source, contexts)
