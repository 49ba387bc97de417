"""What the families of causal Transformers share in transformers' form."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, log
from lmbucket.files.tensors import StoredArray
from lmbucket.models.forms.hub import (
    CONFIG,
    HubForm,
    Saved,
    StatedIds,
    present_and_different,
    read_json,
)
from lmbucket.models.transformer.block import NameTable
from lmbucket.models.transformer.checkpoint import (
    Source,
    require_no_more_layers,
    require_shapes,
    sources_of,
    their_tensors,
)
from lmbucket.models.transformer.spec import Part, TransformerSpec
from lmbucket.models.weights import set_weights
from lmbucket.tokenization.tokenizer import Tokenizer

# Older checkpoints store these, which follow from the config.
_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")


@dataclass(frozen=True)
class _Ids:
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None


class DecoderForm(HubForm):
    """A family gives its names, and maps its config each way."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]
    body: ClassVar[str]  # what may come before each of `names` but the decoder's
    names: ClassVar[NameTable]

    @abstractmethod
    def settings(self, config: Any) -> dict[str, Any]:
        """Returns what its config.json says of a model with this config, but for the token ids."""

    def in_our_layout(self, tensor: StoredArray, part: Part, spec: TransformerSpec) -> StoredArray:
        return tensor

    def in_their_layout(self, tensor: np.ndarray, name: str, spec: TransformerSpec) -> np.ndarray:
        """The parts that share a tensor come one after the other along its first axis."""
        return tensor

    def fold_settings(
        self, weights: dict[str, Any], sources: Mapping[str, Source], folder: Path
    ) -> None:
        """Puts into the weights any setting of the folder's that our config does not have."""

    def stated_ids(self, path: Path) -> StatedIds:
        ids = read_json(path, _Ids)
        ends = (ids.eos_token_id,) if isinstance(ids.eos_token_id, int) else ids.eos_token_id
        return StatedIds(ids.bos_token_id, ends or ())

    @property
    def _tied_names(self) -> tuple[str, str]:
        return self.names["word_embedding"] + "weight", self.names["decoder"] + "weight"

    def _by_name(self, tensors: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
        """transformers also reads a body that was saved alone, and any decoder as lm_head."""
        return {
            name.removeprefix(self.body).replace("lm_head.", self.names["decoder"]): tensor
            for name, tensor in tensors.items()
        }

    def adjust_to_tensors(
        self, config: Any, tensors: Mapping[str, StoredArray], folder: Path
    ) -> Any:
        is_untied = config.tie and present_and_different(self._by_name(tensors), *self._tied_names)
        return replace(config, tie=False) if is_untied else config

    def load(
        self,
        block: Any,
        tensors: dict[str, StoredArray],
        folder: Path,
        contexts: Sequence[mx.Context],
    ) -> None:
        config, spec, tensors = block.config, block.spec, self._by_name(tensors)
        embedding, decoder = self._tied_names
        if config.tie and decoder in tensors:  # some keep a tied matrix under this name
            tensors.setdefault(embedding, tensors.pop(decoder))
        require_no_more_layers(tensors, self.names, config.layers, folder)
        sources = sources_of(block, self.names)
        weights: dict[str, Any] = {
            name: self.in_our_layout(tensors[tensor], part, spec)
            for name, (part, tensor) in sources.items()
            if tensor in tensors
        }
        self.fold_settings(weights, sources, folder)
        if config.has_output_bias:  # which the caller has asked for
            weights["decoder.bias"] = np.zeros(config.vocab_size, np.float32)
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)
        used = {source.tensor for source in sources.values()}
        if unused := sorted(name for name in tensors.keys() - used if not name.endswith(_BUFFERS)):
            message = "warning: %s has no place for %d tensors, such as %.80r; they are left out"
            log.warning(message, folder / CONFIG, len(unused), unused[0])

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        config, spec, decoder = block.config, block.spec, self.names["decoder"]
        tensors = their_tensors(block, self.names)
        if tensors.pop(f"{decoder}bias", np.zeros(1)).any():
            raise LmbucketError(
                "this model has an output bias, decoder.bias, which transformers' GPT-2 lacks; "
                "export as onnx, or train it again without output_bias"
            )
        end_id = tokenizer.vocabulary.eos_id
        start_id = end_id if config.start_id is None else config.start_id
        settings = {
            "model_type": self.model_type,
            "architectures": [self.class_name],
            **self.settings(config),
            "bos_token_id": start_id,
            "eos_token_id": [end_id, *config.end_ids] if config.end_ids else end_id,
        }
        stored = {}
        for name, tensor in tensors.items():
            full_name = name if name.startswith(decoder) else self.body + name
            stored[full_name] = self.in_their_layout(tensor, name, spec)
        return Saved({CONFIG: settings}, stored, start_id=start_id)
