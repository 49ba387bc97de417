"""XLM-RoBERTa: RoBERTa's network and weight names, over a multilingual Unigram vocabulary."""

from typing import ClassVar

from lmbucket.models.bert.config import ROBERTA, roberta_defaults
from lmbucket.models.bert.families import XLM_ROBERTA_FORM
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.settings import Preset


class XlmRoberta(BertNetwork):
    kind = "xlm-roberta"
    presets: ClassVar = {kind: Preset(ROBERTA, derived_defaults=roberta_defaults)}
    hub: ClassVar = {kind: XLM_ROBERTA_FORM}
