"""A plain loop's network, loss and optimizer as a LightningModule, and its data as loaders."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lfp_lightning.core.errors import UsageError
from lfp_lightning.watching.plain_data import as_loader, holds_tensors, of_batches

_REPEATS = 100  # of a full batch in an epoch, since Lightning's work between epochs costs as much as ten small steps


@dataclass(frozen=True)
class PlainRecipe:
    """The arguments of ``try_cures`` that say how a plain ``nn.Module`` is trained."""

    loss: Callable[..., Any]
    optimizer: Callable[..., Optimizer]
    scheduler: Callable[[Optimizer], Any] | None


class PlainModule(pl.LightningModule):
    """A plain ``nn.Module`` that trains by its recipe."""

    def __init__(self, net: nn.Module, recipe: PlainRecipe) -> None:
        super().__init__()
        self.net, self._recipe = net, recipe
        self._arguments = _places_in(recipe.loss)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        loss = self._recipe.loss(*(self.net, batch)[: self._arguments])
        return loss[0] if isinstance(loss, tuple | list) else loss

    def validation_step(self, batch: object, batch_idx: int) -> None:
        """Nothing: Lightning lets the diagnostics see held-out data only in a module that has this method."""

    def configure_optimizers(self) -> Any:
        optimizer = self._recipe.optimizer(self.net.parameters())
        if self._recipe.scheduler is None:
            return optimizer
        schedule = {"scheduler": self._recipe.scheduler(optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def _places_in(loss: Callable[..., Any]) -> int:
    """How many of the network and the batch a loss can be given by position."""
    kinds = [one.kind for one in inspect.signature(loss).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return 2
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def users_module(module: nn.Module) -> nn.Module:
    """What the user's ``build`` returned."""
    return module.net if isinstance(module, PlainModule) else module


def loader_of(split: str, data: object, batch_size: int | None, *, counts_epochs: bool) -> object:
    """Tensors, a dataset or a list of batches as a loader. What Lightning takes itself is left as it is."""
    if data is None:
        return None
    if isinstance(data, Iterator):
        raise UsageError(f"Each trial reads {split} from its start, so pass a loader or a list, and no generator.")
    parts = list(data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple | list) else [data])
    if (
        not isinstance(data, Dataset)
        and parts
        and not any(isinstance(p, tuple | list | Mapping) or hasattr(p, "__array__") for p in parts)
    ):
        return data
    loader = as_loader(split, data, batch_size)
    assert loader is not None
    if split == "train" and holds_tensors(loader) and batch_size is None:
        whole = loader.dataset[list(range(len(loader.dataset)))]  # type: ignore[arg-type]
        return of_batches([whole] * (1 if counts_epochs else _REPEATS))
    if split == "train" and loader.batch_size is not None and not isinstance(data, IterableDataset):
        size = batch_size or len(loader.dataset)  # type: ignore[arg-type]
        return DataLoader(loader.dataset, size, shuffle=True, collate_fn=loader.collate_fn)
    return loader


def no_data(*, counts_epochs: bool) -> DataLoader:
    """The loader of a loss that draws its own points. Lightning would skip a batch of None."""
    return of_batches([()] * (1 if counts_epochs else _REPEATS))
