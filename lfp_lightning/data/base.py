"""What our data modules share: their sizes, their splits and their loaders."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.loader import Batch, BatchLoader, BatchShards, Points

Split = Literal["train", "val", "test"]
Frequencies = Sequence[float] | Sequence[Sequence[float]]

# Lightning's work between epochs costs about as much as ten updates of a small network.
_FULL_BATCH_REPEATS = 100
_SMALLEST_EVALUATION_BATCH = 256


class SupervisedData(LightningDataModule, ABC):
    """A data set held in memory as tensors ``x`` and ``y``.

    A subclass sets the attributes below and defines :meth:`load`. Regression targets are floats of shape
    ``(n, out_features)``; class labels are integers of shape ``(n,)``.

    Attributes:
        input_shape: The shape of one input.
        out_features: The number of target columns, or of classes.
        task: ``"regression"`` or ``"classification"``.
        frequencies: The target's frequencies in radians per input unit, where they are known.
        time_unit: Where the only input is time, the seconds in one unit of it. Frequencies are then said as periods.

    Args:
        batch_size: Points per update over all ranks together, so that the number of devices does not change the
            training. None takes every point in every update.
        repeats: Passes over the training set in one epoch. By default 100 for full batches and otherwise 1.
        seed: Fixes the sample, the split and the order of batches.
    """

    input_shape: tuple[int, ...]
    out_features: int = 1
    task: Literal["regression", "classification"] = "regression"
    frequencies: Frequencies | None = None
    time_unit: float | None = None

    def __init__(self, *, batch_size: int | None = None, repeats: int | None = None, seed: int = 0) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, repeats=repeats)
        self.batch_size = batch_size
        self.repeats = repeats
        self.seed = seed
        self._splits: dict[str, Batch] | None = None

    @property
    def in_features(self) -> int:
        """The number of values in one input."""
        return math.prod(self.input_shape)

    @abstractmethod
    def load(self) -> dict[str, Batch]:
        """``(x, y)`` under ``"train"`` and ``"test"``, and under ``"val"`` if that differs from the test points."""

    def points(self, split: Split = "train") -> Batch:
        """All of a split's inputs and targets, ``(x, y)``, loaded on first use."""
        if split not in ("train", "val", "test"):
            raise UsageError(f"split must be 'train', 'val' or 'test', not {split!r}.")
        if self._splits is None:
            self._splits = self.load()
        return self._splits.get(split, self._splits["test"])

    def setup(self, stage: str | None = None) -> None:
        self.points()

    def train_dataloader(self) -> DataLoader:
        size = len(self.points()[0])
        batch_size = min(self.batch_size or size, size)
        if self.trainer is not None and batch_size < self.trainer.world_size:
            raise UsageError(
                f"A batch of {batch_size} points cannot be shared by {self.trainer.world_size} ranks. "
                "Use fewer devices, or more points in a batch."
            )
        repeats = self.repeats or (_FULL_BATCH_REPEATS if self.batch_size is None else 1)
        return self._loader("train", batch_size, repeats, self.seed)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._evaluation_loader("test")

    def _evaluation_loader(self, split: Split) -> DataLoader | list[DataLoader]:
        if not len(self.points(split)[0]):
            return []
        return self._loader(split, max(self.batch_size or len(self.points()[0]), _SMALLEST_EVALUATION_BATCH))

    def _loader(self, split: Split, batch_size: int, repeats: int = 1, seed: int | None = None) -> DataLoader:
        rank, world_size = (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)
        points = Points(*self.points(split))
        shards = BatchShards(points, batch_size, repeats=repeats, seed=seed, rank=rank, world_size=world_size)
        return BatchLoader(points, shards, **self.loader_options())

    def loader_options(self) -> dict[str, object]:
        """Further arguments of each ``DataLoader``, such as ``num_workers``. Small batches in memory need none."""
        return {}

    def __getstate__(self) -> dict[str, object]:
        # `ddp_spawn` would pass the tensors through shared memory, of which a container has little.
        return {**self.__dict__, "_splits": None}


def require_positive(**counts: int | None) -> None:
    """Refuse any count that is given and below 1."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UsageError(f"{name} must be at least 1, not {count}.")
