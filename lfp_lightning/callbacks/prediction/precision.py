"""The precision in which a run trains."""

from contextlib import AbstractContextManager

import pytorch_lightning as pl
import torch
from torch import nn

from lfp_lightning.measure.jacobians.precision import Precision
from lfp_lightning.measure.tangent.attention import beside_float16

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def training_context(trainer: pl.Trainer) -> AbstractContextManager:
    """The network's precision, except that float16 is replaced by float32: the twin has no loss scaler of its own."""
    return beside_float16() if trainer.precision == "16-mixed" else trainer.precision_plugin.train_step_context()


def is_low_precision(trainer: pl.Trainer) -> bool:
    """Whether products keep fewer bits than float32 has: in 16 bits, or in the TF32 of NVIDIA's GPUs."""
    if "16" in trainer.precision:
        return True
    try:
        if torch.get_float32_matmul_precision() != "highest":
            return True
    except RuntimeError:  # torch refuses the question once `fp32_precision` has been set to anything lower
        return True
    # cuDNN's convolutions take TF32 by default.
    convolves = any(isinstance(module, _CONVOLUTIONS) for module in trainer.lightning_module.modules())
    return convolves and trainer.strategy.root_device.type != "cpu"


def in_other_precision(trainer: pl.Trainer) -> AbstractContextManager | None:
    """A context whose outputs differ from a reading's by the rounding of the run's 16 bits; None if it has more."""
    if "16" not in trainer.precision:
        return None
    return trainer.precision_plugin.train_step_context() if "mixed" in trainer.precision else Precision(torch.float32)
