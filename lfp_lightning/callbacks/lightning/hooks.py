"""The half of a diagnostic that Lightning calls."""

import pytorch_lightning as pl

from lfp_lightning.callbacks.keeper import Keeper, take_names
from lfp_lightning.callbacks.lightning.attachment import Attachment
from lfp_lightning.callbacks.lightning.compatibility import PicklableCallback, callbacks_of
from lfp_lightning.record import State


class TrainerHooks(PicklableCallback):
    """Joins the Trainer's Watch, passes Lightning's hooks on to it, and keeps the record in checkpoints."""

    _keeper: Keeper
    _joined: Attachment | None = None

    @property
    def _attachment(self) -> Attachment | None:
        if self._joined is not None and self._joined.is_over:
            del self._joined
        return self._joined

    def __getstate__(self) -> State:
        return {name: value for name, value in super().__getstate__().items() if name != "_joined"}

    def _join(self, trainer: pl.Trainer) -> None:
        present = (one._attachment for one in callbacks_of(trainer) if isinstance(one, TrainerHooks))
        self._joined = next(filter(None, present), None) or Attachment(trainer)
        if self._has_work(self._joined):
            self._joined.join(self._keeper)

    def _has_work(self, attachment: Attachment) -> bool:
        """Whether it takes part in this run."""
        return True

    @property
    def state_key(self) -> str:
        # Lightning demands distinct keys when the Trainer is built, before `setup` can tell two instances apart.
        return f"lfp_lightning/{self._keeper.record.name}" + ("" if self._keeper.is_named else f"@{id(self)}")

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._keeper.stage = stage
        take_names([one._keeper for one in callbacks_of(trainer) if isinstance(one, TrainerHooks)])

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if attachment := self._attachment:
            attachment.release()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._join(trainer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if attachment := self._attachment:
            attachment.after_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if attachment := self._attachment:
            attachment.after_epoch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if attachment := self._attachment:
            attachment.end_training()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        keeper = self._keeper
        if attachment := self._attachment:
            attachment.before_validation()
        elif keeper.stage != "fit":  # Evaluation on its own never disturbs the history of a training run.
            has_trained = keeper.progress and keeper.progress["trained"]
            if not (has_trained or keeper.diagnostic.follows_steps):
                self._join(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (attachment := self._attachment) and not dataloader_idx:
            attachment.before_held_out_batch(self._keeper, batch, batch_idx)

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, *args: object, **kwargs: object
    ) -> None:
        if attachment := self._attachment:
            attachment.after_held_out_batch(outputs)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if attachment := self._attachment:
            attachment.after_validation()

    on_test_start, on_test_batch_start, on_test_end = on_validation_start, on_validation_batch_start, on_validation_end

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if attachment := self._attachment:
            attachment.abandon(exception)

    def state_dict(self) -> State:
        return self._keeper.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self._keeper.load_state_dict(state_dict)
