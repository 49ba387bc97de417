"""One object for everything that a trained model can do."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from lmbucket.backend import parse_contexts
from lmbucket.batching.language.held_out import BATCH_SIZE
from lmbucket.corpus.prepare import load_corpora
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.inference.cache import Cache
from lmbucket.inference.cache_options import CacheOptions
from lmbucket.inference.evaluation import cache_rule, context_rule, evaluate
from lmbucket.inference.export import export
from lmbucket.inference.generate_options import GenerateOptions
from lmbucket.inference.generation import generate
from lmbucket.inference.rescoring.reranking import RescoreOptions, Rescoring, rescore
from lmbucket.inference.scoring import Score, TextScorer
from lmbucket.kernels.native import Precision
from lmbucket.models.architecture import Architecture, choose_precision
from lmbucket.models.folder import Model
from lmbucket.models.pll import Pll
from lmbucket.models.scorer import Scorer
from lmbucket.models.sources import open_model
from lmbucket.models.weights import place_weights
from lmbucket.text.reader import ReadOptions
from lmbucket.tokenization.tokenizer import TextOptions

Source = str | os.PathLike[str]


def load_model(name: Source, ctx: Any = None, *, precision: Precision = "float32") -> "LoadedModel":
    """Open a model folder, `ZOO_NAME[:DATASET]`, `hf:OWNER/NAME` or `FILE.params[:VOCAB]`."""
    contexts = parse_contexts(ctx)
    if len(contexts) > 1:
        raise LmbucketError(f"a loaded model runs on one context, not on {ctx!r}; name one")
    loaded = LoadedModel(open_model(name, []), contexts[0], precision=precision)
    loaded._block_is_shared = False
    return loaded


class LoadedModel:
    """Buffers are reused between calls: use it from one thread."""

    def __init__(self, model: Model, ctx: Any = None, *, precision: Precision = "float32") -> None:
        self.tokenizer, self.ctx = model.tokenizer, parse_contexts(ctx)[0]
        precision = choose_precision(precision, model.block, [self.ctx])
        if not (model.block.packs_from_file and model.block.runs_packed(self.ctx)):
            place_weights(model.block, [self.ctx])
        self._model, self._scorer = model, model.block.scorer(self.tokenizer, self.ctx, precision)
        self._block_is_shared = True

    @property
    def block(self) -> Architecture:
        """Whoever holds it may change the weights, so from then on each call packs them anew."""
        place_weights(self._model.block, [self.ctx])
        self._block_is_shared = True
        self._scorer.weights_changed()
        return self._model.block

    def scorer(self) -> Scorer:
        """For decoders of your own. Ask for it again after changing the block's weights."""
        if self._block_is_shared:
            self._scorer.weights_changed()
        return self._scorer

    def _scorer_for(self, pll: Pll | None = None, stride: int | None = None) -> Scorer:
        scorer = self.scorer() if pll is None else self.scorer().with_pll(pll)
        return scorer if stride is None else scorer.with_stride(stride)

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
        """The perplexity of a file, folder or store. `reading` is field, encoding and format.

        `context` is "sentence" or "stream"; left out, it is the rule the model was trained by.
        Here and in scoring, `pll` is how BERT masks, "original" or "word-l2r", and `stride` is how
        far GPT's window moves. `cache` is the size of a continuous cache, and `tune_cache` a text
        to pick its two settings on.
        """
        require_integer("batch_size", batch_size)
        options = CacheOptions(
            cache=cache, cache_lambda=cache_lambda, cache_theta=cache_theta, tune_cache=tune_cache
        )
        scorer, trained_by = self._scorer_for(pll, stride), self._model.context
        rule = cache_rule(scorer, context) if cache else context_rule(scorer, context, trained_by)
        sources = [source] if tune_cache is None else [source, tune_cache]
        store, *valid = load_corpora(sources, TextOptions(**reading), self.tokenizer)
        mixed = Cache.of(options, scorer, rule, valid[0] if valid else None) if cache else None
        return evaluate(scorer, store, batch_size, rule, mixed)

    @overload
    def score(
        self, texts: str, *, batch_size: int = ..., per_token: bool = ..., **how: Any
    ) -> Score: ...

    @overload
    def score(
        self, texts: Iterable[str], *, batch_size: int = ..., per_token: bool = ..., **how: Any
    ) -> list[Score]: ...

    def score(
        self,
        texts: str | Iterable[str],
        *,
        batch_size: int = BATCH_SIZE,
        per_token: bool = False,
        **how: Any,
    ) -> Score | list[Score]:
        """One text's score, or a list with each text's. Each sentence starts from a fresh state."""
        scorer = TextScorer(self._scorer_for(**how), batch_size, per_token)
        if isinstance(texts, os.PathLike):
            raise LmbucketError("score takes texts; score_stream takes a path")
        return next(scorer.texts([texts])) if isinstance(texts, str) else list(scorer.texts(texts))

    def score_stream(
        self,
        source: Source | Iterable[str],
        *,
        batch_size: int = BATCH_SIZE,
        per_token: bool = False,
        pll: Pll | None = None,
        stride: int | None = None,
        **reading: Any,
    ) -> Iterator[Score]:
        """Scores in input order and bounded memory, for a path, "-" or any iterable of texts."""
        scorer = TextScorer(self._scorer_for(pll, stride), batch_size, per_token)
        if isinstance(source, str | os.PathLike):
            return scorer.file(source, ReadOptions(**reading))
        return scorer.texts(source)

    def rescore(
        self,
        nbest: Any,
        *,
        tune_on: Any = None,
        tune_nbest: Any = None,
        references: Any = None,
        batch_size: int = BATCH_SIZE,
        pll: Pll | None = None,
        stride: int | None = None,
        **options: Any,
    ) -> Rescoring:
        """Rerank a file of n-best lists, or {id: [(text, score), ...]}.

        `options` are lm_weight, length_bonus and encoding. `tune_on` picks the two weights on
        references for these lists, or for `tune_nbest`; `references` only measures the result.
        """
        self._scorer.require_comparable()
        # An empty hypothesis pays for its end of sentence, or it would beat every other.
        scorer = TextScorer(self._scorer_for(pll, stride), batch_size, blank_is_sentence=True)
        return rescore(scorer, nbest, RescoreOptions(**options), tune_on, tune_nbest, references)

    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> list[str]:
        """`count` texts for each prompt in turn, each starting with its prompt.

        `options` are count, max_length, beam, temperature, top_k, top_p, unknown and seed.
        """
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        return generate(self.scorer(), prompts, GenerateOptions(**options))

    def export(self, out: Source, format: str | None = None) -> list[Path]:
        """Write "onnx", "symbol" or "gluonnlp" with the vocabulary, and return the paths."""
        return export(self._model, out, format)

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[dict[str, Any]]]:
        """For each [MASK], a BERT model's likeliest tokens as {"token", "probability"}."""
        return self.scorer().fill_mask(text, top_k)

    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        """For each (query, passage), the probability from a BERT's relevance or ranking head."""
        return self.scorer().relevance(pairs, head)
