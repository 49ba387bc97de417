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
from lmbucket.models.graphs.graph import Node, SymbolGraph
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


def _unflattened(flat: np.ndarray, cell: str, below: int, hidden: int) -> list[Layer]:
    """A fused cell's one vector, whose length tells how many layers it holds."""
    named = [name for name in GATES if name in cell.lower()][:1]
    readings = {}
    for name in named or ("lstm", "gru", "rnn"):
        rows = GATES[name] * hidden
        more, rest = divmod(len(flat) - rows * (below + hidden + 2), rows * (2 * hidden + 2))
        if more >= 0 and not rest:
            readings[name] = fused_shapes(rows, hidden, [below, *[hidden] * more])
    if len(readings) > 1:
        raise LmbucketError(
            f"its fused vector fits the cells {' and '.join(readings)} alike; put the cell's name "
            f"before the path, as in {next(iter(readings))}:FILE, or keep its symbol beside it"
        )
    return by_layer([flat], readings.popitem()[1])


def _fused_operators(graph: SymbolGraph | None) -> list[Node]:
    return [node for node in graph.nodes if node.op == "RNN"] if graph else []


def _fused_vectors(arrays: Arrays, graph: SymbolGraph | None, asked: str | None) -> dict[str, str]:
    """From the bottom layer up, each one's name and a text that may name its cell.

    A symbol shows them by their place. The time-major example calls its own `LSTM_bias`, to get
    past the initialisers.
    """
    if graph and (operators := _fused_operators(graph)):
        cells = {graph.nodes[node.inputs[1][0]].name: node.setting("mode") for node in operators}
        if cells.keys() <= arrays.keys():
            return {name: cell or name for name, cell in cells.items()}
    names = sorted((name for name in arrays if name.endswith("parameters")), key=_numbers)
    return {name: name if _NAMED_CELL.search(name) else asked or "" for name in names}


def _first_states(graph: SymbolGraph | None) -> set[str]:
    """The names of what the fused operators start from."""
    entries = (entry for node in _fused_operators(graph) for entry in node.inputs[2:])
    return {graph.nodes[number].name for number, _ in entries} if graph else set()


def _layers(
    arrays: dict[str, np.ndarray],
    embed: int,
    hidden: int,
    graph: SymbolGraph | None,
    asked: str | None,
) -> list[Layer]:
    """Takes them out of `arrays`, whether they lie gate by gate, cell by cell or fused."""
    gates: Any = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_PIECE.fullmatch, list(arrays))):
        layer, side, gate, kind = match.groups("")
        gates[layer][f"{side}_{kind}"][gate] = arrays.pop(match[0])
    layers = []
    for _, own in sorted(gates.items(), key=lambda item: _numbers(item[0])):
        ordered = {n: [own[n][g] for g in sorted(own[n], key=_GATE_ORDER.find)] for n in PARAMETERS}
        layers.append({name: np.concatenate(pieces) for name, pieces in ordered.items()})
    for name, cell in _fused_vectors(arrays, graph, asked).items():
        layers += _unflattened(arrays.pop(name), cell, hidden if layers else embed, hidden)
    return layers


def _taken(arrays: dict[str, np.ndarray], pattern: str) -> np.ndarray | None:
    found = [name for name in arrays if re.search(pattern, name)]
    return arrays.pop(found[0]) if len(found) == 1 else None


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
    """Weights cannot show a residual connection, but a symbol does."""
    nodes = graph.nodes
    products = {n for n, node in enumerate(nodes) if node.op in ("FullyConnected", "RNN")}

    def layers_read(number: int) -> set[str]:
        """Whose outputs reach a product's input without passing through another product."""
        reached = graph.upstream(
            nodes[number].inputs[:1], lambda n: nodes[n].inputs * (n not in products)
        )
        sources = (n for n in reached if n in products or nodes[n].op == "Embedding")
        return {re.sub("[ih]2h.*", "", nodes[nodes[n].inputs[1][0]].name) for n in sources}

    last_of_each = {nodes[number].inputs[1]: number for number in sorted(products)}
    if any(len(layers_read(number)) > 1 for number in last_of_each.values()):
        raise LmbucketError(
            f"the symbol beside {place} has a path round its recurrent layers, which the examples' "
            "have not; load it with mx.mod, or as a block into BucketingModule"
        )


def unnamed_activation(place: Path) -> str:
    return (
        "nothing says whether its cells use tanh or relu; write rnn: before the path for tanh, or "
        f"rnn_relu: for relu, as in rnn_relu:{place}"
    )


def _activations(names: str, graph: SymbolGraph | None) -> set[str]:
    """Those in its symbol, or else in the names of its arrays."""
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


def read_checkpoint(
    saved: Arrays, place: Path, cell: str | None
) -> tuple[dict[str, Any], Arrays, bool] | None:
    """A RecurrentLM's settings and weights, and whether a bucketing example wrote them; or None
    for another kind of file."""
    arrays = {re.sub("^arg:", "", name): array for name, array in saved.items()}
    names, by_sentence = " ".join(arrays), "embed_weight" in arrays
    embedding = _taken(arrays, r"(embed|embedding\d*|encoder)[_.]weight$")
    decoder = _taken(arrays, r"(pred|cls|decoder|dense\d*)[_.]weight$")
    bias = _taken(arrays, r"(pred|cls|decoder|dense\d*|embedding\d*)[_.]bias$")
    if embedding is None or bias is None:
        return None
    graph = _symbol_beside(place)
    reads_both_ways = any(node.setting("bidirectional") for node in _fused_operators(graph))
    if reads_both_ways or any(map(_BACKWARD.search, arrays)):
        raise LmbucketError(
            f"{place} holds a bidirectional model, which sees the words that it predicts; it "
            "cannot score or write text"
        )
    decoder = embedding if decoder is None else decoder
    try:
        (words, embed), (_, hidden) = embedding.shape, decoder.shape
        layers = _layers(arrays, embed, hidden, graph, cell)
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
    for name in _first_states(graph) & arrays.keys():
        if not np.any(arrays[name]):  # as ours are
            del arrays[name]
    if extra := [name for name in arrays if not re.search("begin_state|init_[ch]$", name)]:
        raise LmbucketError(f"{place} holds {extra[0]}, which the examples' models lack")
    if graph:
        _require_plain_stack(graph, place)
    weights = {"embedding.weight": embedding, "decoder.weight": decoder, "decoder.bias": bias}
    # The oldest example wrote its LSTM by hand, with the candidate before the forget gate.
    by_hand = cell == "lstm" and {"cls_weight", "l0_i2h_weight"} <= set(names.split())
    for depth, layer in enumerate(layers):
        for name, array in layer.items():
            if by_hand:
                array = np.concatenate([np.split(array, 4)[gate] for gate in (0, 2, 1, 3)])
            weights[f"layers.{depth}.l0_{name}"] = array
    sizes = {"vocab_size": words, "embed": embed, "hidden": hidden, "layers": len(layers)}
    return sizes | {"cell": cell, "tie": np.array_equal(embedding, decoder)}, weights, by_sentence


def read_vocabulary(path: Path, size: int, by_sentence: bool) -> tuple[Vocabulary, ContextRule]:
    """A JSON map from word to id. The bucketing examples put nothing before a sentence, and end it
    with their padding, which they call "\\n" or " "; padding of -1 was never a target."""
    ids = decode_json(read_text(path), path)
    ids = {word: number for number, word in enumerate(ids)} if isinstance(ids, list) else ids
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
    found = find_specials(tokens)
    if by_sentence or "\n" in ids:
        found["eos"] = next((name for name in ("\n", " ", EOS) if name in tokens), None)
        return Vocabulary(tokens, **found, opens=False), "sentence"
    if found["eos"] is None:
        raise LmbucketError(
            f"{path} has no {EOS}; give the vocabulary that the model was trained with"
        )
    return Vocabulary(tokens, **found, opens=True), "stream"
