"""Lets a run resume whose folder names a wrapped cell's parameters as Gluon happened to.

Version 1 folders may hold `cell.gru0_i2h_weight` for what is now `cell.base_cell.i2h_weight`. Such
a run keeps its names to its end, since its checkpoints and its graph's digest are made of them.
"""

import re
from pathlib import Path

from lmbucket.backend import mx
from lmbucket.models.weights import named_parameters, rename
from lmbucket.training.state.run_folder import read_record

_WRAPPED = re.compile(r"(.*?)(?:base_cell\.)+(\w+)")


def keep_stored_names(block: mx.gluon.Block, folder: Path) -> None:
    record = read_record(folder)
    stored = record.identity.get("network", {}) if record else {}
    for name, parameter in named_parameters(block).items():
        if name not in stored and (wrapped := _WRAPPED.fullmatch(name)):
            wrapper, own_name = wrapped.groups()
            pattern = re.compile(rf"{re.escape(wrapper)}[^.]*{own_name}")
            for stored_name in filter(pattern.fullmatch, stored):
                rename(parameter, stored_name)
