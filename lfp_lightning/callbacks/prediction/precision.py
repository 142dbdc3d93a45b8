"""The precision in which a run trains."""

from contextlib import AbstractContextManager, nullcontext

import pytorch_lightning as pl
import torch

from lfp_lightning.measure.jacobians.precision import Precision


def training_context(trainer: pl.Trainer) -> AbstractContextManager:
    """The network's precision, except that float16 is replaced by float32: the twin has no loss scaler of its own."""
    return nullcontext() if trainer.precision == "16-mixed" else trainer.precision_plugin.train_step_context()


def is_low_precision(trainer: pl.Trainer) -> bool:
    return "16" in trainer.precision or torch.get_float32_matmul_precision() != "highest"


def in_other_precision(trainer: pl.Trainer) -> AbstractContextManager | None:
    """A context whose outputs differ from a reading's by the rounding of the run's 16 bits; None if it has more."""
    if "16" not in trainer.precision:
        return None
    return trainer.precision_plugin.train_step_context() if "mixed" in trainer.precision else Precision(torch.float32)
