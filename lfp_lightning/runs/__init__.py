"""A training run with its directory, loggers, progress bar and findings, for ``lfp`` and for plain scripts alike."""

from lfp_lightning.core.errors import DivergedError
from lfp_lightning.runs.closing import RunResult
from lfp_lightning.runs.directory import new_run_dir
from lfp_lightning.runs.training import train

__all__ = ["DivergedError", "RunResult", "new_run_dir", "train"]
