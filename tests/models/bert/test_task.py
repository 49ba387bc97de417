from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from lmbucket.backend import mx
from lmbucket.batching.pairs.documents import DocumentPairStream
from lmbucket.batching.pairs.labelled_stream import LabelledPairStream
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.models.bert.metrics import area_under_curve, mean_reciprocal_rank
from lmbucket.models.bert.task import BertTask
from lmbucket.models.weights import get_weights, named_parameters, set_weights
from tests.bert_support import TOKENIZER, store_of, tiny_network

CPU = mx.cpu()
SCALES = {"masked_words": 0.3, "next_sentence": 0.7, "relevance": 0.2, "ranking": 0.5}


def documents(folder, text=None, **options):
    masker = TokenMasker.from_tokenizer(TOKENIZER)
    return DocumentPairStream(store_of(folder, text), masker, max_length=32, **options)


def labelled(folder, **options):
    rows = (f"w{n // 3}\t{f'w{n} ' * (1 + n % 5)}\t{int(n % 3 == 1)}\n" for n in range(21))
    (folder / "pairs.tsv").write_text("query\tpassage\tlabel\n" + "".join(rows))
    return LabelledPairStream(folder / "pairs.tsv", TOKENIZER, max_length=32, **options)


def task_for(contexts=None, use_kernels=True, **changes):
    network = tiny_network(contexts, **changes)
    network.collect_params().setattr("grad_req", "add")
    return BertTask(network, use_kernels=use_kernels)


def gradients(task):
    parameters = named_parameters(task.block).items()
    return {name: sum(g.asnumpy() for g in own.list_grad()) for name, own in parameters}


def assert_close(found, expected):
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_losses_and_gradients_are_those_of_gluonnlps_whole_model(tmp_path, use_kernels):
    batch, task, plain = (
        documents(tmp_path).batch_at(0),
        task_for(use_kernels=use_kernels),
        task_for(),
    )
    sums = task.accumulate(batch, CPU, SCALES, 0)

    own = {name: mx.nd.array(array[: -batch.pad]) for name, array in batch.arrays.items()}
    arguments = (own[name] for name in ("inputs", "segments", "lengths", "masked_positions"))
    with mx.autograd.record():
        _, _, pair_logits, word_logits = plain.block.bert(*arguments)
        words = -(
            word_logits.log_softmax().pick(own["masked_labels"]) * own["masked_weights"]
        ).sum()
        pairs = -pair_logits.log_softmax().pick(own["pair_labels"]).sum()
        total = 0.3 * words + 0.7 * pairs
    total.backward()
    expected = {"masked_words": words.asscalar(), "next_sentence": pairs.asscalar()}
    assert sums == pytest.approx(expected, rel=1e-5)
    assert_close(gradients(task), gradients(plain))


@pytest.mark.parametrize("head", ["relevance", "ranking"])
def test_a_pair_heads_gradient_matches_finite_differences(tmp_path, head):
    batch, task = labelled(tmp_path, ranking=head == "ranking").batch_at(0), task_for()
    task.accumulate(batch, CPU, {head: 1.0}, 0)
    found, weights = gradients(task), get_weights(task.block)
    assert found[f"{head}.weight"].any()
    norm = np.sqrt(sum((own**2).sum() for own in found.values()))
    losses = []
    for step in (2e-3, -2e-3):
        set_weights(task.block, {n: w + step * found[n] / norm for n, w in weights.items()}, "")
        losses.append(task.measure(batch, CPU)["label_nll"])
    assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize(
    "changes",
    [{}, {"roberta": True, "activation": "approx_gelu", "head_activation": "relu", "layers": 1}],
)
def test_the_kernels_give_the_stock_gradients_for_every_task(tmp_path, changes):
    streams = [documents(tmp_path, pairing="none" if changes else "next"), labelled(tmp_path)]
    packed, stock = (task_for(use_kernels=use_kernels, **changes) for use_kernels in (True, False))
    assert (packed.uses_operators(CPU), stock.uses_operators(CPU)) == (False, True)
    for stream in (*streams, labelled(tmp_path, ranking=True)):
        found, expected = (
            t.accumulate(stream.batch_at(0), CPU, SCALES, 0) for t in (packed, stock)
        )
        assert found == pytest.approx(expected, rel=1e-5)
        assert_close(gradients(packed), gradients(stock))


def test_shards_on_two_contexts_add_up_to_the_batch_even_if_all_filler(tmp_path):
    contexts = [mx.cpu(0), mx.cpu(1)]
    batch, whole, split = (
        documents(tmp_path, batch_size=3).batch_at(0),
        task_for(),
        task_for(contexts),
    )
    whole.accumulate(batch, CPU, SCALES, 0)
    for rank in range(4):
        split.accumulate(batch.shard(rank, 4), contexts[rank % 2], SCALES, 0)
    assert_close(gradients(split), gradients(whole))


def test_rows_of_special_tokens_alone_weigh_nothing(tmp_path):
    batch, task = documents(tmp_path, "[MASK] unknown\n", pairing="none").batch_at(0), task_for()
    assert task.counts(batch) == task.accumulate(batch, CPU, SCALES, 0) == {"masked_words": 0}
    assert not any(own.any() for own in gradients(task).values())
    assert task.metrics("", task.measure(batch, CPU)) == {"loss": 0}


def measured(task, stream, ranks=1):
    sums = Counter()
    for batch in stream.epoch():
        for rank in range(ranks):
            for name, value in task.measure(
                replace(batch, source="a").shard(rank, ranks), CPU
            ).items():
                sums[name] += value
    return task.metrics("a", sums)


def test_ranking_metrics_do_not_depend_on_batches_or_shards(tmp_path):
    task = task_for()
    expected = measured(task, labelled(tmp_path, shuffle=False))
    assert {"auc", "mean_reciprocal_rank"} < set(expected) and expected["pairs"] == 21
    small = labelled(tmp_path, shuffle=False, batch_size=4)
    assert measured(task, small, ranks=3) == pytest.approx(expected, rel=1e-5)


def test_a_uniform_model_and_the_unigram_loss_are_measured_on_the_same_words(tmp_path):
    network, stream = tiny_network(), documents(tmp_path, shuffle=False)
    network.decoder.weight.set_data(mx.nd.zeros((35, 8)))
    batch = stream.batch_at(0)
    labels = batch["masked_labels"][batch["masked_weights"] > 0]
    metrics = measured(BertTask(network, unigrams={"a": np.arange(35.0)}), stream)
    assert metrics["masked_word_loss"] == pytest.approx(np.log(35))
    assert (metrics["unigram_loss"], metrics["masked_words"]) == (labels.mean(), len(labels))


def test_auc_counts_pairs():
    generator = np.random.default_rng(0)
    scores, labels = generator.integers(5, size=40), generator.integers(2, size=40)
    wins = [(a > b) + (a == b) / 2 for a in scores[labels == 1] for b in scores[labels == 0]]
    assert area_under_curve(scores, labels) == pytest.approx(np.mean(wins))
    assert area_under_curve(scores, labels * 0) is None


def test_reciprocal_ranks_by_hand():
    # Third; first of two relevant; tied, so second; a query with nothing relevant.
    scores = np.array([3, 2, 1, 9, 8, 7, 5, 5, 4.0])
    labels = np.array([0, 0, 1, 1, 0, 1, 1, 0, 0])
    groups = np.array([0, 0, 0, 1, 1, 1, 2, 2, 3])
    assert mean_reciprocal_rank(scores, labels, groups) == pytest.approx((1 / 3 + 1 + 1 / 2) / 3)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_gradients(tmp_path):
    batch, on_cpu, on_gpu = documents(tmp_path).batch_at(0), task_for(), task_for([mx.gpu()])
    on_cpu.accumulate(batch, CPU, SCALES, 0)
    on_gpu.accumulate(batch, mx.gpu(), SCALES, 0)
    assert_close(gradients(on_gpu), gradients(on_cpu))
