"""The Trainer of a run, with our callbacks beside the user's."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lfp_lightning.runs.devices import with_default_devices
from lfp_lightning.runs.directory import LAST_CHECKPOINT
from lfp_lightning.runs.progress import RunProgress
from lfp_lightning.runs.saving import SaveReadings
from lfp_lightning.runs.stopping import CheckpointingGuard, RunGuard

_LIGHTNING_LOGS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
# Advice that does not apply to data held in memory and metrics logged once an epoch.
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    "Total length of `list` across ranks is zero",
)


def build_trainer(
    directory: Path, callbacks: Iterable[Callback], loggers: list[Logger], options: dict[str, Any]
) -> Trainer:
    """A Trainer that shows progress and keeps its readings and last checkpoint in ``directory``."""
    options = {**with_default_devices(options), "enable_model_summary": bool(options.get("enable_model_summary"))}
    options["default_root_dir"] = options.get("default_root_dir") or directory
    callbacks = [*callbacks, SaveReadings(directory)]
    if options.get("enable_checkpointing") is not False and not options.get("fast_dev_run"):
        callbacks.append(CheckpointingGuard(directory / LAST_CHECKPOINT))
    else:
        callbacks.append(RunGuard(None))
    if options.get("enable_progress_bar") is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(RunProgress())
    return Trainer(callbacks=callbacks, logger=loggers, **options)


def is_main_process() -> bool:
    """Whether this process is global rank 0, or the parent that will spawn it. Known before there is a Trainer."""
    return rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Leave the terminal to the progress bar, the findings and the warnings that matter."""
    levels = {log: log.level for log in map(logging.getLogger, _LIGHTNING_LOGS)}
    with warnings.catch_warnings():
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            for log in levels:
                log.setLevel(logging.WARNING)
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)
