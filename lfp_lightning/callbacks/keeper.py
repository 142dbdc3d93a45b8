"""What a diagnostic keeps from one run to the next: its record, its name, and how far it came."""

from collections.abc import Callable, Sequence
from typing import Any

from lfp_lightning.callbacks.handoff import Handoff
from lfp_lightning.core.errors import UsageError
from lfp_lightning.record import Record, State
from lfp_lightning.watching.member import Member, Progress
from lfp_lightning.watching.plugin import Plugin
from lfp_lightning.watching.schedule import Schedule
from lfp_lightning.watching.watch import Watch


class Keeper:
    """The part of a ``Diagnostic`` that outlasts a run.

    Args:
        diagnostic: Its owner.
        schedule: Gives the owner's schedule.
        record: Its record so far.
        progress: How to go on from the run that made that record.
        is_named: Whether its name is settled.

    Attributes:
        member: Its part in the present run, if there is one.
        stage: What the Trainer was last set up for.
    """

    def __init__(
        self,
        diagnostic: Plugin,
        schedule: Callable[[], Schedule],
        record: Record,
        progress: Progress | None = None,
        is_named: bool = False,
    ) -> None:
        self.diagnostic, self._schedule, self._record = diagnostic, schedule, record
        self._progress, self.is_named = progress, is_named
        self.member: Member | None = None
        self.handoff = Handoff()
        self.stage: str | None = None

    @property
    def record(self) -> Record:
        if self.member is None and (state := self.handoff.receive()) is not None:
            self._load(state)
        return self._record

    @property
    def progress(self) -> Progress | None:
        """That of the present run, or else of the last."""
        if self.member is not None:
            return self.member.progress()
        return self._progress if self.record.history else None

    @property
    def saved_state(self) -> State | None:
        return self._progress["state"] if self.record.history and self._progress else None

    def join(self, watch: Watch, *, resume: bool) -> None:
        """Take part in a run: with the history so far if ``resume`` and the run goes on from there, else afresh."""
        progress, step = self.progress, watch.loop.step
        if not (resume and progress and step and progress["step"] == step):
            self._record, self._progress = Record(self.record.name, self.record.kind), None
        self.member = watch.join(self.diagnostic, self._schedule(), self._progress)

    def leave(self) -> None:
        """Keep how far the run came, and let go of it."""
        if (member := self.member) is None:
            return
        self._progress, self.member = member.progress(), None
        self.diagnostic.release()
        if member.loop.speaks and self.handoff.in_worker and (state := self.state_dict()):
            self.handoff.send(state | self._record.to_state())

    def state_dict(self) -> State:
        if not (self.record.history or self.record.failures):
            return {}
        return self.record.to_state(thin=True) | {"progress": self.progress}

    def load_state_dict(self, state: State) -> None:
        # A rate finder reloads the present state in mid-run, and `trainer.test(ckpt_path="best")` an earlier one.
        if state and self.member is None and (self.stage in (None, "fit") or not self.record.history):
            self._load(state)

    def _load(self, state: State) -> None:
        self._record, self._progress, self.is_named = Record.from_state(state), state.get("progress"), True


def keeper_of(diagnostic: Any) -> Keeper:
    return diagnostic._keeper


def take_names(keepers: Sequence[Keeper]) -> None:
    """Number those that have the same default name as another."""
    for keeper in keepers:
        others = (other for other in keepers if other is not keeper)
        taken = {other.record.name for other in others if other.is_named or other.diagnostic.options.name}
        name = keeper.record.name
        if name in taken and keeper.diagnostic.options.name:
            raise UsageError(f"Two diagnostics have the name {name!r}, so their keys collide. Give each its own name=.")
        numbered = (name, *(f"{name}_{number}" for number in range(2, len(keepers) + 1)))
        keeper.record.name, keeper.is_named = next(one for one in numbered if one not in taken), True
