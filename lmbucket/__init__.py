"""Bucketing language models for MXNet and Gluon.

The public names stand in __init__.pyi. They load on first use, so text tools start without MXNet.
"""

import lazy_loader

from lmbucket import compatibility

__version__ = "0.1.0"

compatibility.install()
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
