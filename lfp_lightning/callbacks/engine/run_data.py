"""A Trainer's data, as the model receives it."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl

from lfp_lightning.callbacks.engine.options import Options
from lfp_lightning.callbacks.engine.probing import observed_probe, user_pairs_points
from lfp_lightning.callbacks.engine.ranks import Ranks
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.core.batches import batch_size_of, count_items, is_stream, join_batches, sample_batches
from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.structures import fresh, map_tensors
from lfp_lightning.observing.rehearsal import rehearsal

# Keeps a default probe of large images to 256 MB in float32.
_MOST_DEFAULT_VALUES = 1 << 26
_MOST_SERVED_BATCHES = 64


class RunData:
    """Samples of the training and validation data, passed through the run's own batch-transfer hooks.

    A dataset is sampled by index. A stream is never read, since even a copy shares its queue or file: its sample is
    the first batches that the Trainer serves. So is that of any data whose sampled batches the step does not take.

    Attributes:
        first_batch: The batch that this rank is about to train on when ``prepare`` is called.
        served: By split, the batches that were kept.
        default_size: The size of the last sample. A resumed run is told it, so that it reads the same points.
    """

    def __init__(self, trainer: pl.Trainer, options: Options, ranks: Ranks) -> None:
        self._trainer, self._options, self._ranks = trainer, options, ranks
        self._loaders: dict[str, Any] = {}
        self._by_index: dict[str, bool] = {}
        self._small_probes: dict[str, tuple[Probe, int]] = {}
        self._fewest_items = sys.maxsize
        self._wanted: dict[str, int] = {}
        self.first_batch: Any = None
        self.default_size: int | None = None
        self.served: dict[str, list[Any]] = {"train": [], "val": []}

    @property
    def datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    @property
    def weights(self) -> int:
        """The number of the model's weights, by which a default probe can be fitted to its cost."""
        return sum(parameter.numel() for parameter in self._trainer.lightning_module.parameters())

    def has(self, split: str) -> bool:
        """Whether the run has such data."""
        loader = self._loader(split)
        if loader is None or (items := count_items(loader)) is not None:
            return loader is not None and items != 0
        try:
            return len(loader) > 0
        except (TypeError, NotImplementedError):  # a stream of unknown length
            return True
        except ValueError:  # a wrapper of no loaders at all
            return False

    def count(self, split: str) -> int | None:
        """The number of points. For a stream, that of the batches which were kept."""
        if not self._is_indexed(split) and not self.served[split]:
            return None
        points, items = self._points_and_items(split)
        return round(points / items * self._items(split))

    def is_stream(self, split: str) -> bool:
        """Whether the data can only be read in order."""
        return is_stream(self._loader(split))

    def serve(self, split: str, batch: Any, *, every: bool = False) -> None:
        """Keep a copy of a batch that the Trainer is about to use: if it is wanted, or if it may be with ``every``."""
        unknown = _MOST_SERVED_BATCHES if every and not self._is_indexed(split) else 1
        if len(self.served[split]) < self._wanted.get(split, unknown):
            self.served[split].append(fresh(batch))

    @property
    def is_waiting(self) -> bool:
        """Whether a sample was asked for that needs more batches than have been served."""
        return any(len(self.served[split]) < wanted for split, wanted in self._wanted.items())

    def sample(self, split: str | None, default_split: str, size: int | None, default_size: int) -> Probe:
        """A probe by the user's ``split`` and ``size``, or else by the defaults, as far as they fit the data."""
        if split == "val" and not self.has("val"):
            raise UsageError("split='val' needs validation data, and this run has none. Use split='train', or probe=.")
        source = next(name for name in (split or default_split, "train", "val") if self.has(name))
        self._fewest_items = max(2, size or default_size)
        try:
            small = self._small_probe(source)
        except NotApplicableError:
            if split is not None or source == "train" or not self.has("train"):
                raise
            self._wanted.pop(source, None)
            small = self._small_probe(source := "train")
        if size is None:
            # A prediction is compared in float64, in several copies.
            targets = 0 if small.y is None else small.y[0].numel()
            values = small.x[0].numel() + 16 * (small.observation.predictions_per_row if small.observation else targets)
            size = min(default_size, max(2, _MOST_DEFAULT_VALUES // max(1, values)))
            if self._options.budget.share is not None and self.default_size is None:
                size = min(size, self._affordable_points(small, max(1, targets)))
            size = self.default_size or size
        self.default_size = size
        return self.probe(source, size)

    def _affordable_points(self, small: Probe, targets: int) -> int:
        began = time.perf_counter()
        if small.observation is None or next(small.observation.steps(self._trainer.lightning_module)).loss is None:
            return sys.maxsize
        points = self._options.budget.affordable_points(small.observation.rows, time.perf_counter() - began, targets)
        return self._ranks.from_first(points)

    def probe(self, split: str, size: int | None) -> Probe:
        """``size`` points, or all, of ``"train"``, ``"val"`` or ``"train+val"``."""
        batches, paired = [], False
        if "+" not in split and (small := self._small_probe(split)).observation is not None:
            is_all = self._small_probes[split][1] == self._items(split) and self._is_indexed(split)
            if len(small.x) == size or (is_all and len(small.x) <= (size or len(small.x))):
                return small
        for part in split.split("+"):
            points, items = self._points_and_items(part)
            paired = self._small_probe(part).observation is None
            batches += self._batches(part, size and math.ceil(size * items / points), whole=paired)
        return self._probe_of(batches, size, split, paired)

    def pairs(self) -> Probe:
        """Every training point, as the batches hold it."""
        return self._probe_of(self._batches("train", None, whole=True), None, "train", paired=True)

    def batch(self, size: int) -> Any:
        """Training points as one batch, in the structure that ``training_step`` takes."""
        split = "train" if self.has("train") else "val"
        return self._batches(split, size, whole=True)[0] if self._is_indexed(split) else self._served(split, 1)[0]

    def _probe_of(self, batches: list[Any], size: int | None, source: str, paired: bool) -> Probe:
        if not paired:
            return observed_probe(self._trainer.lightning_module, batches, size, source)
        try:
            return Probe(*join_batches(batches, size, self._options.unpack), source)
        except NotApplicableError as error:
            raise (UsageError if self._options.unpack else NotApplicableError)(str(error)) from error

    def _small_probe(self, split: str) -> Probe:
        """That of a single batch, which shows how many points an item gives and how large they are."""
        while split not in self._small_probes:
            try:
                indexed = self._is_indexed(split)
                items = min(batch_size_of(self._loader(split)) or 1, self._fewest_items) if indexed else 1
                batches = self._batches(split, items)[:1]
                paired = user_pairs_points(self._trainer.lightning_module, self._options, batches[0])
                probe = self._probe_of(batches, None, split, paired)
                self._small_probes[split] = probe, min(items, self._items(split))
            except NotApplicableError:
                if not self._is_indexed(split):
                    raise
                self._by_index[split] = False
        return self._small_probes[split][0]

    def _points_and_items(self, split: str) -> tuple[int, int]:
        probe = self._small_probe(split)
        return max(1, probe.observation.rows if probe.observation else len(probe.x)), self._small_probes[split][1]

    def _items(self, split: str) -> int:
        return (count_items(self._loader(split)) or 0) if self._is_indexed(split) else len(self.served[split])

    def _is_indexed(self, split: str) -> bool:
        if split not in self._by_index:
            self._by_index[split] = not self.is_stream(split) and batch_size_of(self._loader(split)) is not None
        return self._by_index[split]

    def _batches(self, split: str, items: int | None, *, whole: bool = False) -> list[Any]:
        """Rank 0's, since ranks whose datasets differ must still read the same points."""
        if not self._is_indexed(split):
            return self._served(split, items)
        drawn: list[Any] | str = []
        if self._ranks.rank == 0:
            try:
                drawn = sample_batches(self._loader(split), items, whole=whole)
            except Exception as error:  # It may work in a loader's worker alone. Every rank must hear of that.
                drawn = f"{type(error).__name__}: {error}"
        if isinstance(drawn := self._ranks.from_first(drawn), str):
            raise NotApplicableError(f"The dataset cannot be sampled by index ({drawn}). Pass probe=(x, y).")
        with self._evaluating():
            return [self._transfer(batch) for batch in drawn]

    def _served(self, split: str, count: int | None) -> list[Any]:
        count = min(count or len(self.served[split]), _MOST_SERVED_BATCHES)
        self._wanted[split] = max(self._wanted.get(split, 1), count)
        if not self.served[split]:
            self._wanted[split] = _MOST_SERVED_BATCHES  # how many points a batch holds is not known yet
            raise NotApplicableError(f"The {split} data can only be read in order, and none was served. Pass probe=.")
        device = self._trainer.strategy.root_device
        kept = self._ranks.from_first(self.served[split][:count])
        return [map_tensors(lambda tensor: tensor.to(device), batch) for batch in kept]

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
        """Hooks that augment only during training are told that this is evaluation."""
        stage = self._trainer.state.stage
        if self._trainer.training:
            self._trainer.validating = True
        try:
            with rehearsal(self._trainer.lightning_module, hooks=False):
                yield
        finally:
            self._trainer.state.stage = stage
