"""The flags of `train` and `pretrain` that set up the model. They follow from the Configs."""

from dataclasses import field, fields, make_dataclass
from typing import Annotated, Any

import tyro

from lmbucket.models.bert.config import BertConfig
from lmbucket.models.decoders.config import GptConfig, RotaryConfig
from lmbucket.models.recurrent.config import AwdConfig, BigRnnConfig, RecurrentConfig


def _flags_of(*configs: Any) -> Any:
    """Returns a dataclass of the settings that these Configs declare with a flag.

    They default to None, which leaves the choice to the model. A switch keeps its own default.
    """
    flags = {}  # by name, since two Configs may inherit one setting
    for config in configs:
        for declared in fields(config):
            help_text = declared.metadata.get("flag")
            if help_text is None:
                continue
            if declared.type is bool:
                kind, default = declared.type, declared.default
            else:
                kind, default = declared.type | None, None  # type: ignore[operator]
            annotation = Annotated[kind, tyro.conf.arg(help=help_text)]  # type: ignore[valid-type]
            flag = field(default=default, metadata=declared.metadata)
            flags[declared.name] = (declared.name, annotation, flag)
    return make_dataclass("NetworkFlags", flags.values(), frozen=True, kw_only=True)


TrainFlags = _flags_of(RecurrentConfig, GptConfig, RotaryConfig, AwdConfig, BigRnnConfig)
PretrainFlags = _flags_of(BertConfig)
