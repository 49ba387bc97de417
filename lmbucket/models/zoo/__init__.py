"""GluonNLP's language models, as our blocks."""

from lmbucket.models.zoo.catalog import ZOO_NAMES, zoo_block, zoo_config
from lmbucket.models.zoo.models import get_model, zoo_listing

__all__ = ["ZOO_NAMES", "get_model", "zoo_block", "zoo_config", "zoo_listing"]
