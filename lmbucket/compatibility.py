"""Runs MXNet 1.9.1 and GluonNLP 0.10.0 on Pythons and NumPys that came after them.

`install` loads neither. When they load later, their `import numpy` gives them a view of NumPy
that still has the old names, and so on for the other modules in `_VIEWS`. No other code sees
these views. `_REPAIRS` mends the few modules for which an old name is not enough.
"""

import builtins
import json
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from looseversion import LooseVersion
from packaging.version import Version

from lmbucket.errors import LmbucketError

HAS_NUMPY_2 = int(np.__version__.partition(".")[0]) >= 2
_PACKAGES = ("mxnet", "gluonnlp")


def install() -> None:
    """Adds the import finder, NumPy's old aliases and distutils.version.

    The last two are for the whole process, since code round MXNet uses them too.
    """
    for alias in (bool, int, float, object):
        # Up to 1.23 NumPy serves these itself, with a warning on every read.
        vars(np).setdefault(alias.__name__, alias)
    # setuptools brings a whole distutils, and merely looking for that one would load it.
    if (
        "distutils" not in sys.modules
        and not find_spec("setuptools")
        and not find_spec("distutils")
    ):
        sys.modules.update({"distutils": _DISTUTILS, "distutils.version": _DISTUTILS.version})
    # An `import mxnet` that failed, as in a notebook, has left modules that were not repaired.
    for name in list(sys.modules):
        package = name.partition(".")[0]
        if package in _PACKAGES and package not in sys.modules:
            del sys.modules[name]
    sys.meta_path.insert(0, _Finder())


def _module(name: str, **attributes: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None))
    return module


def _raising(name: str, remedy: str) -> Callable[..., NoReturn]:
    def removed(*arguments: Any, **options: Any) -> NoReturn:
        raise LmbucketError(f"NumPy has removed {name}; {remedy}")

    return removed


def _numpy_view() -> ModuleType:
    view = _module("numpy", __getattr__=lambda name: getattr(np, name))
    vars(view).update({name: value for name, value in vars(np).items() if name[0] != "_"})
    for name in ("mirr", "npv", "pmt", "ppmt", "pv", "rate"):
        setattr(view, name, _raising(name, "it is in the package numpy-financial"))
    if HAS_NUMPY_2:
        for name in ("product", "round_", "sometrue"):  # MXNet only notes that it has its own
            setattr(view, name, _raising(name, f"call mx.np.{name}"))
        vars(view).update(
            bool=bool,
            Inf=np.inf,
            PINF=np.inf,
            NINF=-np.inf,
            NaN=np.nan,
            NAN=np.nan,
            PZERO=0.0,
            NZERO=-0.0,
            alltrue=np.all,
            in1d=lambda values, *others, **options: np.isin(np.ravel(values), *others, **options),
            msort=lambda values: np.sort(values, axis=0),
            trapz=vars(np)["trapezoid"],
            compat=SimpleNamespace(basestring=str),
            core=SimpleNamespace(numeric=vars(np.lib)["array_utils"]),
        )
    return view


def _multiprocessing_attribute(name: str) -> Any:
    """Returns an attribute of `multiprocessing` that forks, unless the user chose spawn.

    Data loaders count on fork, and Python 3.14 made forkserver the default. A default that has been
    used once cannot be told from a choice, so only spawn is heeded.
    """
    if name in ("Manager", "Pool", "Process", "Queue", "get_context"):
        is_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
        return getattr(multiprocessing.get_context("spawn" if is_spawn else "fork"), name)
    return getattr(multiprocessing, name)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else json.JSONEncoder().default(value)


_DISTUTILS = _module(
    "distutils",
    __path__=[],
    version=_module("distutils.version", LooseVersion=LooseVersion, StrictVersion=Version),
)
_VIEWS = {"numpy": _numpy_view()}
if HAS_NUMPY_2:  # where a setting such as `0.1 * float32` is no longer a float
    _VIEWS["json"] = _module(
        "json", __getattr__=partial(getattr, json), dumps=partial(json.dumps, default=_as_number)
    )
if sys.version_info >= (3, 14):
    _VIEWS["multiprocessing"] = _module("multiprocessing", __getattr__=_multiprocessing_attribute)
# Modules that may not exist at all. They are only asked to compare versions.
_STAND_INS = {
    "distutils.version": _DISTUTILS.version,
    "pkg_resources": _module("pkg_resources", parse_version=LooseVersion),
}


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """Stands in for `__import__` in the two packages, and hands out the views."""
    if name in _STAND_INS and level == 0:
        return _STAND_INS[name]
    module = builtins.__import__(name, globals, locals, fromlist, level)
    return _VIEWS.get(getattr(module, "__name__", ""), module)


def _with_python_scalars(value: Any) -> Any:
    if isinstance(value, tuple | list):
        elements = [_with_python_scalars(element) for element in value]
        return tuple(elements) if isinstance(value, tuple) else elements
    if isinstance(value, np.floating):
        return float(str(value))  # a float32 of 0.1 stays 0.1
    return value.item() if isinstance(value, np.generic) else value


class _SettingText(type):
    """`str`, as on NumPy 1: a shape reads "(7, 2)", and not "(np.int64(7), 2)".

    An operator gets its settings as text. This is a class, since MXNet also asks isinstance.
    """

    def __call__(cls, value: Any) -> str:
        text = str(value)
        return str(_with_python_scalars(value)) if "np." in text else text

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, str)


def _write_scalars_plainly(module: ModuleType) -> None:
    vars(module)["str"] = _SettingText("str", (), {})


def _keep_totals_in_64_bits(metric: ModuleType) -> None:
    """Keeps a metric's totals in 64 bits.

    `0.0 + float32` was a float64, and `0 + int32` an int64. On NumPy 2 they keep to 32 bits.
    """
    totals = ("sum_metric", "num_inst", "global_sum_metric", "global_num_inst")

    def attribute(self: object, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name in totals and isinstance(value, float | np.floating):
            return np.float64(value)
        if name in totals and isinstance(value, np.integer):
            return np.int64(value)
        return value

    metric.EvalMetric.__getattribute__ = attribute


def _take_named_tuples(multiarray: ModuleType) -> None:
    """Lets `mx.np` convert the named tuples of `qr`, `svd` and their like.

    NumPy returns those since 1.25, and they cannot be made from a list.
    """
    convert = multiarray._as_mx_np_array

    def convert_plainly(value: Any, ctx: Any = None) -> Any:
        return convert(tuple(value) if isinstance(value, tuple) else value, ctx)

    vars(multiarray)["_as_mx_np_array"] = convert_plainly


def _call_tobytes(recordio: ModuleType) -> None:
    """Makes `recordio` call `tobytes`.

    NumPy 2.3 removed the method `tostring`, and an array's class cannot be given it again.
    """
    for function in (recordio.pack, recordio.pack_img):
        names = ["tobytes" if name == "tostring" else name for name in function.__code__.co_names]
        function.__code__ = function.__code__.replace(co_names=tuple(names))


def _hash_bytes_as_an_array(subwords: ModuleType) -> None:
    """Gives fastText's hash its bytes as an array.

    It needs `np.int8(195)` to wrap round, which on NumPy 2 only NumPy's own integers do.
    """
    hash_bytes = subwords._fasttext_hash
    if isinstance(hash_bytes, FunctionType):  # numba's compiled one wraps by itself
        vars(subwords)["_fasttext_hash"] = lambda ngram: hash_bytes(np.frombuffer(ngram, np.uint8))


_REPAIRS: dict[str, Callable[[ModuleType], None]] = {"mxnet.numpy.multiarray": _take_named_tuples}
if HAS_NUMPY_2:
    _REPAIRS |= {
        "mxnet._ctypes.ndarray": _write_scalars_plainly,
        "mxnet._ctypes.symbol": _write_scalars_plainly,
        "mxnet.symbol.symbol": _write_scalars_plainly,
        "mxnet.io.io": _write_scalars_plainly,
        "mxnet.metric": _keep_totals_in_64_bits,
        "mxnet.recordio": _call_tobytes,
        "gluonnlp.vocab.subwords": _hash_bytes_as_an_array,
    }


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)
        if self.name in _REPAIRS:
            _REPAIRS[self.name](module)


class _Finder:
    """Finds the two packages' modules where Python would, and has `_Loader` load them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
