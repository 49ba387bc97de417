"""The place of one `batchify` loop among its tasks, and how it is saved and taken up again."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from lmbucket.adapters.pytext.task_readers import TaskReader, next_batch, next_pass, open_reader
from lmbucket.batching.state import State, counters
from lmbucket.errors import LmbucketError

Tasks = Mapping[str, Any]  # name: iterable, or Stream


@dataclass
class Loop:
    turn: int = 0
    underway: bool = False
    readers: dict[str, Any] = field(default_factory=dict)  # a user's iter_dict holds any iterators
    loaded: dict[str, Any] = field(default_factory=dict)  # tasks' states, until the tasks come

    @classmethod
    def from_state(cls, state: State) -> "Loop":
        turn, underway = counters(state, "turn", "underway")
        position = state["position"]
        loaded = {name: deepcopy(position["tasks"][name]) for name in position["order"]}
        return cls(turn, bool(underway), loaded=loaded)

    def position(self) -> dict[str, Any]:
        if foreign := self._foreign():
            raise LmbucketError(
                f"iter_dict[{foreign[0]!r}] is an iterator of your own, whose place cannot be "
                "saved; set iter_dict to None, and let batchify fill it"
            )
        tasks = self.loaded
        if not tasks:
            tasks = {name: reader.state_dict() for name, reader in self.readers.items()}
        # The order goes apart, because some JSON writers sort keys.
        order = list(tasks)
        return {"turn": self.turn, "underway": int(self.underway), "tasks": tasks, "order": order}

    def _foreign(self) -> list[str]:
        """Returns the names of the tasks whose iterators are the user's."""
        return [name for name, reader in self.readers.items() if not isinstance(reader, TaskReader)]

    def detached(self) -> "Loop":
        """Returns the same place without the tasks, which may be large or impossible to copy."""
        return replace(self) if self._foreign() else Loop.from_state({"position": self.position()})

    def restored(self, iterators: Tasks, names: list[str]) -> "Loop":
        """Returns this loop with its tasks where the loaded state has them."""
        if self.underway and names != list(self.loaded):
            raise LmbucketError(
                f"cannot resume: the tasks were {list(self.loaded)} and are now {names}. Pass the "
                "same tasks in the same order, or start afresh"
            )
        readers = {name: open_reader(name, iterators[name]) for name in names}
        owners: dict[int, str] = {}
        for name, reader in readers.items():
            if hasattr(reader.source, "reset") and reader.outlasts_pass:
                owner = owners.setdefault(id(reader.source), name)
                if owner != name:
                    raise LmbucketError(
                        f"cannot resume: tasks {owner!r} and {name!r} are one object, which has "
                        "one place; give each task its own"
                    )
            if self.underway or (reader.outlasts_pass and name in self.loaded):
                try:
                    reader.load_state_dict(self.loaded[name])
                except LmbucketError as error:
                    raise LmbucketError(f"task {name!r}: {error}") from error
        return Loop(self.turn, self.underway, readers)

    def following(self, iterators: Tasks, names: list[str], turn: int = 0) -> "Loop":
        """Returns a loop with every task at the start of its next pass. This one can go on too."""
        readers = {name: next_pass(name, self.readers.get(name), iterators[name]) for name in names}
        return Loop(turn, underway=True, readers=readers)

    def serve(self, name: str, source: Any) -> tuple[str, Any]:
        batch = next_batch(name, self.readers, source)
        self.turn += 1
        return name, batch
