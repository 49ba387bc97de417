"""Our own Transformer operator: whole layers over padded features, on the packed kernels.

Its inputs are the features, any control, and then each part's parameters in the order of
`spec.parts()`. The control is a (batch, queries, keys) mask, or each query's (batch, queries)
number of visible keys.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, Literal

import numpy as np

from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.product import PackedMatrix
from lmbucket.models.graphs.flow import Flow
from lmbucket.models.graphs.graph import TRANSFORMER, Entry, own_operator
from lmbucket.models.graphs.indexing import whole_lengths
from lmbucket.models.graphs.kept import CannotKeep, Kept
from lmbucket.models.graphs.swaps.site import NotSwapped, Site, give_weights
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.layouts import Sight
from lmbucket.models.transformer.packed import PackedTransformer
from lmbucket.models.transformer.spec import Part, TransformerSpec
from lmbucket.models.transformer.tape import ParameterLookup

Layout = Literal["NTC", "TNC"]


def transformer_operator(
    features: Any,
    spec: TransformerSpec,
    parameters: Mapping[Part, Sequence[Any]],
    layout: Layout = "NTC",
    control: Any = None,
) -> Any:
    """Applies the operator to symbols, or to arrays that are being recorded.

    `parameters` has each part's pair, or a weight alone.
    """
    settings = asdict(spec) | {
        "layout": layout,
        "has_control": control is not None,
        "unbiased": sorted({part.name for part, pair in parameters.items() if len(pair) == 1}),
    }
    inputs = [features] if control is None else [features, control.astype("float32")]
    inputs += [parameter for part in spec.parts() for parameter in parameters[part]]
    return own_operator(TRANSFORMER, inputs, settings)[0]


def _new_workspace(_: Precision) -> Workspace:
    return Workspace()


def _new_layers(
    spec: TransformerSpec,
    scratch: PackedMatrix | None,
    workspace: Workspace | None,
    precision: Precision,
) -> PackedTransformer:
    return PackedTransformer(spec, precision, scratch, workspace)


class Transformer:
    def __init__(self, site: Site) -> None:
        node = site.node
        self._site = site
        self._output = site.number, 0
        defaults = {field.name: field.default for field in fields(TransformerSpec)}
        self._spec = TransformerSpec(
            **{name: node.setting(name, default) for name, default in defaults.items()}
        )
        self._is_time_major = node.setting("layout") == "TNC"
        self.inputs = self.float_inputs = node.inputs
        self._data, *self._weights = node.inputs
        self.control = self._weights.pop(0) if node.setting("has_control") else None
        self._pairs = _by_part(self._spec, self._weights, node.setting("unbiased"))
        shape = site.shapes[self._data]
        if len(shape) != 3 or shape[2] != self._spec.width:
            raise NotSwapped(f"its input has the shape {shape}")
        self._rows, self._steps = (shape[1], shape[0]) if self._is_time_major else shape[:2]
        by_query = self._rows, self._steps
        self._has_mask = bool(self.control) and len(site.shapes[node.inputs[1]]) == 3
        if self.control and site.shapes[self.control] not in (by_query, (*by_query, self._steps)):
            raise NotSwapped(f"its mask has the shape {site.shapes[self.control]}")

    @property
    def mask(self) -> Entry | None:
        """The control, if it is one that MXNet's own layer would send a gradient to."""
        return self.control if self._has_mask else None

    @property
    def reason(self) -> str:
        """Why it reads padding whatever comes after it, or "" if it need not."""
        return "" if self.control or self._spec.causal else "it has no valid_length or mask"

    def _by_row(self, array: np.ndarray) -> np.ndarray:
        """Turns an array from the operator's layout to (batch, time, ...), or back."""
        return array.swapaxes(0, 1) if self._is_time_major else array

    def _visible(self, flow: Flow) -> np.ndarray:
        """Returns, for each (batch, time) query, how far into its row it sees."""
        key = self, "visible"
        if key not in flow.saved:
            counts = np.arange(1, self._steps + 1, dtype=np.int32)
            if self.mask:
                visible = ((flow.view(self.mask) != 0) * counts).max(-1)
            elif self.control:
                visible = whole_lengths(flow.view(self.control), self._steps)
            else:
                visible = counts if self._spec.causal else counts[-1]
            flow.saved[key] = np.broadcast_to(visible, (self._rows, self._steps))
        return flow.saved[key]

    def input_rows(self, wanted: np.ndarray, flow: Flow) -> np.ndarray:
        """Returns a mask of each row's tokens, up to the last that a wanted one is or sees."""
        wanted = self._by_row(wanted)
        times = np.arange(self._steps)
        reach = np.maximum(self._visible(flow), times + 1)
        if not flow.kept:
            return self._by_row(times < (reach * wanted).max(1, keepdims=True))
        is_new = flow.kept.new_tokens(wanted)
        if (is_new & (reach > times + 1)).any():  # a later token would change what is kept
            raise CannotKeep
        return self._by_row(is_new)

    def _sight(self, flow: Flow, read: np.ndarray) -> Sight:
        """Returns what the tokens in the (batch, time) mask `read` see."""
        places = np.nonzero(read)
        row_ends = (read * np.arange(1, self._steps + 1)).max(1)
        # A token that is only a key may look past the others. Nothing reads what it finds.
        visible = np.minimum(self._visible(flow)[places], row_ends[places[0]])
        longest = row_ends.max()
        if not self.mask and visible.all():
            return Sight(visible)
        is_visible = np.arange(longest) < visible[:, None]
        mask = flow.view(self.mask)[places][:, :longest] if self.mask else is_visible
        if visible.all() and np.array_equal(mask, is_visible):
            return Sight(visible)
        return Sight(visible.clip(1), mask)

    def _layers(self, flow: Flow) -> PackedTransformer:
        """Weights with a version are kept packed. Passes that never go back share their buffers."""
        shared = self._site.kernels
        scratch = None if flow.versions else shared(Transformer, PackedMatrix)
        workspace = None if flow.learned else shared(Transformer, _new_workspace)
        layers = self._site.kernel(_new_layers, self._spec, scratch, workspace)
        return give_weights(layers, flow, self._weights, self._lookup(flow.array))

    def _lookup(self, array_of: Callable[[Entry], np.ndarray]) -> ParameterLookup:
        return lambda part: [array_of(entry) for entry in self._pairs[part]]

    def forward(self, flow: Flow) -> None:
        out = flow.values[self._output] = np.zeros(flow.shapes[self._data], np.float32)
        wanted = flow.wanted.get(self._site.number, np.ones(out.shape[:2], bool))
        read = self._by_row(self.input_rows(wanted, flow))
        wanted = self._by_row(wanted)
        if not read.any():
            return
        lengths = read.sum(1)
        is_output = wanted[read]
        cache = self._cache(flow.kept) if flow.kept else None
        layers = self._layers(flow)
        self._by_row(out)[wanted] = layers.forward(
            np.ascontiguousarray(self._by_row(flow.view(self._data))[read]),
            lengths[lengths > 0],
            None if is_output.all() else np.flatnonzero(is_output),
            flow.seed_of(self._site.number),
            cache,
            sight=self._sight(flow, read),
            learns=bool(flow.learned),
        )
        flow.saved[self] = layers, read, wanted
        if flow.kept and cache:
            self._remember(flow.kept, cache)

    def backward(self, flow: Flow) -> None:
        d_output = flow.take_gradient(self._output)
        if d_output is None or self not in flow.saved or self._output not in flow.learned:
            return
        layers, read, wanted = flow.saved.pop(self)
        d_tokens = layers.backward(self._by_row(d_output)[wanted], self._lookup(flow.gradient))
        places = np.nonzero(read)
        flow.add_rows(self._data, places[::-1] if self._is_time_major else places, d_tokens)

    def _cache(self, kept: Kept) -> KVView:
        """Returns each text's remembered keys and values, each followed by room for the new."""
        shape = self._spec.layers, kept.ends.sum(), 2 * self._spec.key_width
        tables = np.empty(shape, np.float32)
        is_new = np.ones(shape[1], bool)
        starts = np.cumsum(kept.ends) - kept.ends
        for start, first, memory in zip(starts, kept.firsts, kept.before, strict=True):
            if first:
                tables[:, start : start + first] = memory[self._site.place]
                is_new[start : start + first] = False
        key_counts = kept.ends[kept.ends > 0]
        return KVView(list(tables), np.flatnonzero(is_new), key_counts, np.arange(shape[1]))

    def _remember(self, kept: Kept, cache: KVView) -> None:
        by_text = np.split(np.stack(cache.tables), np.cumsum(kept.ends)[:-1], axis=1)
        for memory, keys_and_values in zip(kept.after, by_text, strict=True):
            memory[self._site.place] = keys_and_values


def _by_part(
    spec: TransformerSpec, weights: Sequence[Entry], unbiased: Collection[str]
) -> dict[Part, list[Entry]]:
    entries = iter(weights)
    return {
        part: [next(entries)] if part.name in unbiased else [next(entries), next(entries)]
        for part in spec.parts()
    }
