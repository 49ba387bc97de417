"""Libraries that may be missing, and the command that installs them."""

import shlex
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from lmbucket.compatibility import HAS_NUMPY_2
from lmbucket.errors import LmbucketError


def install_command(*arguments: str) -> str:
    """Returns the command that installs into this interpreter, whichever is first on the PATH.

    It is uv's where there is no pip, as in uv's environments.
    """
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


def missing_mxnet() -> str:
    command = install_command("--no-deps", "mxnet==1.9.1")
    return f"MXNet is not installed. This adds it and leaves NumPy as it is: {command}"


def require_extra(module: str, job: str, *others: str) -> ModuleType:
    """Imports `module`, or says that `job` needs it and how to install it with `others`."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if package == "pyarrow" and not HAS_NUMPY_2:
            package = "pyarrow<26"  # later ones need NumPy 2, and do not tell pip
        command = install_command(package, *others, f"numpy=={np.__version__}")
        raise LmbucketError(f"{job} needs an extra ({error}): {command}") from error
