"""A Trainer's data, as the model receives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.compatibility import overrides
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.core.batches import count_rows, is_stream, sample, sample_batch
from lfp_lightning.core.unpacking import Unpack

# Keeps a default probe of large images to 256 MB in float32.
_MOST_DEFAULT_VALUES = 1 << 26


class RunData:
    """Samples of the training and validation data, passed through the run's own batch-transfer hooks.

    ``first_batch`` is the batch that this rank is about to train on when ``prepare`` is called.
    """

    def __init__(self, trainer: pl.Trainer, unpack: Unpack | None) -> None:
        self._trainer, self._unpack = trainer, unpack
        self._loaders: dict[str, Any] = {}
        self.first_batch: Any = None

    @property
    def datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def has(self, split: str) -> bool:
        return self._loader(split) is not None and self.count(split) != 0

    def count(self, split: str) -> int | None:
        """The number of points, or None where only reading them would tell."""
        return count_rows(self._loader(split))

    def is_stream(self, split: str) -> bool:
        return is_stream(self._loader(split))

    def sample(self, split: str | None, default_split: str, size: int | None, default_size: int) -> Probe:
        """A probe by the user's ``split`` and ``size``, or else by the defaults, as far as they fit the data."""
        if split == "val" and not self.has("val"):
            raise ValueError("split='val' needs validation data, and this run has none. Use split='train', or probe=.")
        source = next(name for name in (split or default_split, "train", "val") if self.has(name))
        if size is None:
            row = self.probe(source, 1)
            values = row.x.numel() + (0 if row.y is None else row.y.numel())
            size = min(default_size, max(2, _MOST_DEFAULT_VALUES // values))
        return self.probe(source, size)

    def probe(self, split: str, size: int | None) -> Probe:
        """``size`` points, or all. Hooks that augment only during training are told that this is evaluation."""
        with self._evaluating():
            x, y = sample(self._loader(split), size, self._unpack, transfer=self._transfer)
        return Probe(x, y, split)

    def batch(self, size: int) -> Any:
        """Training points as one batch, in the structure that ``training_step`` takes."""
        split = "train" if self.has("train") else "val"
        if self.first_batch is not None and self.is_stream(split):
            return self.first_batch  # a stream that is being read can seldom be copied
        with self._evaluating():
            return sample_batch(self._loader(split), size, self._transfer)

    def _loader(self, split: str) -> Any:
        if split not in self._loaders:
            self._loaders[split] = self._training_loader() if split == "train" else self._held_out_loader()
        return self._loaders[split]

    def _training_loader(self) -> Any:
        return self._trainer.train_dataloader if self._trainer.state.fn == "fit" else None

    def _held_out_loader(self) -> Any:
        trainer = self._trainer
        loaders = trainer.test_dataloaders if trainer.state.fn == "test" else trainer.val_dataloaders
        if loaders is None and trainer.enable_validation:
            # Lightning has not asked for it yet when validation starts at a later epoch, and has no public way to.
            loaders = trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
        if isinstance(loaders, list | tuple | dict):
            return next(iter(loaders.values() if isinstance(loaders, dict) else loaders), None)
        return loaders

    def _transfer(self, batch: Any) -> Any:
        trainer, datamodule = self._trainer, self.datamodule
        owns_hook = datamodule is not None and overrides(datamodule, "on_before_batch_transfer")
        hooks: Any = datamodule if owns_hook else trainer.lightning_module
        batch = hooks.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        stage = self._trainer.state.stage
        if self._trainer.training:
            self._trainer.validating = True
        try:
            yield
        finally:
            self._trainer.state.stage = stage
