"""A loaded encoder as a part of a user's block."""

import numpy as np
import pytest

from lmbucket import BucketingModule, LmbucketError, get_model, load_model
from lmbucket.backend import gluonnlp, mx
from tests.hub_variants import FIXTURES

IDS, LENGTHS = mx.nd.array([[2, 7, 8, 3], [2, 9, 3, 0]]), mx.nd.array([4, 3])
BERT = f"hf:{FIXTURES / 'bert-hub'}"


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_gluonnlps_classifier_trains_it_on_the_kernels(family):
    model, models = load_model(FIXTURES / f"{family}-hub"), gluonnlp().model
    before = model.embed("bees")
    inputs = [IDS, IDS * 0, LENGTHS] if family == "bert" else [IDS, LENGTHS]
    block = (models.BERTClassifier if family == "bert" else models.RoBERTaClassifier)(
        model.encoder()
    )
    block.classifier.initialize()
    assert not [name for name in block.collect_params() if "decoder" in name or "cls_" in name]
    module = BucketingModule(block)
    sequence = model.encoder(use_pooler=False)(*inputs).asnumpy()
    np.testing.assert_array_equal(sequence, model.block(IDS, IDS * 0, LENGTHS).asnumpy())
    module.fit([(*inputs, mx.nd.array([0, 1]))] * 4, optimizer_params={"learning_rate": 0.01})
    assert sum(swap.swapped and swap.operator == "Transformer" for swap in module.swaps) == 2
    assert np.abs(model.embed("bees") - before).max() > 1e-2


def test_the_switches_choose_gluonnlps_outputs():
    whole, vocabulary = get_model(BERT)
    inputs, positions = (IDS, IDS * 0, LENGTHS), mx.nd.array([[1], [1]])
    expected = whole.bert(*inputs, positions)
    assert vocabulary.tokens[2] == "[CLS]"
    for switches, outputs in [
        ({"use_decoder": True}, [0, 1, 2, 3]),
        ({"use_decoder": False, "use_classifier": False}, [0, 1]),
        ({"use_pooler": False}, [0, 3]),
    ]:
        found = get_model(BERT, **switches)[0](*inputs, positions)
        for array, number in zip(found, outputs, strict=True):
            np.testing.assert_array_equal(array.asnumpy(), expected[number].asnumpy())


def test_a_hub_name_takes_overrides_and_fresh_weights():
    trained, fresh = (get_model(BERT, pretrained=on, dropout=0.3)[0] for on in (True, False))
    assert trained.config.dropout == fresh.config.dropout == 0.3
    assert (trained.decoder.weight.data() != fresh.decoder.weight.data()).asnumpy().all()
    assert get_model(BERT, {"a": 0, "b": 6}, num_layers=1)[0].decoder.weight.shape == (7, 8)
    assert get_model(f"hf:{FIXTURES / 'gpt2-hub'}")[0].kind == "gpt"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"use_pooler": False, "use_classifier": True}, "reads the pooler"),
        ("xlm-roberta", {"use_pooler": True}, "have no pooler"),
        ("gpt2", {"use_decoder": False}, "has no encoder"),
        ("bert", {"dataset_name": "books"}, "leave out dataset_name"),
        ("bert", {"unit": 3}, "unknown setting"),
    ],
)
def test_what_cannot_be_heeded_is_refused(name, options, message):
    with pytest.raises(LmbucketError, match=message):
        get_model(f"hf:{FIXTURES / f'{name}-hub'}", **options)
