"""A user's programs for MXNet and GluonNLP, which know nothing of lmbucket.

`python tests/compatibility/programs.py FILE` records their results. tests/fixtures holds those of
Python 3.11 with NumPy 1.23.5, where MXNet needs no help, in an environment without lmbucket.
"""

import gzip
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import gluonnlp as nlp
import mxnet as mx
import numpy as np

TWO, THREE, FOUR = np.int32(2), np.int64(3), np.int64(4)
WORDS = ["the", "sun", "is", "warm", "and", "the", "sea", "is", "cold", "and", "the", "end"]


def plain(value):
    """As nested lists and dicts, with the type and shape of each array."""
    if isinstance(value, mx.nd.NDArray):
        value = value.asnumpy()
    if isinstance(value, np.ndarray):
        return [value.dtype.name, list(value.shape), value.ravel().tolist()]
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def run(name):
    random.seed(0)
    np.random.seed(0)
    mx.random.seed(0)
    with mx.name.NameManager():
        return plain(PROGRAMS[name]())


def drawn(*shape):
    return mx.nd.array(np.random.uniform(-1, 1, shape))


def drawn_ids(stop, *shape):
    return mx.nd.array(np.random.randint(stop, size=shape))


def arrays():
    values, written = drawn(4, 6), mx.nd.zeros((FOUR, THREE))
    written[TWO:, :TWO] = np.float32(0.1)
    written[::THREE, TWO:] = drawn(2, 1)
    sparse = mx.nd.sparse.csr_matrix(([1.0, 2.0], [0, 2], [0, 1, 2]))  # finds its shape in NumPy
    return [
        written,
        sparse.asnumpy(),
        values[TWO:, ::THREE],
        values[[TWO, THREE]],
        mx.nd.reshape(values, [TWO, -1]),
        mx.nd.tile(values, reps=(TWO, 1)),
        mx.nd.moveaxis(values, [0], [-1]),
        mx.nd.random.normal(shape=(TWO, TWO)),
        values.sum(axis=(np.int8(0),), keepdims=np.True_),
        values.broadcast_to((FOUR, 6)),
        values * np.float32(0.1) + np.float64(1e-3),
        mx.gluon.utils.split_data(values, 3, batch_axis=1),
        mx.nd.contrib.MultiBoxPrior(drawn(1, 1, 1, 2), sizes=tuple(np.float32([0.1, 0.7]))),
    ]


def symbols():
    data = mx.sym.var("data", shape=(TWO, 1, FOUR, FOUR), __scales__=[np.float32(0.1)])
    pooled = mx.sym.Pooling(data, kernel=(TWO, TWO), name="np.pool")
    output = mx.sym.reshape(pooled, shape=(THREE, -1))
    nodes = json.loads(output.tojson())["nodes"]
    partitioned = output.optimize_for("MKLDNN", sizes=(TWO,))
    return nodes, partitioned.infer_shape(), output.eval(data=drawn(2, 1, 4, 4))


@mx.util.use_np
def numpy_interface():
    values = mx.np.array(np.random.uniform(size=(3, 4)))
    row = values[0]
    return [
        mx.np.zeros((TWO, THREE)),
        mx.np.full((TWO,), True),
        mx.np.pad(values, ((TWO, 0), (0, THREE)), mode="constant"),
        mx.np.resize(values, (TWO, TWO)),
        values[TWO:, :THREE],
        values[values > 0.5],
        values.reshape(TWO, -1).transpose((np.int64(1), 0)),
        [mx.np.product(row), mx.np.sometrue(row > 0.6), mx.np.round_(row, 1)],
        [bool(mx.np.alltrue(row > 0.5)), mx.np.msort(values), mx.np.in1d(values, row)],
        [mx.np.in1d(values, row, invert=True), mx.np.trapz(values, dx=0.5)],
        [np.sum(values), np.any(row > 0.6), np.prod(row), np.add(row, 1), np.cov(values)],
        [str(constant) for constant in (mx.np.PZERO, mx.np.NZERO, mx.np.NINF, mx.np.PINF)],
        [str(mx.np.NaN), str(mx.np.NAN), mx.np.bool is bool],
    ]


def files():
    header = mx.recordio.IRHeader(0, [1.5, 2.5], 7, 0)
    record = mx.recordio.pack(header, b"text")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        np.savetxt(table, np.arange(24).reshape(4, 6), delimiter=",")
        rows = mx.io.CSVIter(data_csv=str(table), data_shape=(TWO, THREE), batch_size=TWO)
        return record.hex(), mx.recordio.unpack(record)[0].label, [row.data[0] + 0 for row in rows]


def images():
    image = mx.nd.array(np.random.randint(256, size=(6, 6, 3)), dtype="uint8")
    jitter = {"rand_crop": True, "rand_mirror": True, "hue": 0.1, "pca_noise": 0.1, "mean": True}
    for augment in mx.image.CreateAugmenter((3, FOUR, FOUR), **jitter):
        image = augment(image)
    return image, mx.gluon.data.vision.transforms.Normalize(tuple(np.ones(3)))(drawn(3, 1, 1))


def checking_tools():
    symbol = mx.sym.tanh(mx.sym.var("data"))
    mx.test_utils.check_numeric_gradient(symbol, [drawn(2, 2)], numeric_eps=1e-2, atol=1e-2)
    mx.test_utils.check_symbolic_forward(symbol, [np.ones((2, 2))], [np.full((2, 2), np.tanh(1))])
    shape = mx.test_utils.rand_shape_nd(2)
    return mx.test_utils.rand_ndarray(shape), mx.test_utils.default_rtols()[np.dtype(bool)]


def store():
    shared, pulled = mx.kv.create("local"), mx.nd.zeros((TWO, THREE))
    shared.init(3, drawn(2, 3))
    shared.set_optimizer(mx.optimizer.SGD(learning_rate=np.float32(0.1)))
    shared.push(3, [drawn(2, 3), drawn(2, 3)])
    shared.pull(3, out=pulled)
    return pulled


def module():
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=THREE)
    model = mx.mod.Module(mx.sym.SoftmaxOutput(hidden, name="softmax"))
    data = mx.io.NDArrayIter(drawn(10, 4), drawn_ids(3, 10), batch_size=4, shuffle=True)
    model.fit(data, num_epoch=2)
    return model.score(data, ["acc", "ce"]), model.predict(data)


def bucketing_module():
    cell = mx.rnn.LSTMCell(3)

    def unrolled(length):
        embedded = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=3, name="embed")
        outputs, _ = cell.unroll(length, embedded, merge_outputs=True)
        logits = mx.sym.FullyConnected(outputs.reshape((-1, THREE)), num_hidden=9, name="logits")
        labels = mx.sym.var("softmax_label").reshape((-1,))
        return mx.sym.SoftmaxOutput(logits, labels, name="softmax"), ["data"], ["softmax_label"]

    sentences = [np.random.randint(1, 9, size=2 + number % 4).tolist() for number in range(24)]
    data = mx.rnn.BucketSentenceIter(sentences, 4, buckets=[THREE, np.int64(5)], invalid_label=0)
    model = mx.mod.BucketingModule(unrolled, data.default_bucket_key)
    model.fit(data, num_epoch=2, eval_metric=mx.metric.Perplexity(0))
    return model.score(data, mx.metric.Perplexity(0))


def estimator():
    from mxnet.gluon.contrib import estimator as fitting

    block = mx.gluon.nn.Dense(THREE)
    block.initialize()
    block.hybridize()
    trainer = mx.gluon.Trainer(block.collect_params(), "sgd")
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    fitter = fitting.Estimator(block, loss, trainer=trainer, context=mx.cpu())
    data = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(drawn(8, 4), drawn_ids(3, 8)), 4)
    stopper = fitting.EarlyStoppingHandler(fitter.train_metrics[0], patience=1)
    fitter.fit(data, epochs=3, event_handlers=[stopper])
    return block.weight.data(), stopper.best


def metric(name):
    options = {"perplexity": {"ignore_label": 0}, "top_k_accuracy": {"top_k": 2}}.get(name, {})
    measure = mx.metric.create(name, **options)
    for _ in range(5):
        labels, chances = drawn_ids(2, 8), drawn(8, 2).softmax()
        is_regression = name in ("mae", "mse", "rmse", "pearsonr")
        measure.update([labels], [chances[:, 0] if is_regression else chances])
    return measure.get(), measure.get_global()


def large_totals():
    """What is added to a total of 2**26, where float32 counts in eights."""
    loss, by_length = mx.metric.Loss(), nlp.metric.LengthNormalizedLoss()
    for size in (2**26, 1, 1, 1):
        loss.update(None, mx.nd.array([size]))
        by_length.update([None, mx.nd.array([size])], mx.nd.array([size]))
    totals = loss.sum_metric, loss.global_sum_metric, by_length.num_inst, by_length.global_num_inst
    return [float(total) - 2**26 for total in totals], json.dumps(loss.num_inst)


def masked_accuracy():
    measure = nlp.metric.MaskedAccuracy()
    measure.update([drawn_ids(3, 9)], [drawn(9, 3)], [drawn_ids(2, 9)])
    return measure.get()


def initializer(create):
    parameter = mx.gluon.Parameter("weight", shape=(FOUR, 1, TWO, TWO))
    parameter.initialize(create())
    # The signs of singular vectors differ between the LAPACKs that NumPy has come with.
    return parameter.data().abs() if create is mx.init.Orthogonal else parameter.data()


def optimizer(name):
    schedule = mx.lr_scheduler.CosineScheduler(5, base_lr=np.float32(0.1), warmup_steps=1)
    settings = {"learning_rate": schedule.base_lr, "clip_gradient": np.float32(0.8)}
    method = mx.optimizer.create(name, lr_scheduler=schedule, **settings)
    update, weights = mx.optimizer.get_updater(method), drawn(2, 3)
    for _ in range(4):
        update(0, drawn(2, 3), weights)
    return weights


def samplers():
    lengths = np.random.randint(1, 40, size=50)
    pairs = np.random.randint(1, 40, size=(50, 2)).tolist()
    bucketed = partial(nlp.data.FixedBucketSampler, batch_size=4, num_buckets=3, shuffle=True)
    schemes = nlp.data.ConstWidthBucket(), nlp.data.LinearWidthBucket(), nlp.data.ExpWidthBucket()
    made = [
        *(bucketed(lengths, ratio=0.5, bucket_scheme=scheme) for scheme in schemes),
        *(bucketed(pairs, bucket_scheme=scheme) for scheme in schemes),
        bucketed(lengths, batch_size=90, use_average_length=True, num_shards=2),
        nlp.data.SortedSampler(lengths),
        nlp.data.SortedBucketSampler(lengths, 4, mult=3, shuffle=True),
        nlp.data.SplitSampler(11, 3, 2, even_size=True),
    ]
    candidates = nlp.data.UnigramCandidateSampler(mx.nd.array([1, 2, 3]))
    candidates.initialize()
    return [list(sampler) for sampler in made], candidates(drawn(2, 3))


def batchify():
    functions = nlp.data.batchify
    rows = [np.arange(length, dtype=np.int32) for length in (2, 5, 3)]
    padded = functions.Pad(pad_val=-1, ret_length=True, round_to=FOUR)
    labelled = functions.Tuple(padded, functions.Stack())
    vocabulary = nlp.Vocab(nlp.data.count_tokens(WORDS))
    corpus = mx.gluon.data.SimpleDataset(WORDS)
    stream = nlp.data.SimpleDataStream([mx.gluon.data.SimpleDataset([WORDS[:5], WORDS[5:]])])
    return [
        labelled([(row, np.float32(len(row))) for row in rows]),
        padded([mx.nd.array(row) for row in rows]),
        padded([row.tolist() for row in rows]),
        functions.Dict({"ids": functions.List()})([{"ids": row} for row in rows]),
        functions.CorpusBatchify(vocabulary, TWO)(corpus)[:],
        list(functions.CorpusBPTTBatchify(vocabulary, THREE, TWO)(corpus)),
        list(functions.StreamBPTTBatchify(vocabulary, 3, 2, sampler="sequential")(stream)),
    ]


def word_contexts():
    sentences = [np.random.randint(9, size=length) for length in (4, 6)]
    create = partial(nlp.data.batchify.EmbeddingCenterContextBatchify, 4, 2, shuffle=False)
    fixed = partial(create, reduce_window_size_randomly=False)
    return [list(fixed(cbow=cbow)(sentences)) for cbow in (False, True)]


def vocabularies():
    counts = nlp.data.count_tokens(WORDS)
    vocabulary, pieces = nlp.Vocab(counts, min_freq=2), nlp.vocab.BERTVocab(counts + counts)
    transform = nlp.data.BERTSentenceTransform(nlp.data.BERTTokenizer(pieces), 9)
    hashes = nlp.vocab.create_subword_function("NGramHashes", num_subwords=1000)
    embedding = nlp.embedding.TokenEmbedding(allow_extend=True)
    embedding[WORDS[:2]] = drawn(2, 3)
    with tempfile.TemporaryDirectory() as folder:
        embedding.serialize(path := str(Path(folder, "vectors.npz")))
        vocabulary.set_embedding(nlp.embedding.TokenEmbedding.deserialize(path))
    return [
        nlp.Vocab.from_json(pieces.to_json()).idx_to_token,
        vocabulary[WORDS],
        vocabulary.to_tokens([2, 4]),
        vocabulary.embedding.idx_to_vec,
        transform(("The sun is hot", "the sea is cold")),
        hashes(["sun", "größe"]),
    ]


def language_model(create):
    model = create()
    model.initialize()
    return model(drawn_ids(7, 3, 2), model.begin_state(batch_size=TWO, func=mx.nd.zeros))[:2]


def bert():
    encoder = nlp.model.BERTEncoder(
        num_layers=1, units=4, hidden_size=8, max_length=6, num_heads=TWO
    )
    model = nlp.model.BERTModel(encoder, 7, 2, units=4, embed_size=4)
    model.initialize(mx.init.Normal(0.5))
    model.hybridize()
    return model(drawn_ids(7, 2, 5), drawn_ids(2, 2, 5), mx.nd.array([5, 3]), drawn_ids(3, 2, 2))


def beam_search():
    model = nlp.model.StandardRNN("gru", 7, 4, 4, 1, dropout=0, tie_weights=False)
    model.initialize(mx.init.Normal(1))

    def step(ids, states):
        logits, states = model(ids.expand_dims(0), [states.expand_dims(0)])
        return logits[0].log_softmax(), states[0][0]

    search = nlp.model.BeamSearchSampler(THREE, step, eos_id=0, max_length=4)
    return search(mx.nd.array([1, 2]), mx.nd.zeros((2, 4)))


METRICS = "acc top_k_accuracy f1 mcc perplexity mae mse rmse ce nll_loss pearsonr pcc loss"
OPTIMIZERS = (
    "sgd signum ftml lars lbsgd lamb dcasgd nag sgld adam adagrad rmsprop adadelta ftrl adamax "
    "nadam groupadagrad bertadam"
)
INITIALIZERS = {
    "uniform": mx.init.Uniform,
    "normal": mx.init.Normal,
    "orthogonal": mx.init.Orthogonal,
    "xavier": mx.init.Xavier,
    "msra": mx.init.MSRAPrelu,
    "bilinear": mx.init.Bilinear,
    "constant": partial(mx.init.Constant, np.float64(0.1)),
    "highway": nlp.initializer.HighwayBias,
}
LANGUAGE_MODELS = {
    "standard": partial(nlp.model.StandardRNN, "lstm", 7, 4, 4, 2, 0, True),
    "awd": partial(nlp.model.AWDRNN, "lstm", 7, 4, 5, 2, True, 0, 0, 0, 0, 0),
    "big": partial(nlp.model.BigRNN, 7, 4, 5, 1, 3),
}
PROGRAMS = {
    **{
        program.__name__.replace("_", " "): program
        for program in (
            *(arrays, symbols, numpy_interface, files, store, module, bucketing_module, estimator),
            *(large_totals, masked_accuracy, samplers, batchify, vocabularies, bert, beam_search),
            *(images, checking_tools, word_contexts),
        )
    },
    **{f"metric {name}": partial(metric, name) for name in METRICS.split()},
    **{f"optimizer {name}": partial(optimizer, name) for name in OPTIMIZERS.split()},
    **{f"initializer {name}": partial(initializer, kind) for name, kind in INITIALIZERS.items()},
    **{f"model {name}": partial(language_model, kind) for name, kind in LANGUAGE_MODELS.items()},
}

if __name__ == "__main__":
    results = json.dumps({name: run(name) for name in PROGRAMS})
    Path(sys.argv[1]).write_bytes(gzip.compress(results.encode(), mtime=0))
