"""XLM-RoBERTa: RoBERTa's network and weight names, over a multilingual Unigram vocabulary."""

from typing import ClassVar

from lmbucket.models.bert.config import ROBERTA
from lmbucket.models.bert.hub import ROBERTA_FORM
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.settings import Preset


class XlmRoberta(BertNetwork):
    kind = "xlm-roberta"
    presets: ClassVar = {kind: Preset(ROBERTA)}
    hub: ClassVar = {kind: ROBERTA_FORM}
