"""A loader's `lengths` tell padding from data, whatever their values."""

from hypothesis import given
from hypothesis import strategies as st

from lmbucket import DataLoader

IDS = st.lists(st.integers(0, 2), max_size=5)
EXAMPLES = st.lists(st.tuples(IDS, st.integers(0, 3), st.just("text"), IDS), min_size=1, max_size=9)
NAMES = ("ids", "class", "text", "tags")


@given(EXAMPLES, st.sampled_from([(0, 1), (0, 3), (2, 3)]), st.integers(0, 2), st.booleans())
def test_lengths_are_those_of_the_batch_last_served(examples, placement, prefetch, as_dicts):
    rank, world_size = placement
    dataset = [dict(zip(NAMES, row, strict=True)) for row in examples] if as_dicts else examples
    loader = DataLoader(dataset, 4, rank=rank, world_size=world_size, prefetch=prefetch)
    assert loader.lengths is None
    for batch in loader:
        assert type(loader.lengths) is type(batch)
        ids, classes, texts, tags = map(loader.lengths.get, NAMES) if as_dicts else loader.lengths
        assert classes is None and texts is None
        for lengths, field in ((ids, 0), (tags, 3)):
            expected = [len(examples[n][field]) if n >= 0 else 0 for n in loader.index]
            assert lengths.tolist() == expected


def test_plain_lists_added_fields_and_a_collate_fn():
    lists = DataLoader([[1, 2], [3]], 2, is_test=True)
    added = DataLoader([{"src": [1, 2]}], 2, with_lengths=True)
    custom = DataLoader([[1, 2], [3]], 2, collate_fn=list)
    for loader in (lists, added, custom):
        next(iter(loader))
    assert lists.lengths.tolist() == [2, 1] and custom.lengths is None
    assert added.lengths["src"].tolist() == [2] and added.lengths["src_length"] is None
