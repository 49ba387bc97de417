"""One object for everything that a trained model can do."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args, overload

import numpy as np

from lmbucket.backend import parse_contexts
from lmbucket.batching.language.held_out import BATCH_SIZE
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.unknown import unknown_report
from lmbucket.devices import is_host
from lmbucket.errors import (
    LmbucketError,
    log,
    options_from,
    refuse_settings,
    require_choice,
    require_integer,
    require_keywords,
)
from lmbucket.inference.by_name import Ticket, name_from_anywhere, probe_answers
from lmbucket.inference.cache import Cache
from lmbucket.inference.cache_options import CacheOptions
from lmbucket.inference.entries import Shard, listed_passages
from lmbucket.inference.evaluation import cache_rule, context_rule, evaluate
from lmbucket.inference.export import export
from lmbucket.inference.generating.draft import Generation
from lmbucket.inference.generating.generation import generations, stream_of_one
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.inference.minimal_pairs import judge_pairs
from lmbucket.inference.predicting import Answer, chosen_embedder, embeddings, predictions
from lmbucket.inference.questions import listed_questions
from lmbucket.inference.rescoring.options import RescoreOptions
from lmbucket.inference.rescoring.reranking import Rescoring, rescore
from lmbucket.inference.score_options import ContextOptions, InputOptions, ScoreOptions
from lmbucket.inference.scoring import Score, TextScorer
from lmbucket.inference.selection import Selection, select
from lmbucket.inference.text_options import EmbedOptions
from lmbucket.kernels.native import Precision
from lmbucket.models.architecture import Architecture, choose_precision
from lmbucket.models.encoder_scorer import EncoderScorer
from lmbucket.models.folder import Model
from lmbucket.models.pll import Pll
from lmbucket.models.scorer import NOT_AN_ENCODER, Scorer
from lmbucket.models.sources import open_model
from lmbucket.models.turns import new_lock
from lmbucket.models.weights import named_parameters, weights_of
from lmbucket.numpy_mode import follow_mode, in_classic_mode
from lmbucket.resources import require_memory
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.reader import UnitOptions
from lmbucket.text.sources import data_files, is_store, place
from lmbucket.tokenization.tokenizer import TextOptions

Source = str | os.PathLike[str]
_MOST_REOPENED = 4
_FOR_FILES = ("field", "encoding", "format", "unit")


@in_classic_mode
def load_model(name: Source, ctx: Any = None, *, precision: Precision = "float32") -> "LoadedModel":
    """Opens a model folder, `ZOO_NAME[:DATASET]`, `hf:OWNER/NAME` or `FILE.params[:VOCAB]`."""
    contexts = parse_contexts(ctx)
    if len(contexts) > 1:
        raise LmbucketError(f"a loaded model runs on one context, not on {ctx!r}; name one")
    model = open_model(name, [])
    if is_host(contexts[0]):
        require_choice("precision", precision, get_args(Precision))
        require_memory(model.block.scoring_bytes(precision), str(name), "choose a smaller model")
    loaded = LoadedModel(model, contexts[0], precision=precision)
    loaded._name = name_from_anywhere(name)
    return loaded


_reopened: dict[Ticket, "LoadedModel"] = {}
_reopening = new_lock()


def _reopen(ticket: Ticket) -> "LoadedModel":
    """Loads a pickled model once in each process, however many of its tasks bring the model."""
    with _reopening:
        model = _reopened.pop(ticket, None)
        if model is None or model._name is None:
            model = load_model(ticket.name, ticket.ctx, precision=ticket.precision)
            ticket.require_same(model._scorer)
        _reopened[ticket] = model
        if len(_reopened) > _MOST_REOPENED:
            del _reopened[next(iter(_reopened))]
        return model


class LoadedModel:
    """Threads may share it, and a forked process may go on using it. It is pickled as its name."""

    @in_classic_mode
    def __init__(self, model: Model, ctx: Any = None, *, precision: Precision = "float32") -> None:
        self.tokenizer = model.tokenizer
        self.ctx = parse_contexts(ctx)[0]
        self._model = model
        self._weights = weights_of(model.block)
        precision = choose_precision(precision, model.block, [self.ctx])
        if not model.block.runs_packed(self.ctx):  # the kernels can pack straight from the file
            self._weights.place([self.ctx])
        self._scorer = model.block.scorer(self.tokenizer, self.ctx, precision)
        self._name: str | None = None  # that opens these weights, while nobody holds the block

    @cached_property
    def _ticket(self) -> Ticket:
        return Ticket(
            name=str(self._name),
            ctx=f"{self.ctx.device_type}:{self.ctx.device_id}",
            precision=self._scorer.precision,
            vocabulary=self.tokenizer.vocabulary.digest,
            answers=probe_answers(self._scorer),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._name is None:
            raise LmbucketError(
                "a model goes to another process by its name, and this one's weights may differ "
                "from those stored, since its block was taken; call load_model again for that"
            )
        return _reopen, (self._ticket,)

    @property
    @in_classic_mode
    def block(self) -> Architecture:
        """The Gluon block. After a change to its weights, the next call packs them again."""
        with self._scorer.lock:
            self._weights.place([self.ctx])
            follow_mode(named_parameters(self._model.block).values())
            self._name = None
        return self._model.block

    @in_classic_mode
    def scorer(self) -> Scorer:
        """For decoders of your own. Ask for it again after changing the block's weights."""
        with self._scorer.lock:
            self._weights.refresh_version()
        return self._scorer

    def _scorer_for(self, pll: Pll | None = None, stride: int | None = None) -> Scorer:
        scorer = self.scorer()
        if pll is not None:
            scorer = scorer.with_pll(pll)
        if stride is not None:
            scorer = scorer.with_stride(stride)
        return scorer

    def _comparers(
        self,
        others: "Sequence[LoadedModel | Source]",
        batch_size: int,
        pll: Pll | None,
        stride: int | None,
        **how: Any,
    ) -> list[TextScorer]:
        """Returns a scorer of texts for this model, and one for each of the others.

        `pll` and `stride` go to the models that have a use for them. If none has, all refuse.
        """
        models = [self]
        for other in [others] if isinstance(others, str | os.PathLike | LoadedModel) else others:
            if isinstance(other, LoadedModel):
                models.append(other)
            else:
                models.append(load_model(other, self.ctx, precision=self._scorer.precision))
        any_masks = any(model._scorer.pll for model in models)
        any_slides = any(model._scorer.window for model in models)
        text_scorers = []
        for model in models:
            model._scorer.require_comparable()
            scorer = model._scorer_for(
                pll if model._scorer.pll or not any_masks else None,
                stride if model._scorer.window or not any_slides else None,
            )
            text_scorers.append(TextScorer(scorer, batch_size, **how))
        return text_scorers

    @in_classic_mode
    def evaluate(
        self,
        source: Any,
        *,
        batch_size: int = BATCH_SIZE,
        context: str | None = None,
        pll: Pll | None = None,
        stride: int | None = None,
        cache: int | None = None,
        cache_lambda: float | None = None,
        cache_theta: float | None = None,
        tune_cache: Any = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Measures a file, folder or store. `reading` takes field, encoding, format and unit.

        `context` is "sentence" or "stream"; left out, it is the rule the model was trained by.
        Here and in scoring, `pll` is how BERT masks, "word-l2r" or "original", and `stride` is how
        far a decoder's window moves. `cache` is the size of a continuous cache, `tune_cache` a text
        to pick its two settings on.
        """
        require_integer("batch_size", batch_size)
        require_keywords(reading, UnitOptions)
        if not self.tokenizer.rules.reads_whole:  # its sentences are the same in any unit
            reading = asdict(UnitOptions(**reading)) | {"unit": None}
        options = CacheOptions(
            cache=cache, cache_lambda=cache_lambda, cache_theta=cache_theta, tune_cache=tune_cache
        )
        scorer = self._scorer_for(pll, stride)
        if cache:
            rule = cache_rule(scorer, context)
        else:
            rule = context_rule(scorer, context, self._model.context)
        sources = [source] if tune_cache is None else [source, tune_cache]
        store, *valid = load_corpora(sources, TextOptions(**reading), self.tokenizer)
        if valid and valid[0].fingerprint["text"] == store.fingerprint["text"]:
            log.warning(
                "warning: the cache is tuned on the text that it measures, which flatters it"
            )
        word_cache = None
        if cache:
            word_cache = Cache.of(options, scorer, rule, valid[0] if valid else None)
        name = place(Path(source)) if isinstance(source, str | os.PathLike) else "the store"
        return evaluate(scorer, store, batch_size, rule, word_cache) | unknown_report(store, name)

    @overload
    def score(
        self, texts: str, *, batch_size: int = ..., per_token: bool = ..., **how: Any
    ) -> Score: ...

    @overload
    def score(
        self, texts: Iterable[str], *, batch_size: int = ..., per_token: bool = ..., **how: Any
    ) -> list[Score]: ...

    @in_classic_mode
    def score(
        self,
        texts: str | Iterable[str],
        *,
        batch_size: int = BATCH_SIZE,
        per_token: bool = False,
        **how: Any,
    ) -> Score | list[Score]:
        """Returns a text's score, or a list of scores. Each sentence starts from a fresh state.

        `how` is per_word, trailing_spaces, bits, prefix (context that is not scored: one string, or
        one for each text), joiner, eos, context, pll and stride.
        """
        if isinstance(texts, os.PathLike):
            raise LmbucketError("score takes texts; score_stream takes a path")
        require_keywords(how, ScoreOptions, ContextOptions)
        listed = [texts] if isinstance(texts, str) else texts
        scorer, prefixes = self._scorer_and_prefixes(batch_size, per_token, how)
        _require_prefix(scorer, prefixes is not None)
        scores = list(scorer.passages(listed_passages(listed, prefixes)))
        return scores[0] if isinstance(texts, str) else scores

    def _scorer_and_prefixes(
        self, batch_size: int, per_token: bool, how: dict[str, Any]
    ) -> tuple[TextScorer, Iterable[str] | None]:
        prefix, prefixes = how.get("prefix", ""), None
        if isinstance(prefix, Iterable) and not isinstance(prefix, str):
            prefix, prefixes = "", prefix
        options = options_from(ScoreOptions, how | {"per_token": per_token, "prefix": prefix})
        scorer = self._scorer_for(how.get("pll"), how.get("stride"))
        return TextScorer(scorer, batch_size, **asdict(options)), prefixes

    @in_classic_mode
    def score_stream(
        self,
        source: Source | Iterable[str] | Sequence[os.PathLike[str]],
        *,
        batch_size: int = BATCH_SIZE,
        per_token: bool = False,
        prefix_field: str | None = None,
        separate_lines: bool = False,
        whole_records: bool = False,
        **reading: Any,
    ) -> Iterator[Score]:
        """Yields scores in input order and bounded memory, for a path, "-", a list of `Path`s or
        any iterable of texts.

        It takes the options of `score` too, and unit and shard. Unless `separate_lines`, a
        tokenizer that joins lines reads a file's paragraphs, and each line gets its own tokens'
        share. With `whole_records`, a table's other columns are read as well.
        """
        require_keywords(reading, ScoreOptions, ContextOptions, InputOptions)
        reading |= {"prefix_field": prefix_field, "separate_lines": separate_lines}
        options = options_from(InputOptions, reading)
        scorer, prefixes = self._scorer_and_prefixes(batch_size, per_token, reading)
        _require_prefix(scorer, prefixes is not None or prefix_field is not None)
        if options.shard is not None and scorer.context == "stream":
            raise LmbucketError("a stream needs every record before; leave out shard or context")
        paths = _paths(source)
        if prefix_field is not None and (scorer.prefix or not paths):
            raise LmbucketError("prefix_field is for a file of records, and in place of prefix")
        if not paths:
            refuse_settings(options, _FOR_FILES, "these texts are no file")
            passages = listed_passages(source, prefixes)  # type: ignore[arg-type]
            return scorer.passages(filter(Shard(*options.parsed_shard()), passages), is_paced=True)
        if prefixes is not None:
            raise LmbucketError("a file's records bring their own prefixes; give prefix_field")
        return scorer.files(paths, options, whole_records)

    @in_classic_mode
    def rescore(
        self,
        nbest: Any,
        *,
        tune_on: Any = None,
        tune_nbest: Any = None,
        references: Any = None,
        batch_size: int = BATCH_SIZE,
        also: "Sequence[LoadedModel | Source]" = (),
        weights: Mapping[str, float] | None = None,
        pll: Pll | None = None,
        stride: int | None = None,
        eos: bool = True,
        **options: Any,
    ) -> Rescoring:
        """Reranks a file of n-best lists, or {id: [(text, score), ...]}.

        `also` are further models, whose `weights` are named lm2, lm3 and so on; a first pass's
        feature can have one too. `tune_on` picks all weights on references for these lists, or for
        `tune_nbest`; `references` only measures the result. `options` are the command's
        other flags, such as lm_weight (which is given or tuned), length_bonus, metric and format.
        """
        require_keywords(options, RescoreOptions)
        settings = RescoreOptions(**options)
        # An empty hypothesis pays for its end of sentence, or it would beat every other.
        scorers = self._comparers(
            also, batch_size, pll, stride, blank_is_sentence=True, begin_alike=True, eos=eos
        )
        return rescore(scorers, nbest, settings, weights or {}, tune_on, tune_nbest, references)

    @in_classic_mode
    def select(
        self,
        source: Source | Iterable[str],
        keep: int | str,
        *,
        against: "LoadedModel | Source | None" = None,
        batch_size: int = BATCH_SIZE,
        pll: Pll | None = None,
        stride: int | None = None,
        **reading: Any,
    ) -> Selection:
        """Selects `keep` records, or a share such as "10%", by lowest cross-entropy a character.

        `against` is a model of general text, whose cross-entropy is subtracted (Moore and Lewis).
        """
        require_keywords(reading, UnitOptions)
        options = UnitOptions(**reading)
        others = [] if against is None else [against]
        in_domain, *general = self._comparers(others, batch_size, pll, stride)
        return select(in_domain, general[0] if general else None, source, keep, options)

    @in_classic_mode
    def pairs(
        self,
        source: Source | Iterable[Sequence[str]],
        *,
        good: str = "sentence_good",
        bad: str = "sentence_bad",
        group: str | None = None,
        batch_size: int = BATCH_SIZE,
        pll: Pll | None = None,
        stride: int | None = None,
        encoding: str | None = None,
        skip_bad_records: bool = False,
        header: bool = True,
        format: str | None = None,
        eos: bool = True,
    ) -> dict[str, Any]:
        """Measures accuracy on minimal pairs: a file with these fields, or (good, bad, group)s."""
        if not header and (good, bad) != ("sentence_good", "sentence_bad"):
            raise LmbucketError(
                "without a header, the good sentence comes first and the bad one second; leave "
                "out --good and --bad, or add a header that names the columns"
            )
        (scorer,) = self._comparers((), batch_size, pll, stride, begin_alike=True, eos=eos)
        columns = [good, bad] if group is None else [good, bad, group]
        bad_records = BadRecords(skip_bad_records)
        return judge_pairs(
            scorer, source, columns, encoding, bad_records, header=header, format=format
        )

    @overload
    def generate(
        self, prompt: str | Sequence[str] = "", *, logprobs: Literal[True], **options: Any
    ) -> list[Generation]: ...

    @overload
    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> list[str]: ...

    @in_classic_mode
    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> list[Any]:
        """Returns `count` texts for each prompt in turn, each starting with its prompt.

        `options` are count, max_length, min_length, stop, beam, temperature, top_k, top_p,
        repetition_penalty, unknown, raw and seed. With `logprobs`, each text is a `Generation`.
        """
        require_keywords(options, GenerateOptions)
        chosen = GenerateOptions(**options)
        results = generations(
            self.scorer(), [prompt] if isinstance(prompt, str) else prompt, chosen
        )
        return [result if chosen.logprobs else result.text for result in results]

    @in_classic_mode
    def generate_stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Yields what `generate` would add to the prompt, in whole characters as they come."""
        require_keywords(options, GenerateOptions)
        return stream_of_one(self.scorer(), prompt, GenerateOptions(**options))

    @in_classic_mode
    def export(
        self,
        out: Source,
        format: str | None = None,
        *,
        force: bool = False,
        task: str | None = None,
    ) -> list[Path]:
        """Writes "onnx", "symbol", "gluonnlp" or "hf" with the vocabulary, and returns the paths.

        It replaces nothing but an earlier export, unless `force`. With a `task`, an encoder has
        only that head.
        """
        return export(self._model, out, format, force, task)

    def encoder_scorer(self) -> EncoderScorer:
        scorer = self.scorer()
        if not isinstance(scorer, EncoderScorer):
            raise LmbucketError(NOT_AN_ENCODER)
        return scorer

    @overload
    def predict(self, texts: str | Mapping[str, Any], task: str | None = None) -> Answer: ...

    @overload
    def predict(self, texts: Iterable[Any], task: str | None = None) -> list[Answer]: ...

    @in_classic_mode
    def predict(self, texts: Any, task: str | None = None) -> Answer | list[Answer]:
        """Returns a text's answer, or a list of answers, from the head of that `task`.

        A classifier takes texts or pairs, and gives "label" and "probabilities". A tagger takes
        texts or lists of words, and gives "words", "tags", "probabilities" and "entities".
        """
        scorer, is_one = self.encoder_scorer(), isinstance(texts, str | Mapping)
        classifier = scorer.classifier(task)
        questions = listed_questions([texts] if is_one else texts, classifier)
        answers = [answer for _, answer in predictions(scorer, classifier, questions)]
        return answers[0] if is_one else answers

    @in_classic_mode
    def embed(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """Returns a float32 (texts, width) array, or one text's (width,) vector.

        `options` are pooling, normalize and max_length. They default to the checkpoint's own.
        """
        require_keywords(options, EmbedOptions)
        scorer, is_one = self.encoder_scorer(), isinstance(texts, str)
        embedder = chosen_embedder(scorer, EmbedOptions(**options))
        questions = listed_questions([texts] if is_one else texts, None)
        vectors = np.concatenate(list(embeddings(scorer, embedder, questions)))
        return vectors[0] if is_one else vectors

    @in_classic_mode
    def encoder(
        self,
        *,
        use_pooler: bool | None = None,
        use_decoder: bool = False,
        use_classifier: bool = False,
    ) -> Any:
        """Returns GluonNLP's BERTModel or RoBERTaModel, to be a part of a block of your own.

        Its parameters are this model's, so training it changes this model's answers.
        """
        parts = {"use_decoder": use_decoder, "use_classifier": use_classifier}
        if use_pooler is not None:
            parts["use_pooler"] = use_pooler
        return self.block.gluonnlp_encoder(**parts)

    @in_classic_mode
    def fill_mask(self, text: str, top_k: int = 5) -> list[list[dict[str, Any]]]:
        """Returns a BERT's likeliest {"token", "text", "probability"} for each [MASK]."""
        return self.scorer().fill_mask(text, top_k)

    @in_classic_mode
    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        """Returns each (query, passage)'s probability under a BERT's relevance or ranking head."""
        return self.scorer().relevance(pairs, head)


def _require_prefix(scorer: TextScorer, texts_have_theirs: bool) -> None:
    if not (scorer.prefix or texts_have_theirs):
        refuse_settings(scorer, ["joiner"], "there is no prefix to join a text to")


def _paths(source: Any) -> list[Any]:
    """Returns the paths in `source`, or none if it holds texts. A wrong path fails now, and not
    after hours of scoring the others."""
    paths: list[Any] = []
    if isinstance(source, str | os.PathLike):
        paths = [source]
    elif isinstance(source, Sequence) and all(isinstance(item, os.PathLike) for item in source):
        paths = list(source)
    for path in paths[1:]:
        if not is_store(path):
            data_files(path)
    return paths
