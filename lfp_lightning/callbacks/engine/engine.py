"""What a diagnostic keeps from one run to the next: its record, its name, and its state in a checkpoint."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.handoff import Handoff
from lfp_lightning.callbacks.engine.interception import Interception
from lfp_lightning.callbacks.engine.plugin import Plugin
from lfp_lightning.callbacks.engine.reader import Reader
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.watch import Watch
from lfp_lightning.core.errors import UsageError
from lfp_lightning.record import Record


class Engine:
    """The machinery that one ``Diagnostic`` owns.

    Attributes:
        reader: Its access to the present run, or to none.
        watch: Its course through the present run, if there is one.
    """

    def __init__(self, diagnostic: Plugin, record: Record) -> None:
        self._diagnostic, self._record = diagnostic, record
        self.reader = Reader(diagnostic)
        self.watch: Watch | None = None
        self._handoff = Handoff()
        self._interceptions: list[Interception] = []
        # How to go on from a run that is over, or from a checkpoint; see `Watch.progress`.
        self._progress: dict[str, Any] | None = None
        self._stage: str | None = None
        self._named = False

    @property
    def record(self) -> Record:
        if self.watch is None and (state := self._handoff.receive()) is not None:
            self._load(state)
        return self._record

    @property
    def saved_state(self) -> dict[str, Any] | None:
        return self._progress["state"] if self.record.history and self._progress else None

    @property
    def state_key(self) -> str:
        # Lightning demands distinct keys when the Trainer is built, before `setup` can tell two instances apart.
        return f"lfp_lightning/{self.record.name}" + ("" if self._named else f"@{id(self)}")

    def setup(self, stage: str, others: list["Engine"]) -> None:
        """Take a name that none of the Trainer's ``others`` has."""
        self._stage = stage
        taken = {other.record.name for other in others if other._named or other._diagnostic.options.name}
        name = self.record.name
        if name in taken and self._diagnostic.options.name:
            raise UsageError(f"Two diagnostics have the name {name!r}, so their keys collide. Give each its own name=.")
        numbered = (name, *(f"{name}_{number}" for number in range(2, len(others) + 2)))
        self.record.name = next(candidate for candidate in numbered if candidate not in taken)
        self._named = True

    def has_held_out_data(self, trainer: pl.Trainer) -> bool:
        return RunData(trainer, self._diagnostic.options, self.reader.ranks).has("val")

    def start_training(self, trainer: pl.Trainer) -> None:
        progress = self._progress if self.record.history else None
        if progress is not None and (trainer.global_step == 0 or progress["step"] != trainer.global_step):
            progress = None
        watch = self._start(trainer, progress)

        # A strategy's hooks come after the callbacks' and the module's, which may anneal, build or swap weights.
        def before_batch(hook: Callable, batch: Any, batch_idx: int, *args: Any) -> None:
            hook(batch, batch_idx, *args)
            watch.before_batch(batch, batch_idx)

        def after_training(hook: Callable) -> None:
            hook()
            self.finish()

        self._interceptions = [
            Interception(trainer.strategy, "on_train_batch_start", before_batch),
            Interception(trainer.strategy, "on_train_end", after_training),
        ]

    def _start(self, trainer: pl.Trainer, progress: dict[str, Any] | None) -> Watch:
        if progress is None:
            self._record = Record(self.record.name, self.record.kind)
        self.reader = Reader(self._diagnostic, trainer)
        self.watch = Watch(self._diagnostic, trainer, self.reader, progress)
        return self.watch

    def start_evaluation(self, trainer: pl.Trainer) -> None:
        """Evaluation on its own takes one reading, at its end. It never disturbs the history of a training run."""
        if self._stage == "fit":
            if self.watch is not None:
                self.watch.before_validation()
        elif not (self._diagnostic.follows_steps or (self.record.history and (self._progress or {}).get("trained"))):
            self._start(trainer, None)

    def end_evaluation(self) -> None:
        if self.watch is not None and self._stage == "fit":
            self.watch.after_validation()
        elif self.watch is not None:
            self.watch.begin()
            self.finish()

    def finish(self) -> None:
        if self.watch is not None:
            self.watch.finish()
        self.release()

    def release(self) -> None:
        """Keep how far the run came, and let go of its Trainer."""
        if self.watch is None:
            return
        while self._interceptions:
            self._interceptions.pop().remove()
        self.watch.release()
        self._progress = self.watch.progress() if self._record.history else None
        self._diagnostic.release()
        first_rank, self.watch, self.reader = self.reader.ranks.rank == 0, None, Reader(self._diagnostic)
        if first_rank and self._handoff.in_worker and (state := self.state_dict()):
            self._handoff.send(state | self._record.to_state())

    def state_dict(self) -> dict[str, Any]:
        if not (self.record.history or self.record.failures):
            return {}
        progress = self._progress if self.watch is None else self.watch.progress()
        return self.record.to_state(thin=True) | {"progress": progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # `trainer.test(ckpt_path="best")` would otherwise cut the history back to that checkpoint.
        if state and (self._stage in (None, "fit") or not self.record.history):
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        self._record, self._progress, self._named = Record.from_state(state), state.get("progress"), True
