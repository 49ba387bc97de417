"""`cpu(1)` and `cpu(2)` as foreign devices: what would crash on a GPU fails here too."""

import ctypes
import pkgutil
import sys

import lmbucket
from lmbucket import backend, devices
from lmbucket.backend import mx

FOREIGN = (mx.cpu(1), mx.cpu(2))
NDArray = mx.nd.NDArray


def _contexts(values):
    flat = [
        own for value in values for own in (value if isinstance(value, list | tuple) else [value])
    ]
    return {own.context for own in flat if isinstance(own, NDArray)}


def _replace_everywhere(patch, old, new):
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("lmbucket", "mxnet"):
            for attribute, value in list(vars(module).items()):
                if value is old:
                    patch.setattr(module, attribute, new)


def is_host(ctx):
    return ctx not in FOREIGN


def install(patch):
    """Returns a list that gets "wait" for each blocking call, and the device of each operator."""
    for module in pkgutil.walk_packages(lmbucket.__path__, "lmbucket."):
        if not module.name.rpartition(".")[2].startswith("_"):
            __import__(module.name)
    copy = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(b"_copyto", ctypes.byref(copy)))
    events, view, invoke = [], backend.numpy_view, mx.nd.register._imperative_invoke

    def note(values, what):
        found = _contexts(values)
        assert len(found) < 2 or not found & set(FOREIGN), f"{what} over {found}"
        events.extend(found & set(FOREIGN))

    def numpy_view(array, **options):
        assert is_host(array.context), "a view of a device's memory"
        return view(array, **options)

    def operator(handle, arrays, keys, values, out, *rest):
        if handle != copy.value:
            note([*arrays, out], "an operator")
        return invoke(handle, arrays, keys, values, out, *rest)

    def wrap(owner, name, before):
        old = getattr(owner, name)

        def new(*arguments, **keywords):
            before(*arguments, **keywords)
            return old(*arguments, **keywords)

        patch.setattr(owner, name, new)

    def blocks(array, *_):
        events.extend(["wait"] * (array.context in FOREIGN))

    _replace_everywhere(patch, devices.is_host, is_host)
    _replace_everywhere(patch, view, numpy_view)
    _replace_everywhere(patch, invoke, operator)
    wrap(mx.nd.CachedOp, "__call__", lambda _, *arrays, **__: note(arrays, "a graph"))
    wrap(
        mx.autograd,
        "backward",
        lambda heads, grads=None, *_, **__: note([heads, grads], "a backward pass"),
    )
    wrap(
        NDArray,
        "backward",
        lambda head, gradient=None, **_: note([head, gradient], "a backward pass"),
    )
    for name in ("asnumpy", "wait_to_read", "_sync_copyfrom"):
        wrap(NDArray, name, blocks)
    wrap(mx.nd, "waitall", lambda: events.append("wait"))
    return events
