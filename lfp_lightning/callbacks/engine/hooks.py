"""Where a diagnostic meets Lightning: its hooks, and its state in a checkpoint."""

from typing import TYPE_CHECKING, Any, cast

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.compatibility import AnyCallback, check_strategy
from lfp_lightning.callbacks.engine.handoff import Handoff
from lfp_lightning.callbacks.engine.reader import Reader
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.watch import Watch
from lfp_lightning.record import Record

if TYPE_CHECKING:
    from lfp_lightning.callbacks.diagnostic import Diagnostic


class TrainerHooks(AnyCallback):
    """The half of :class:`Diagnostic` that Lightning calls."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._reader = Reader()
        self._watch: Watch | None = None
        self._handoff = Handoff()
        # How to go on from a run that is over, or from a checkpoint; see `Watch.progress`.
        self._progress: dict[str, Any] | None = None
        self._stage: str | None = None
        self._named = False

    @property
    def _diagnostic(self) -> "Diagnostic":
        return cast("Diagnostic", self)

    @property
    def record(self) -> Record:
        """The history, context and failures together, as the report takes them."""
        if self._watch is None and (state := self._handoff.receive()) is not None:
            self._load(state)
        return self._record

    @property
    def follows_steps(self) -> bool:
        """Whether the diagnostic has per-step work."""
        owners = (cls for cls in type(self).__mro__ if {"before_batch", "after_step"} & set(vars(cls)))
        return len(list(owners)) > 1

    @property
    def saved_state(self) -> dict[str, Any] | None:
        """What ``get_state`` gave at the end of the last run, or in the checkpoint that was loaded."""
        return self._progress["state"] if self.record.history and self._progress else None

    @property
    def state_key(self) -> str:
        # Lightning demands distinct keys when the Trainer is built, before `setup` can tell two instances apart.
        return f"lfp_lightning/{self.record.name}" + ("" if self._named else f"@{id(self)}")

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._stage = stage
        if stage != "predict":
            check_strategy(trainer, type(self).__name__)
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        others = [other for other in callbacks if isinstance(other, TrainerHooks) and other is not self]
        taken = {other.record.name for other in others if other._named or other._diagnostic.options.name}
        name = self.record.name
        if name in taken and self._diagnostic.options.name:
            raise ValueError(f"Two diagnostics have the name {name!r}, so their keys collide. Give each its own name=.")
        numbered = (name, *(f"{name}_{number}" for number in range(2, len(others) + 2)))
        self.record.name = next(candidate for candidate in numbered if candidate not in taken)
        self._named = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        progress = self._progress if self.record.history else None
        if progress is None or trainer.global_step == 0 or progress["step"] != trainer.global_step:
            progress, self._record = None, Record(self.record.name, self.record.kind)
        self._start(trainer, pl_module, progress)

    def _start(self, trainer: pl.Trainer, model: pl.LightningModule, progress: dict[str, Any] | None) -> Watch:
        diagnostic = self._diagnostic
        self._reader = Reader(trainer, RunData(trainer, diagnostic.options.unpack))
        self._reader.choose_probe(diagnostic, model, diagnostic.options.probe, progress and progress["probe"])
        self._watch = Watch(diagnostic, trainer, self._reader, progress)
        return self._watch

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._watch is not None:
            self._watch.before_batch(batch, batch_idx)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._watch is not None:
            self._watch.after_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Lightning also calls this when it stops in mid-epoch. Otherwise it catches epochs that the module cut short.
        if self._watch is not None and not trainer.should_stop and trainer.global_step != trainer.max_steps:
            self._watch.after_epoch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._watch is not None:
            self._watch.finish()
        self._release()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._stage != "fit":
            self.on_test_start(trainer, pl_module)
        elif self._watch is not None:
            self._watch.before_validation()

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Evaluation on its own takes one reading. It never disturbs the history of a training run."""
        if self.follows_steps or (self.record.history and self._progress and self._progress["trained"]):
            return
        self._record = Record(self.record.name, self.record.kind)
        self._start(trainer, pl_module, None).begin()
        self.on_train_end(trainer, pl_module)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        """Keep how far the run came, and let go of its Trainer."""
        if self._watch is None:
            return
        self._watch.release()
        self._progress = self._watch.progress() if self._record.history else None
        first_rank, self._watch, self._reader = self._reader.ranks.rank == 0, None, Reader()
        if first_rank and self._handoff.in_worker and self._record.history:
            self._handoff.send(self.state_dict() | self._record.to_state())

    def state_dict(self) -> dict[str, Any]:
        if not self.record.history:
            return {}
        progress = self._progress if self._watch is None else self._watch.progress()
        return self.record.to_state(thin=True) | {"progress": progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `trainer.test(ckpt_path="best")` would otherwise cut the history back to that checkpoint.
        if state_dict and (self._stage in (None, "fit") or not self.record.history):
            self._load(state_dict)

    def _load(self, state: dict[str, Any]) -> None:
        self._record, self._progress, self._named = Record.from_state(state), state.get("progress"), True
