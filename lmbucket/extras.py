"""Libraries that only some jobs need."""

from importlib import import_module
from types import ModuleType

import numpy as np

from lmbucket.errors import LmbucketError


def require_extra(module: str, job: str, *others: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        # Without the pin, pip would bring a NumPy that MXNet cannot load with.
        packages = " ".join([module.partition(".")[0], *others, f"numpy=={np.__version__}"])
        raise LmbucketError(f"{job} needs an extra ({error}): pip install {packages}") from error
