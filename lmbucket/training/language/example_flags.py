"""The flags of MXNet's language-model examples, as settings of ours."""

from collections.abc import Callable, Mapping
from typing import Any

from lmbucket.errors import LmbucketError

Meaning = Callable[[Any], dict[str, Any]]


def _named(setting: str) -> Meaning:
    return lambda value: {setting: value}


def _only(*heeded: Any, otherwise: str) -> Meaning:
    """For values that describe what we do anyway."""

    def check(value: Any) -> dict[str, Any]:
        if value not in heeded:
            raise LmbucketError(otherwise)
        return {}

    return check


def _gpus(numbers: str) -> dict[str, Any]:
    return {"ctx": ",".join(f"gpu:{n.strip()}" for n in str(numbers).split(",") if n) or "cpu"}


def _model(name: str) -> dict[str, Any]:
    return {"model": "rnn" if name == "rnn_tanh" else name}


_LOOKS_AHEAD = "a bidirectional model would see the words that it predicts; leave out that flag"
_RESUMES = "the same command resumes a run; to go on from PREFIX-0003.params, give it as --init"
_WORKERS = "--kv-store is local or device here; for several processes, give --workers"
# The type of each flag's value, and what it means.
EXAMPLE_FLAGS: dict[str, tuple[type, Meaning]] = {
    **dict.fromkeys(("num_hidden", "nhid"), (int, _named("hidden"))),
    **dict.fromkeys(("num_embed", "emsize"), (int, _named("embed"))),
    **dict.fromkeys(("num_layers", "num_lstm_layer", "nlayers"), (int, _named("layers"))),
    **dict.fromkeys(("disp_batches", "log_interval"), (int, _named("log_every"))),
    **dict.fromkeys(("model_prefix", "save"), (str, _named("out"))),
    "num_epochs": (int, _named("epochs")),
    "mom": (float, _named("momentum")),
    "wd": (float, _named("weight_decay")),
    "tied": (bool, _named("tie")),
    "rnntype": (str, _model),
    "bptt": (int, lambda window: {"context": "stream", "window": window}),
    "gpus": (str, _gpus),
    "cuda": (bool, lambda on: _gpus("0" * on)),
    "stack_rnn": (bool, lambda _: {}),  # the same model either way
    "kv_store": (str, _only("local", "device", otherwise=_WORKERS)),
    "dtype": (str, _only("float32", otherwise="weights are float32; see --precision")),
    "load_epoch": (int, _only(0, otherwise=_RESUMES)),
    "bidirectional": (bool, _only(False, otherwise=_LOOKS_AHEAD)),
}


def respelt(flags: Mapping[str, Any]) -> dict[str, Any]:
    ours = {name: value for name, value in flags.items() if name not in EXAMPLE_FLAGS}
    ours |= _model(ours["model"]) if "model" in ours else {}
    for name, value in flags.items():
        meant = EXAMPLE_FLAGS[name][1](value) if name not in ours and value is not None else {}
        for setting, own in meant.items():
            if ours.get(setting) not in (None, own):
                raise LmbucketError(f"{name} and {setting} disagree; give only one of them")
            ours[setting] = own
    if flags.get("mom") is not None and ours.get("optimizer") is None:
        ours["optimizer"] = "sgd"  # the examples' default
    return ours
