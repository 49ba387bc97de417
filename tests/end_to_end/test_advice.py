"""The ways round MXNet's faults that the manual gives do get round them."""

from types import SimpleNamespace

import numpy as np
import pytest

from lmbucket import BucketSentenceIter
from lmbucket.backend import mx
from tests.end_to_end.test_docs import ROOT, examples


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("invalid_label", [0, -1])
def test_the_advised_perplexity_counts_real_labels_alone(axes, invalid_label):
    generator = np.random.default_rng(0)
    sentences = [generator.integers(1, 9, generator.integers(2, 9)) for _ in range(23)]
    bigrams = generator.normal(size=(9, 9))
    data = BucketSentenceIter.from_sentences(sentences, 4, [4, 8], invalid_label=invalid_label)

    def symbol(length):
        logits = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=9, name="bigram")
        label = mx.sym.var("softmax_label")
        if axes == 2:
            logits, label = logits.reshape((-1, 9)), label.reshape((-1,))
        output = mx.sym.SoftmaxOutput(logits, label, preserve_shape=axes == 3)
        return output, ["data"], ["softmax_label"]

    module = mx.mod.BucketingModule(symbol, data.default_bucket_key)
    module.bind(data.provide_data, data.provide_label, for_training=False)
    module.set_params({"bigram_weight": mx.nd.array(bigrams)}, {})
    (advice,) = (code for code in examples(ROOT / "docs/iterators.md") if "Perplexity" in code)
    names = {"mx": mx, "train": SimpleNamespace(invalid_label=invalid_label)}
    exec(advice, names)

    logprobs = bigrams - np.log(np.exp(bigrams).sum(axis=1, keepdims=True))
    losses = np.concatenate([-logprobs[ids[:-1], ids[1:]] for ids in sentences])
    ((_, perplexity),) = module.score(data, names["metric"])
    assert perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-5)


class LastSum(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.w = self.params.get("w", shape=(2, 3))

    def hybrid_forward(self, F, x, y, w):
        return w + x * (0.5 * F.tanh(y))


class InnerPrelu(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.prelu = mx.gluon.nn.PReLU()

    def hybrid_forward(self, F, x, y):
        return F.tanh(self.prelu(x * y))


@pytest.mark.parametrize(("make", "share"), [(LastSum, 0), (InnerPrelu, 0.25)])
def test_an_inlined_block_has_the_gradient_that_a_hybridized_one_loses(make, share):
    def gradient(active=True, **flags):
        block = make()
        block.initialize()
        block.hybridize(active, **flags)
        x, y = -mx.nd.ones((2, 3)), mx.nd.ones((2, 3))
        x.attach_grad()
        y.attach_grad()
        with mx.autograd.record():
            output = block(x, y)
        output.backward()
        (parameter,) = block.collect_params().values()
        return parameter.grad().sum().asscalar()

    whole = gradient(False)
    assert whole != 0 and gradient() == pytest.approx(share * whole)
    assert gradient(inline_limit=10**6) == pytest.approx(whole)
