"""The ids that a graph's tables are asked for, against the same expressions on arrays."""

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.models.graphs.graph import ArraySpec, SymbolGraph
from lmbucket.models.graphs.lookups import Lookups

IDS = np.arange(15, dtype=np.float32).reshape(3, 5) * 2
WEIGHTS = {"words": (10, 4), "table": (7, 4)}


def lookups_of(symbol, **options):
    graph = SymbolGraph.parse(symbol.tojson())
    kinds = {name: ArraySpec(shape, np.float32) for name, shape in WEIGHTS.items()}
    kinds |= {name: ArraySpec(IDS.shape, np.float32) for name in ("data", "data1")}
    return Lookups(graph, *graph.infer(kinds), **options)


def two_tables(derive):
    """A word table, and a second that reads `derive(F, ids, activations)`."""
    ids = mx.sym.var("data")
    words = mx.sym.Embedding(ids, mx.sym.var("words"), 10, 4)
    second = mx.sym.Embedding(derive(mx.sym, ids, words), mx.sym.var("table"), 7, 4)
    return mx.sym.Group([words, second])


FROM_VALUES = {
    "sum": lambda F, ids, _: ids + 1,
    "slice": lambda F, ids, _: F.slice_axis(ids.transpose(), axis=0, begin=1, end=None),
    "second output": lambda F, ids, _: F.split(ids, 3, axis=0)[1],
    "real tokens": lambda F, ids, _: F.cumsum(ids > 4, axis=1),
    "with a shape": lambda F, ids, h: F.broadcast_add(ids, F.contrib.arange_like(h, axis=1)),
}
FROM_SHAPES = {
    "arange": lambda F, *_: F.arange(9),
    "arange_like": lambda F, _, h: F.contrib.arange_like(h, axis=1),
    "ones_like": lambda F, _, h: F.cumsum(F.ones_like(h.sum(axis=2)), axis=1) - 1,
    "zeros_like": lambda F, ids, _: F.zeros_like(ids).astype("int32") + 8,
    "slice_like": lambda F, _, h: F.slice_like(F.arange(99).reshape((1, -1)), h, axes=1),
}


@pytest.fixture
def calls(monkeypatch):
    """The runs of MXNet's cached graphs."""
    runs, call = [], mx.nd.CachedOp.__call__
    monkeypatch.setattr(mx.nd.CachedOp, "__call__", lambda *given: runs.append(1) or call(*given))
    return runs


@pytest.mark.parametrize("name", [*FROM_VALUES, *FROM_SHAPES])
def test_derived_ids_are_those_of_arrays(name, calls):
    derive = (FROM_VALUES | FROM_SHAPES)[name]
    lookups = lookups_of(two_tables(derive))
    for ids in (IDS, IDS[::-1] + 3):
        words, second = lookups({"data": ids})
        assert words[:2] == ("words", 10) and words.ids is ids
        assert second[:2] == ("table", 7)
        expected = derive(mx.nd, mx.nd.array(ids), mx.nd.ones((3, 5, 4)))
        np.testing.assert_array_equal(second.ids, expected.asnumpy())
    runs_needed = 0 if name == "arange_like" else 1 if name in FROM_SHAPES else 2
    assert len(calls) == runs_needed


@pytest.mark.parametrize(
    "derive",
    [
        lambda F, _, h: h.argmax(axis=2),
        lambda F, ids, _: ids + F.var("data1"),
        lambda F, ids, _: ids * (F.random.uniform_like(ids) > 0.5),
    ],
    ids=["a parameter", "a variable that is not given", "a draw"],
)
def test_ids_that_cannot_be_known_are_left_out(derive, calls):
    assert [lookup.table for lookup in lookups_of(two_tables(derive))({"data": IDS})] == ["words"]
    assert not calls


def test_a_table_under_dropout_keeps_its_name():
    symbol = mx.sym.Embedding(mx.sym.var("data"), mx.sym.Dropout(mx.sym.var("words")), 10, 4)
    assert [lookup[:2] for lookup in lookups_of(symbol)({"data": IDS})] == [("words", 10)]


def test_take_counts_when_asked_and_where_it_clips():
    table, ids = mx.sym.var("table"), mx.sym.var("data")
    symbol = mx.sym.Group([table.take(ids, axis=1), table.take(ids, mode="wrap")])
    assert not list(lookups_of(symbol)({"data": IDS}))
    assert [lookup[:2] for lookup in lookups_of(symbol, with_take=True)({"data": IDS})] == [
        ("table", 4)
    ]


def test_numpy_operators():
    with mx.util.np_shape(True), mx.util.np_array(True):
        ids, words, table = (mx.sym.var(n).as_np_ndarray() for n in ("data", "words", "table"))
        hidden = mx.sym.npx.embedding(ids.T + 1, words, 10, 4)
        counted = mx.sym.np.cumsum(mx.sym.np.ones_like(hidden.sum(axis=2)), axis=0)
        outputs = [
            mx.sym.npx.embedding(positions, table, 7, 4)
            for positions in (counted, mx.sym.npx.arange_like(hidden, axis=0))
        ]
        lookups = lookups_of(mx.sym.Group([output.as_nd_ndarray() for output in outputs]))
        shifted, by_sum, by_range = (lookup.ids for lookup in lookups({"data": IDS}))
    np.testing.assert_array_equal(shifted, IDS.T + 1)
    np.testing.assert_array_equal(by_sum, np.ones((5, 3)).cumsum(0))
    np.testing.assert_array_equal(by_range, np.arange(5))
