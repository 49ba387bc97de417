"""The checkpoints of MXNet's bucketing examples and of its Gluon word language model."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.batching.language.held_out import ContextRule
from lmbucket.errors import LmbucketError
from lmbucket.kernels.recurrent import GATES, PARAMETERS, by_layer, fused_shapes
from lmbucket.models.graphs.graph import Entry, Node, SymbolGraph
from lmbucket.models.weights import Arrays
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import read_text
from lmbucket.tokenization.special_tokens import EOS, find_specials
from lmbucket.tokenization.vocabulary import Vocabulary

Layer = dict[str, np.ndarray]
_PIECE = re.compile(r"(.*)(i2h|h2h)(?:_([a-z]))?_(weight|bias)")
_GATE_ORDER = "rzifco"  # a GRU's gates, and an LSTM's, both as Gluon stacks them
_NAMED_CELL = re.compile("lstm|gru|tanh|relu", re.IGNORECASE)
_PLAIN_CELLS = {"tanh": "rnn", "relu": "rnn_relu"}  # by their activation
_BACKWARD = re.compile(r"(^|[_.])(r\d+_|r_cell)")


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _unflattened(flat: np.ndarray, cell: str, input_width: int, hidden: int) -> list[Layer]:
    """Returns the layers in a fused cell's one vector, whose length tells how many there are.

    `cell` is a text that may name the kind of cell, and `input_width` is the bottom layer's.
    """
    named = [name for name in GATES if name in cell.lower()]
    candidates = named[:1] if named else ["lstm", "gru", "rnn"]
    readings = {}  # by kind of cell, the shapes that would fill the vector
    for name in candidates:
        rows = GATES[name] * hidden
        upper_layers, rest = divmod(
            len(flat) - rows * (input_width + hidden + 2), rows * (2 * hidden + 2)
        )
        if upper_layers >= 0 and not rest:
            readings[name] = fused_shapes(rows, hidden, [input_width] + [hidden] * upper_layers)
    if len(readings) > 1:
        raise LmbucketError(
            f"its fused vector fits the cells {' and '.join(readings)} alike; put the cell's name "
            f"before the path, as in {next(iter(readings))}:FILE, or keep its symbol beside it"
        )
    _, shapes = readings.popitem()
    return by_layer([flat], shapes)


def _fused_operators(graph: SymbolGraph | None) -> list[Node]:
    return [node for node in graph.nodes if node.op == "RNN"] if graph else []


def _fused_vectors(arrays: Arrays, graph: SymbolGraph | None, asked: str | None) -> dict[str, str]:
    """Returns each fused vector's name and a text that may name its cell, bottom layer first.

    A symbol shows the vectors by their place. The time-major example calls its own `LSTM_bias`, to
    get past the initialisers.
    """
    if graph and (operators := _fused_operators(graph)):
        cells = {graph.nodes[node.inputs[1][0]].name: node.setting("mode") for node in operators}
        if cells.keys() <= arrays.keys():
            return {name: cell or name for name, cell in cells.items()}
    names = sorted((name for name in arrays if name.endswith("parameters")), key=_numbers)
    return {name: name if _NAMED_CELL.search(name) else asked or "" for name in names}


def _initial_state_names(graph: SymbolGraph | None) -> set[str]:
    """Returns the names of the states that the fused operators start from."""
    entries = (entry for node in _fused_operators(graph) for entry in node.inputs[2:])
    return {graph.nodes[number].name for number, _ in entries} if graph else set()


def _stacked_gates(by_gate: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([by_gate[gate] for gate in sorted(by_gate, key=_GATE_ORDER.find)])


def _pop_layers(
    arrays: dict[str, np.ndarray],
    embed: int,
    hidden: int,
    graph: SymbolGraph | None,
    asked: str | None,
) -> list[Layer]:
    """Takes the layers out of `arrays`, whether they lie gate by gate, cell by cell or fused."""
    gates: Any = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_PIECE.fullmatch, list(arrays))):
        layer, side, gate, kind = match.groups("")
        gates[layer][f"{side}_{kind}"][gate] = arrays.pop(match[0])
    layers = []
    for layer in sorted(gates, key=_numbers):
        layers.append({name: _stacked_gates(gates[layer][name]) for name in PARAMETERS})
    for name, cell in _fused_vectors(arrays, graph, asked).items():
        layers += _unflattened(arrays.pop(name), cell, hidden if layers else embed, hidden)
    return layers


def _pop_only_match(arrays: dict[str, np.ndarray], pattern: str) -> np.ndarray | None:
    names = [name for name in arrays if re.search(pattern, name)]
    return arrays.pop(names[0]) if len(names) == 1 else None


def _symbol_beside(params: Path) -> SymbolGraph | None:
    path = params.with_name(re.sub(r"-\d+\.params$", "-symbol.json", params.name))
    if path == params or not path.is_file():
        return None
    try:
        symbol = json.loads(read_text(path))
        for node in symbol["nodes"]:  # before MXNet 1.0, settings stood under other keys
            node.setdefault("attrs", node.get("param", {}) | node.get("attr", {}))
        graph = SymbolGraph.parse(json.dumps(symbol))
        graph.upstream(entry for node in graph.nodes for entry in node.inputs)  # each must exist
        return graph
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LmbucketError(f"{path} is not a symbol; restore it, or move it away") from error


def _require_plain_stack(graph: SymbolGraph, place: Path) -> None:
    """Refuses a residual connection, which a symbol shows though the weights cannot."""
    nodes = graph.nodes
    products = {number for number, node in enumerate(nodes) if node.op in ("FullyConnected", "RNN")}

    def inputs_up_to_products(number: int) -> tuple[Entry, ...]:
        return () if number in products else nodes[number].inputs

    def layers_read(product: int) -> set[str]:
        """Returns the layers whose outputs reach a product without passing through another."""
        layers = set()
        for number in graph.upstream(nodes[product].inputs[:1], inputs_up_to_products):
            if number in products or nodes[number].op == "Embedding":
                weight, _ = nodes[number].inputs[1]
                layers.add(re.sub("[ih]2h.*", "", nodes[weight].name))
        return layers

    last_product_by_weight = {nodes[number].inputs[1]: number for number in sorted(products)}
    if any(len(layers_read(number)) > 1 for number in last_product_by_weight.values()):
        raise LmbucketError(
            f"the symbol beside {place} has a path round its recurrent layers, which the examples' "
            "have not; load it with mx.mod, or as a block into BucketingModule"
        )


def unnamed_activation(place: Path) -> str:
    """Returns the message for a plain RNN whose file does not tell its activation."""
    return (
        "nothing says whether its cells use tanh or relu; write rnn: before the path for tanh, or "
        f"rnn_relu: for relu, as in rnn_relu:{place}"
    )


def _activations(names: str, graph: SymbolGraph | None) -> set[str]:
    """Returns the activations in the symbol or, without one, in the `names` of the arrays."""
    if graph is None:
        return {activation for activation in _PLAIN_CELLS if activation in names}
    activations = {
        str(node.setting("mode")).removeprefix("rnn_") for node in _fused_operators(graph)
    }
    for node in graph.nodes:
        if node.op in ("Activation", "LeakyReLU"):
            activations.add(node.setting("act_type", "leaky"))
        elif node.op in ("tanh", "relu", "sigmoid"):
            activations.add(node.op)
    return activations


def _cell(layers: list[Layer], activations: set[str], asked: str | None, place: Path) -> str:
    """Returns the kind of cell that the shapes and activations show, or that was `asked` for."""
    rows, width = layers[0]["h2h_weight"].shape
    cells = [cell for cell, gates in GATES.items() if gates * width == rows]
    if rows == width and activations:
        if len(activations) > 1 or not activations <= _PLAIN_CELLS.keys():
            raise LmbucketError(
                f"its cells use {' and '.join(sorted(activations))}, and lmbucket's use either "
                "tanh or relu; load it with mx.mod, or as a block into BucketingModule"
            )
        cells = [_PLAIN_CELLS[activation] for activation in activations]
    if asked is not None and asked not in cells:
        raise LmbucketError(f"its cells are {cells[0]}, not {asked}; leave out the name")
    if asked is None and len(cells) > 1:
        raise LmbucketError(unnamed_activation(place))
    return asked or cells[0]


def _require_one_direction(arrays: Arrays, graph: SymbolGraph | None, place: Path) -> None:
    reads_both_ways = any(node.setting("bidirectional") for node in _fused_operators(graph))
    if reads_both_ways or any(map(_BACKWARD.search, arrays)):
        raise LmbucketError(
            f"{place} holds a bidirectional model, which sees the words that it predicts; it "
            "cannot score or write text"
        )


def _require_only_states(leftovers: Arrays, graph: SymbolGraph | None, place: Path) -> None:
    """Refuses any array that is left over once the weights are taken, but for initial states."""
    initial_states = _initial_state_names(graph)
    for name, array in leftovers.items():
        is_zero_state = name in initial_states and not np.any(array)  # as ours are
        if not (is_zero_state or re.search("begin_state|init_[ch]$", name)):
            raise LmbucketError(f"{place} holds {name}, which the examples' models lack")


def _in_gluon_gate_order(array: np.ndarray) -> np.ndarray:
    """Reorders the oldest example's LSTM, which has the candidate before the forget gate."""
    input_gate, candidate, forget_gate, output_gate = np.split(array, 4)
    return np.concatenate([input_gate, forget_gate, candidate, output_gate])


def read_checkpoint(
    saved: Arrays, place: Path, cell: str | None
) -> tuple[dict[str, Any], Arrays, bool] | None:
    """Returns a RecurrentLM's settings and weights, and whether a bucketing example wrote them.

    It returns None for another kind of file.
    """
    arrays = {re.sub("^arg:", "", name): array for name, array in saved.items()}
    names = " ".join(arrays)
    by_sentence = "embed_weight" in arrays
    embedding = _pop_only_match(arrays, r"(embed|embedding\d*|encoder)[_.]weight$")
    decoder = _pop_only_match(arrays, r"(pred|cls|decoder|dense\d*)[_.]weight$")
    bias = _pop_only_match(arrays, r"(pred|cls|decoder|dense\d*|embedding\d*)[_.]bias$")
    if embedding is None or bias is None:
        return None
    graph = _symbol_beside(place)
    _require_one_direction(arrays, graph, place)
    decoder = embedding if decoder is None else decoder
    try:
        vocab_size, embed = embedding.shape
        _, hidden = decoder.shape
        layers = _pop_layers(arrays, embed, hidden, graph, cell)
        vectors = [name for name, array in arrays.items() if len(array.shape) == 1]
        if by_sentence and vectors and not layers and not graph:
            raise LmbucketError(
                f"only its symbol can tell whether {vectors[0]} holds the recurrent layers; keep "
                "PREFIX-symbol.json beside PREFIX-0001.params, as MXNet saves them"
            )
        cell = _cell(layers, _activations(names, graph), cell, place)
    except LmbucketError as error:
        raise LmbucketError(f"{place}: {error}") from error
    except (LookupError, ValueError):
        return None
    _require_only_states(arrays, graph, place)
    if graph:
        _require_plain_stack(graph, place)
    weights = {"embedding.weight": embedding, "decoder.weight": decoder, "decoder.bias": bias}
    # The oldest example wrote its LSTM by hand.
    by_hand = cell == "lstm" and {"cls_weight", "l0_i2h_weight"} <= set(names.split())
    for depth, layer in enumerate(layers):
        for name, array in layer.items():
            weights[f"layers.{depth}.l0_{name}"] = _in_gluon_gate_order(array) if by_hand else array
    settings = {
        "vocab_size": vocab_size,
        "embed": embed,
        "hidden": hidden,
        "layers": len(layers),
        "cell": cell,
        "tie": np.array_equal(embedding, decoder),
    }
    return settings, weights, by_sentence


def read_vocabulary(path: Path, size: int, by_sentence: bool) -> tuple[Vocabulary, ContextRule]:
    """Returns the vocabulary in a JSON map from word to id, and the model's rule of context.

    The bucketing examples put nothing before a sentence, and end it with their padding, which they
    call "\\n" or " "; padding of -1 was never a target.
    """
    ids = decode_json(read_text(path), path)
    if isinstance(ids, list):
        ids = {word: number for number, word in enumerate(ids)}
    if not isinstance(ids, dict) or any(type(number) is not int for number in ids.values()):
        raise LmbucketError(f"{path} must be a JSON map from each word to its id")
    words = {number: word for word, number in ids.items() if number >= 0}
    if by_sentence and "\n" not in ids:
        words.setdefault(0, "\n")
    is_whole = size - 1 <= len(words) <= size and max(words, default=0) < size
    if not is_whole or len(set(ids.values())) < len(ids):
        raise LmbucketError(
            f"{path} has {len(ids):,} words, and the model {size:,}, with an id each; give the "
            "vocabulary that it was trained with"
        )
    tokens = [words.get(number, "<pad>") for number in range(size)]
    specials = find_specials(tokens)
    if by_sentence or "\n" in ids:
        specials["eos"] = next((name for name in ("\n", " ", EOS) if name in tokens), None)
        return Vocabulary(tokens, **specials, opens=False), "sentence"
    if specials["eos"] is None:
        raise LmbucketError(
            f"{path} has no {EOS}; give the vocabulary that the model was trained with"
        )
    return Vocabulary(tokens, **specials, opens=True), "stream"
