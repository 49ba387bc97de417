"""What the families with rotary positions share in their config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.models.decoders.config import RotaryConfig
from lmbucket.models.decoders.hub_form import DecoderForm
from lmbucket.models.decoders.rope import Rope
from lmbucket.models.forms.hub import CONFIG, read_json, require_settings
from lmbucket.models.transformer.activations import activation_from_hub, activation_to_hub

# These say nothing of a text's score, or are stated apart.
_FREE = ("dropout", "attention_dropout", "embedding_dropout", "start_id", "end_ids")


@dataclass(frozen=True)
class _Positions:
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # the older name, which wins
    original_max_position_embeddings: int | None = None
    sliding_window: int | None = None


class RotaryForm(DecoderForm):
    """A family is these tables. `keys` and `structure` together give a RotaryConfig's settings."""

    keys: ClassVar[Mapping[str, str]] = {  # by our setting, its key in config.json
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "inner": "intermediate_size",
        "max_length": "max_position_embeddings",
        "attention_dropout": "attention_dropout",
        "activation": "hidden_act",
        "tie": "tie_word_embeddings",
    }
    structure: ClassVar[Mapping[str, Any]] = {}  # our settings that all of the family have
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the keys that a config.json may leave out
    fixed: ClassVar[Mapping[str, Any]] = {}  # keys of which only this value can be heeded
    rope_keys: ClassVar[Mapping[str, str]] = {"rope_theta": "rope_theta"}  # by Rope's setting

    def config(self, path: Path) -> RotaryConfig:
        require_settings(path, {"is_causal": True, **self.fixed})
        stated = {**self.defaults, **read_json(path, dict[str, Any])}
        if missing := [key for key in self.keys.values() if key not in stated]:
            raise LmbucketError(f"{path} lacks {missing[0]}; restore it")
        try:
            config = self._config_of(stated)
        except (msgspec.ValidationError, LmbucketError) as error:
            raise LmbucketError(f"{path}: {error}; choose another checkpoint") from error
        if config.rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in self.rope_keys:
            raise LmbucketError(
                f"{path}: a {self.model_type} has no partial_rotary_factor; leave it out"
            )
        window = self.window(config, path)
        if window is not None and window < config.max_length:
            raise LmbucketError(
                f"{path}: under sliding_window, some layers see only {window} tokens, and "
                "lmbucket's see all; choose another checkpoint"
            )
        return config

    def window(self, config: RotaryConfig, path: Path) -> int | None:
        """Returns how many tokens a layer sees, if the file limits that."""
        return read_json(path, _Positions).sliding_window

    def _config_of(self, stated: Mapping[str, Any]) -> RotaryConfig:
        settings = {setting: stated[key] for setting, key in self.keys.items()}
        settings |= {**self.structure, "rope": self._rope(stated)}
        settings["activation"] = activation_from_hub(
            str(stated["hidden_act"]), "hidden_act", CONFIG
        )
        settings["attention_dropout"] = settings["attention_dropout"] or 0.0
        return msgspec.convert(settings, RotaryConfig)

    def _rope(self, stated: Mapping[str, Any]) -> Rope:
        positions = msgspec.convert(stated, _Positions)
        given = dict(positions.rope_scaling or positions.rope_parameters or {})
        given.setdefault("rope_type", given.pop("type", "default"))
        for setting, key in [*self.rope_keys.items(), ("partial_rotary_factor",) * 2]:
            if stated.get(key) is not None:
                given.setdefault(setting, stated[key])
        original, longest = "original_max_position_embeddings", stated["max_position_embeddings"]
        if given["rope_type"] in ("llama3", "yarn"):
            given[original] = positions.original_max_position_embeddings or given.get(
                original, longest
            )
        elif given["rope_type"] == "dynamic":
            given[original] = longest
        return msgspec.convert(given, Rope)

    def settings(self, config: RotaryConfig) -> dict[str, Any]:
        """Rotary positions are written under the older keys, which more programs read."""
        spec = config.spec
        explicit = {
            "inner": spec.inner_width,
            "kv_heads": spec.heads // spec.group,
            "head_dim": spec.head_width,
            "attention_dropout": spec.attention_dropout,
            "activation": activation_to_hub(config.activation),
        }
        values = vars(config) | explicit
        settings = {key: values[setting] for setting, key in self.keys.items()}
        settings |= {key: getattr(config.rope, name) for name, key in self.rope_keys.items()}
        if config.rope.rope_type != "default":
            apart = ["rope_theta", "partial_rotary_factor"]
            if config.rope.rope_type == "dynamic":
                apart.append("original_max_position_embeddings")
            settings["rope_scaling"] = {
                name: value
                for name, value in msgspec.to_builtins(config.rope).items()
                if name not in apart
            }
        return settings

    def unstated(self, config: RotaryConfig) -> list[str]:
        """Returns the settings that would be lost in this family's config.json."""
        try:
            restored = self._config_of(self.settings(config))
        except (msgspec.ValidationError, LmbucketError):
            return ["head_dim", "kv_heads", "rope"]
        restored = replace(restored, **{name: getattr(config, name) for name in _FREE})
        names = (setting.name for setting in fields(config))
        return [name for name in names if getattr(restored, name) != getattr(config, name)]
