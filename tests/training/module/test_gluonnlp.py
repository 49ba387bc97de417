"""GluonNLP's models, as their owners have them, with only the training loop replaced."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError, WindowIter, load_model
from lmbucket.backend import gluonnlp, mx
from lmbucket.models.weights import get_weights
from tests.training.module.blocks import Hybrid, rnn
from tests.training.module.test_kept_fit import SAMPLE, WORDS, Stop

nlp = gluonnlp()
pytestmark = [
    pytest.mark.usefixtures("no_report"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
IDS = [np.random.default_rng(n).integers(4, 12, 3 + n % 6).tolist() for n in range(24)]
TEXT = np.concatenate(IDS)


def standard(rate=0.2, words=12):
    return nlp.model.train.StandardRNN("lstm", words, 8, 8, 2, dropout=rate, tie_weights=True)


def awd(rate=0.2, words=12):
    return nlp.model.train.AWDRNN("lstm", words, 6, 8, 2, True, *[rate] * 5)


def translator(rate=0.1):
    vocabulary = nlp.Vocab({str(word): 1 for word in range(8)})
    parts = nlp.model.transformer.get_transformer_encoder_decoder(
        num_layers=1, num_heads=2, units=8, hidden_size=16, dropout=rate
    )
    return nlp.model.translation.NMTModel(
        vocabulary, vocabulary, *parts, embed_size=8, share_embed=True, tie_weights=True
    )


def classifier(rate=0.1):
    encoder = nlp.model.BERTEncoder(
        num_layers=1, units=8, hidden_size=16, max_length=16, num_heads=2, dropout=rate
    )
    bert = nlp.model.BERTModel(encoder, 12, 2, 8, 8, use_decoder=False, use_classifier=False)
    block = nlp.model.BERTClassifier(bert, 2, dropout=rate)
    block.hybridize(static_alloc=True)
    return block


def windows(states=None):
    return WindowIter(TEXT, 3, 7, init_states=states)


def pairs():
    return BucketSentenceIter.from_sentences(
        IDS, 6, targets=[ids[::-1] for ids in IDS], with_lengths=True, layout="NT", num_buckets=2
    )


def bert_loader():
    """As GluonNLP's script for fine-tuning has it. Class 0 is common, and ids are padded with 0."""
    examples = [
        (np.array(ids), np.arange(len(ids)) // 3 % 2, len(ids), np.array([ids[0] % 2], "int32"))
        for ids in IDS
    ]
    pad, stack = nlp.data.batchify.Pad(pad_val=0), nlp.data.batchify.Stack()
    sampler = nlp.data.FixedBucketSampler(list(map(len, IDS)), 6, num_buckets=2, shuffle=True)
    batchify = nlp.data.batchify.Tuple(pad, pad, stack, stack)
    return mx.gluon.data.DataLoader(examples, batch_sampler=sampler, batchify_fn=batchify)


AWD_STATES = [(f"{name}{n}", (1, 3, width)) for n, width in enumerate((8, 6)) for name in "hc"]
# The block, its data, and an operator that runs on the kernels, if it can be traced.
MODELS = {
    "StandardRNN": (standard, lambda: windows([(name, (2, 3, 8)) for name in "hc"]), "RNN"),
    "AWDRNN": (awd, lambda: windows(AWD_STATES), "RNN"),
    "AWDRNN, its own states": (awd, windows, "RNN"),
    "NMTModel": (translator, pairs, None),
    "BERTClassifier": (classifier, bert_loader, "Embedding"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_validates_and_resumes_bit_for_bit(name, tmp_path, caplog):
    make_block, make_data, swapped = MODELS[name]

    def fit(out, stop=None):
        module = BucketingModule(make_block())

        def callback(_):
            if module.steps == stop:
                raise Stop

        kept = {"out": out, "checkpoint_every": 1} if out else {}
        rates = {"optimizer": "adamw", "optimizer_params": {"learning_rate": 0.03}, "clip": 1}
        module.fit(
            make_data(), make_data(), num_epoch=4, batch_end_callback=callback, **rates, **kept
        )
        return module

    unbroken = fit(None)
    first, *_, last = unbroken.history
    assert last["valid_nll"] < first["valid_nll"]
    assert caplog.text.count("runs on arrays") == (swapped is None)
    assert not swapped or any(swap.operator == swapped and swap.swapped for swap in unbroken.swaps)
    for stop in (3, unbroken.steps // 2 + 2):
        with pytest.raises(Stop):
            fit(tmp_path, stop)
    resumed = fit(tmp_path, stop=1)
    np.testing.assert_equal(get_weights(resumed.block), get_weights(unbroken.block))
    assert resumed.history == unbroken.history


def by_its_owners_loop(block, data):
    """An epoch of SGD. Returns the summed loss."""
    trainer, total = mx.gluon.Trainer(block.collect_params(), "sgd", {"learning_rate": 0.5}), 0.0
    states = block.begin_state(batch_size=3, func=mx.nd.zeros)

    def detached(nest):
        return (
            [detached(part) for part in nest] if isinstance(nest, list | tuple) else nest.detach()
        )

    for batch in data:
        real = batch.label[0].astype("float32") >= 0
        with mx.autograd.record():
            logits, states, *_ = block(batch.data[0], detached(states))
            loss = -(logits.log_softmax().pick(batch.label[0]) * real).sum()
        loss.backward()
        trainer.step(real.sum().asscalar())
        total += loss.asscalar()
    return total


@pytest.mark.parametrize("name", ["StandardRNN", "AWDRNN", "AWDRNN, its own states"])
def test_a_language_model_learns_as_in_its_owners_loop(name):
    make_block, make_data, _ = MODELS[name]
    ours, theirs = make_block(0), make_block(0)
    for block in (ours, theirs):
        mx.random.seed(0)
        block.initialize(mx.init.Normal(0.7))
        block(mx.nd.ones((1, 1)))
    (epoch,) = BucketingModule(ours).fit(
        make_data(), optimizer="sgd", optimizer_params={"learning_rate": 0.5}
    )
    assert epoch["nll"] == pytest.approx(by_its_owners_loop(theirs, windows()), rel=1e-5)
    for key, weights in get_weights(theirs).items():
        np.testing.assert_allclose(get_weights(ours)[key], weights, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("options", [{}, {"kernels": False}, {"hybridize": False}])
def test_weight_drop_masks_the_weight_and_its_gradient_alike(options):
    block = Hybrid(lambda s, F, x: s.decoder(s.rnn(x)), 12, rnn=rnn.LSTM(8, input_size=8))
    nlp.model.utils.apply_weight_drop(block, ".*h2h_weight", 0.5)
    block.initialize(mx.init.Normal(0.5))
    weight, masks = block.rnn._reg_params["l0_h2h_weight"], []
    before = weight.data().asnumpy()
    module = BucketingModule(block, **options)
    module.fit(
        windows(),
        num_batch=2,
        optimizer="sgd",
        optimizer_params={"learning_rate": 1},
        batch_end_callback=lambda _: masks.append(weight.grad().asnumpy() != 0),
    )
    assert all(0.35 < mask.mean() < 0.65 for mask in masks) and (masks[0] != masks[1]).any()
    assert np.array_equal(weight.data().asnumpy() != before, masks[0] | masks[1])


def test_a_tied_decoder_that_is_called_for_prediction_keeps_the_words_that_were_dropped():
    block = nlp.model.train.AWDRNN("lstm", 12, 6, 8, 1, True, 0, 0, 0, 0, drop_e=0.5)
    module = BucketingModule(block)
    module.fit(windows(), num_batch=1, initializer=mx.init.Normal(0.5))
    assert all(swap.swapped for swap in module.swaps)
    assert block.decoder[0].weight.grad().asnumpy().any(axis=1).all()


@pytest.mark.parametrize("make", [standard, awd])
def test_a_language_model_is_stored_and_scores_a_text_as_one_stream(make, tmp_path):
    data = WindowIter.from_corpus(SAMPLE, 1, 40)
    module = BucketingModule(make(words=WORDS))
    module.fit(data, out=tmp_path, initializer=mx.init.Normal(0.5))
    assert load_model(tmp_path).evaluate(SAMPLE)["nll"] == pytest.approx(
        module.score(data)["nll"], rel=1e-5
    )
    assert not data.init_states


def test_states_may_be_nested_by_the_iterator_and_must_come_back_in_order():
    def stacked(order):
        def body(self, F, flow, states):
            flow, lower = self.rnn(flow, states[0])
            flow, upper = self.second(flow, states[1])
            return self.decoder(flow), [lower, upper][::order]

        block = Hybrid(body, 12, rnn=rnn.LSTM(8), second=rnn.LSTM(6))
        return BucketingModule(block).fit(windows([AWD_STATES[:2], AWD_STATES[2:]]))

    assert stacked(1)[0]["tokens"] == len(TEXT) - 1
    with pytest.raises(LmbucketError, match="in the order of init_states"):
        stacked(-1)
