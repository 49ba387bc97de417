"""The flags of MXNet's language-model examples, as settings of ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lmbucket.errors import LmbucketError

Meaning = Callable[[Any], dict[str, Any]]


def _named(setting: str) -> Meaning:
    return lambda value: {setting: value}


def _only(accepted: Sequence[Any], otherwise: str) -> Meaning:
    """Returns a meaning that sets nothing, for values that describe what we do anyway.

    Any other value is refused with the message `otherwise`.
    """

    def check(value: Any) -> dict[str, Any]:
        if value not in accepted:
            raise LmbucketError(otherwise)
        return {}

    return check


def _gpus(numbers: str) -> dict[str, Any]:
    contexts = [f"gpu:{number.strip()}" for number in str(numbers).split(",") if number]
    return {"ctx": ",".join(contexts) if contexts else "cpu"}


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
    "cuda": (bool, lambda on: {"ctx": "gpu:0" if on else "cpu"}),
    "stack_rnn": (bool, lambda _: {}),  # the same model either way
    "kv_store": (str, _only(["local", "device"], otherwise=_WORKERS)),
    "dtype": (str, _only(["float32"], otherwise="weights are float32; see --precision")),
    "load_epoch": (int, _only([0], otherwise=_RESUMES)),
    "bidirectional": (bool, _only([False], otherwise=_LOOKS_AHEAD)),
}


def respelt(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with those of MXNet's examples turned into our settings."""
    ours = {name: value for name, value in flags.items() if name not in EXAMPLE_FLAGS}
    if "model" in ours:
        ours |= _model(ours["model"])
    for name, value in flags.items():
        if name not in EXAMPLE_FLAGS or value is None:
            continue
        _, meaning = EXAMPLE_FLAGS[name]
        for setting, meant in meaning(value).items():
            if ours.get(setting) not in (None, meant):
                raise LmbucketError(f"{name} and {setting} disagree; give only one of them")
            ours[setting] = meant
    if flags.get("mom") is not None and ours.get("optimizer") is None:
        ours["optimizer"] = "sgd"  # the examples' default
    return ours
