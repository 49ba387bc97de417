"""States that are nested by layer."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket import BucketSentenceIter, DummyIter, LmbucketError, WindowIter
from lmbucket.backend import mx

FORMS = [lambda name, shape: (name, shape), lambda name, shape: [name, list(shape)], mx.io.DataDesc]
NESTS = st.lists(st.recursive(st.sampled_from(FORMS), st.lists, max_leaves=6), max_size=3)


def replaced(nest, make):
    return [replaced(entry, make) if isinstance(entry, list) else make(entry) for entry in nest]


@given(NESTS)
def test_states_are_served_flat_and_their_nest_is_kept(forms):
    shapes = []

    def state(form):
        shapes.append((2, len(shapes) + 1))
        return form(f"state{len(shapes)}", shapes[-1])

    states, numbers = replaced(forms, state), count()
    nesting = replaced(forms, lambda form: next(numbers))
    sentences = BucketSentenceIter.from_sentences([[1, 2, 3]], 2, init_states=states)
    for data in (sentences, WindowIter(range(9), 2, 3, init_states=states), DummyIter(sentences)):
        assert data.state_nesting == nesting
        assert [description.shape for description in data.init_states] == shapes
        assert [description.shape for description in data.provide_data[1:]] == shapes
        assert [array.shape for array in next(data).data[1:]] == shapes


def test_the_nest_follows_an_assignment_and_a_bad_state_in_it_is_named():
    data = WindowIter(range(9), 2, 3, init_states=[("h", (2, 3)), ("c", (2, 3))])
    assert data.state_nesting == [0, 1]
    data.init_states = [data.init_states]
    assert data.state_nesting == [[0, 1]]
    with pytest.raises(LmbucketError, match=r"holds \('c', 3\)"):
        data.init_states = [[("h", (2, 3)), ("c", 3)]]
    with pytest.raises(LmbucketError, match="nested init_states"):
        data.state_nesting = [0, 1]
