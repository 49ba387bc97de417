"""Gluon's recurrent cells, fused: under `unroll` as RNN operators, and stepped by their gates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from more_itertools import split_into

from lmbucket.backend import mx
from lmbucket.kernels.recurrent import GATES
from lmbucket.models.graphs.swaps.cell_gates import cell_gates_operator
from lmbucket.models.symbols import is_symbol, operators_for
from lmbucket.training.module.layers.classes import (
    NotRecognised,
    has_plain_parameters,
    require_class,
    values_of,
)

rnn = mx.gluon.rnn
_LSTMP = mx.gluon.contrib.rnn.LSTMPCell
STEPPED = (rnn.LSTMCell, rnn.GRUCell)
_SINGLE = (*STEPPED, rnn.RNNCell, _LSTMP)
_STACKS = (rnn.SequentialRNNCell, rnn.HybridSequentialRNNCell)
_CLASSES = (*_SINGLE, *_STACKS, rnn.BidirectionalCell, rnn.ResidualCell, rnn.DropoutCell)
# In the order of the RNN operator's one vector.
_PARAMETERS = ["i2h_weight", "h2h_weight", "h2r_weight", "i2h_bias", "h2h_bias"]

Cell: TypeAlias = mx.gluon.rnn.RecurrentCell
States = Sequence[Any] | None  # None stands for zeros
# Takes a (time, batch, width) sequence, first states and any lengths. Returns the same two.
Reader = Callable[[Any, States, Any], tuple[Any, list[Any]]]


def fused_unroll(cell: Cell) -> Callable[..., tuple[Any, list[Any]]]:
    """Returns a stand-in for the cell's `unroll`, or raises NotRecognised."""
    read = _reader(cell)

    def unroll(
        length: int | None,
        inputs: Any,
        begin_state: States = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> tuple[Any, list[Any]]:
        cell.reset()
        axis = layout.index("T")
        is_list = isinstance(inputs, list | tuple)
        if is_list:
            sequence = operators_for(inputs[0]).stack(*inputs)
        else:
            sequence = inputs.swapaxes(0, axis) if axis else inputs
        if is_list or not is_symbol(sequence):
            steps = len(inputs) if is_list else len(sequence)
            if steps != length:
                raise ValueError(f"unroll was told of {length} steps, and given {steps}")
        outputs, states = read(sequence, begin_state, valid_length)
        if merge_outputs is None:
            merge_outputs = _merges_unasked(cell, not is_list, valid_length is not None)
        if merge_outputs:
            return outputs.swapaxes(0, axis) if axis else outputs, states
        by_step = outputs.split(num_outputs=length, axis=0, squeeze_axis=True)
        return [by_step] if length == 1 else list(by_step), states

    return unroll


def fused_step(cell: Cell) -> Callable[[Any, Sequence[Any]], tuple[Any, list[Any]]]:
    """Returns a stand-in for the `forward` of one of `STEPPED`, or raises NotRecognised."""
    require_class(cell, rnn.LSTMCell if isinstance(cell, rnn.LSTMCell) else rnn.GRUCell)
    mode = _mode(cell)

    def forward(inputs: Any, states: Sequence[Any]) -> tuple[Any, list[Any]]:
        i2h_weight, h2h_weight, i2h_bias, h2h_bias = values_of(cell, _PARAMETERS, inputs)
        F, gates = operators_for(inputs), GATES[mode] * cell._hidden_size
        i2h = F.FullyConnected(inputs, i2h_weight, i2h_bias, num_hidden=gates)
        h2h = F.FullyConnected(states[0], h2h_weight, h2h_bias, num_hidden=gates)
        next_states = cell_gates_operator(mode, states, i2h, h2h, cell._hidden_size)
        return next_states[0], next_states

    return forward


def is_recognised(cell: Cell) -> bool:
    try:
        _reader(cell)
    except NotRecognised:
        return False
    return True


def _merges_unasked(cell: Cell, input_is_merged: bool, has_lengths: bool) -> bool:
    """Returns whether Gluon gives one array, and not a list, where `merge_outputs` is None."""
    if isinstance(cell, rnn.DropoutCell):
        return input_is_merged
    if isinstance(cell, rnn.ResidualCell):
        return _merges_unasked(cell.base_cell, input_is_merged, has_lengths)
    if isinstance(cell, rnn.BidirectionalCell):
        forward = cell._children["l_cell"]
        return _merges_unasked(forward, input_is_merged=False, has_lengths=has_lengths)
    if isinstance(cell, _STACKS):
        for child in cell._children.values():
            input_is_merged = _merges_unasked(child, input_is_merged, has_lengths)
        return input_is_merged
    return has_lengths


def _reader(cell: Cell, role: str = "it") -> Reader:
    base = next((kind for kind in _CLASSES if isinstance(cell, kind)), None)
    if base is None:
        raise NotRecognised(f"the kernels have no {type(cell).__name__}")
    require_class(cell, base, role)
    if base in _SINGLE:
        if not has_plain_parameters(cell):
            raise NotRecognised(f"{role} has weight drop, with a new mask at each step")
        return partial(_read_single, cell, _mode(cell))
    if base is rnn.DropoutCell:
        if cell._axes:  # which count from another axis in a list of steps
            raise NotRecognised("it has a DropoutCell with axes")
        return partial(_read_dropout, cell._rate)
    children = list(cell._children.values())
    readers = [_reader(child, f"its {type(child).__name__}") for child in children]
    if base is rnn.ResidualCell:
        return partial(_read_residual, readers[0])
    counts = [len(child.state_info()) for child in children]
    return partial(_read_stack if base in _STACKS else _read_both_ways, readers, counts)


def _mode(cell: Cell) -> str:
    if isinstance(cell, rnn.GRUCell):
        return "gru"
    if isinstance(cell, _LSTMP):
        return "lstm"
    if isinstance(cell, rnn.RNNCell):
        if cell._activation in ("tanh", "relu"):
            return f"rnn_{cell._activation}"
    elif cell._activation == "tanh" and cell._recurrent_activation == "sigmoid":
        return "lstm"
    raise NotRecognised(f"the kernels have no {type(cell).__name__} with these activations")


def _read_single(
    cell: Cell, mode: str, sequence: Any, states: States, lengths: Any
) -> tuple[Any, list[Any]]:
    F = operators_for(sequence)
    if states is None:
        rows = 0 if is_symbol(sequence) else sequence.shape[1]  # MXNet works out a size of 0
        inputs = [F.zeros((1, *info["shape"])) for info in cell.state_info(rows)]
    else:
        inputs = [state.expand_dims(0) for state in states]
    if lengths is not None:
        inputs.append(lengths)
    pieces = [value.reshape((-1,)) for value in values_of(cell, _PARAMETERS, sequence)]
    outputs, *last_states = F.RNN(
        sequence,
        F._internal._rnn_param_concat(*pieces, dim=0),
        **dict(zip(_state_names(mode, lengths is not None), inputs, strict=True)),
        mode=mode,
        num_layers=1,
        state_size=cell._hidden_size,
        projection_size=getattr(cell, "_projection_size", None),
        state_outputs=True,
        use_sequence_length=lengths is not None,
    )
    return outputs, [state.squeeze(axis=0) for state in last_states]


def _state_names(mode: str, has_lengths: bool) -> list[str]:
    names = ["state", "state_cell"] if mode == "lstm" else ["state"]
    return [*names, "sequence_length"] if has_lengths else names


def _read_dropout(rate: float, sequence: Any, *_: Any) -> tuple[Any, list[Any]]:
    return operators_for(sequence).Dropout(sequence, p=rate) if rate else sequence, []


def _read_residual(
    read: Reader, sequence: Any, states: States, lengths: Any
) -> tuple[Any, list[Any]]:
    outputs, last_states = read(sequence, states, lengths)
    return operators_for(sequence).elemwise_add(outputs, _masked(sequence, lengths)), last_states


def _read_stack(
    readers: Sequence[Reader], counts: Sequence[int], sequence: Any, states: States, lengths: Any
) -> tuple[Any, list[Any]]:
    last_states = []
    for read, own_states in zip(readers, _by_child(states, counts), strict=True):
        sequence, own_last_states = read(sequence, own_states, lengths)
        last_states += own_last_states
    return sequence, last_states


def _read_both_ways(
    readers: Sequence[Reader], counts: Sequence[int], sequence: Any, states: States, lengths: Any
) -> tuple[Any, list[Any]]:
    F = operators_for(sequence)

    def reverse(values: Any) -> Any:
        return F.SequenceReverse(values, lengths, use_sequence_length=lengths is not None)

    (read_forward, read_backward), first_states = readers, _by_child(states, counts)
    forward, forward_states = read_forward(sequence, first_states[0], lengths)
    backward, backward_states = read_backward(reverse(sequence), first_states[1], lengths)
    outputs = F.concat(forward, reverse(backward), dim=2)
    return _masked(outputs, lengths), forward_states + backward_states


def _by_child(states: States, counts: Sequence[int]) -> list[States]:
    """Returns each child's share of a flat list of states."""
    if states is None:
        return [None] * len(counts)
    return list(split_into(states, counts))


def _masked(sequence: Any, lengths: Any) -> Any:
    if lengths is None:
        return sequence
    return operators_for(sequence).SequenceMask(sequence, lengths, use_sequence_length=True)
