"""What every trial shares, and how each gets a module, data and a Trainer of its own."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lfp_lightning.callbacks.lightning.compatibility import class_names
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.randomness import Generator, borrowed_randomness, is_global
from lfp_lightning.cures.isolation import NoLogger
from lfp_lightning.cures.plain import PlainModule, PlainRecipe
from lfp_lightning.runs.devices import with_default_devices

# These watch, show or save, and take no part in training.
_ONLOOKERS = {"Checkpoint", "ProgressBar", "ModelSummary", "Diagnostic", "ClosingReport", "DeviceStatsMonitor"}
_MOST_PARTS = 64  # of a list that may hold loaders or datasets. A longer one is data.


@dataclass
class Experiment:
    """The arguments of ``try_cures`` that describe the run.

    Attributes:
        options: The Trainer's.
        initial: The first weights of every trial, so that they are alike even if ``build`` ignores the seed.
    """

    build: Callable[[], nn.Module]
    train: object
    val: object
    recipe: PlainRecipe | None
    score: Callable[[Any], object] | None
    seed: int
    make_trainer: Callable[..., pl.Trainer] | None
    options: dict[str, Any]
    initial: dict[str, Tensor] = field(default_factory=dict)

    def draw_initial_weights(self) -> None:
        """Set ``initial``. It builds twice, to see whether ``build`` makes anything anew."""
        first, other = self.module(), self.module()
        if {*map(id, first.parameters())} & {*map(id, other.parameters())}:
            raise UsageError(
                "build() gave the same weights twice, so each trial would train the last one's. Make the network "
                "inside it, or return a copy.deepcopy of an untrained module."
            )
        self.initial = weights_of(first)

    def module(self, build: Callable[[], nn.Module] | None = None) -> pl.LightningModule:
        """Seed everything, and make a fresh module, by the run's own ``build`` or another."""
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(self.seed)
        made: Any = self.build()
        if build is not None:  # The batches depend on the numbers that the run's own has drawn.
            with borrowed_randomness(self.seed):
                made = build()
        if self.recipe is not None and isinstance(made, nn.Module):
            made = PlainModule(made, self.recipe)
        if "LightningModule" not in class_names(made):
            raise UsageError(
                f"build() returned a {type(made).__name__}. Return a LightningModule, or an nn.Module and pass "
                "loss=lambda net, batch: ... and optimizer=lambda parameters: ...."
            )
        if build is None:
            made.load_state_dict(self.initial, strict=False)
        return made

    def trainer(self, module: pl.LightningModule, callbacks: Sequence[pl.Callback]) -> pl.Trainer:
        """A Trainer that logs, shows and saves nothing."""
        options: dict[str, Any] = with_default_devices(self.options)
        options |= {"callbacks": list(callbacks), "profiler": None}
        devices = options["devices"] = 1 if options["devices"] in ("auto", "1") else options["devices"]
        count = len(devices) if isinstance(devices, list | tuple) else devices
        if options.get("strategy", "auto") != "auto" or count != 1:
            raise UsageError("Each trial takes one device. Leave out devices= and strategy=, and pass engine='ray'.")
        options |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options["logger"] = options.get("logger") is not False and not options.get("barebones") and NoLogger()
        if self.make_trainer is not None:
            return self.make_trainer(module, **options)
        return trainer_for(module, **options)

    def callbacks(self) -> list[pl.Callback]:
        """Unused copies of the user's callbacks that may take part in training."""
        given = self.options.get("callbacks") or []
        given = given if isinstance(given, list) else [given]
        copies = [own_callback(one) for one in given if not _ONLOOKERS & class_names(one)]
        for stopping in (one for one in copies if "EarlyStopping" in class_names(one)):
            worst = torch.tensor(math.inf if stopping.mode == "min" else -math.inf)
            vars(stopping).update(wait_count=0, best_score=worst)
        return copies

    def data(self, trainer: pl.Trainer) -> tuple[dict[str, Any], list[object]]:
        """The arguments of ``fit``, and the parts of them that are this trial's own."""
        copies: dict[int, Any] = {}
        train, val = _own_place((self.train, self.val), copies)
        train = getattr(trainer, "data_module", None) if train is None else train  # PINA's Trainer makes its own.
        data = {"datamodule": train} if is_data_module(train) else {"train_dataloaders": train, "val_dataloaders": val}
        return data, list(copies.values())


def trainer_for(module: object, **options: Any) -> pl.Trainer:
    """A Trainer from whichever of Lightning's two packages the module is of."""
    if isinstance(module, pl.LightningModule):
        return pl.Trainer(**options)
    from lightning.pytorch import Trainer

    return Trainer(**options)  # type: ignore[return-value]


def is_data_module(data: object) -> bool:
    return "LightningDataModule" in class_names(data)


def own_callback(callback: Any) -> Any:
    """A callback's copy, without the module whose methods Lightning has lent to it. Functions are shared."""
    given = vars(callback)
    lent = {id(given[name]): None for name in ("log", "log_dict") if name in given}
    return copy.deepcopy(callback, lent | {id(given[name]): given[name] for name in ("edit", "build") if name in given})


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a module's state, on the host."""
    state = {key: value for key, value in module.state_dict().items() if not nn.parameter.is_lazy(value)}
    return {key: t.to("cpu", copy=True) if isinstance(t, Tensor) else copy.deepcopy(t) for key, t in state.items()}


def _own_place(data: Any, copies: dict[int, Any]) -> Any:
    """Loaders with a position and random numbers of their own, on the same points. Trials take turns at them."""
    if id(data) in copies:
        return copies[id(data)]
    if isinstance(data, Generator) and not is_global(data):
        copies[id(data)] = copy.deepcopy(data)
    elif hasattr(data, "__del__"):  # The end of a copy would close the files that it shares.
        return data
    elif isinstance(data, DataLoader | Dataset | Sampler) or is_data_module(data):
        copies[id(data)] = own = object.__new__(type(data))
        # A loader keeps its persistent workers in an iterator.
        vars(own).update(
            {k: None if "DataLoaderIter" in type(v).__name__ else _own_place(v, copies) for k, v in vars(data).items()}
        )
    elif type(data) in (list, tuple, dict) and len(data) <= _MOST_PARTS:
        parts = list(data.values() if isinstance(data, dict) else data)
        owned = [_own_place(part, copies) for part in parts]
        if any(new is not old for new, old in zip(owned, parts, strict=True)):
            return dict(zip(data, owned, strict=True)) if isinstance(data, dict) else type(data)(owned)
    return copies.get(id(data), data)
