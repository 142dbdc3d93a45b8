"""The loss, metrics and optimizer that all of our networks share."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor

from lfp_lightning.core.errors import UsageError

Task = Literal["regression", "classification"]


class _Shard(NamedTuple):
    """One rank's rows of a batch. ``weight`` makes DDP's mean over ranks equal the mean over all rows."""

    x: Tensor
    y: Tensor
    weight: Tensor


class SupervisedModule(LightningModule):
    """A network trained on batches ``(x, y)``, by Σ‖f − y‖²/2n for regression and cross-entropy for classification.

    A subclass defines ``forward``, from ``(n, ...)`` to ``(n, out_features)``, and calls ``save_hyperparameters()``.

    Each epoch it logs ``train/loss``, ``val/loss`` and ``test/loss``, as means over the points of all ranks. It logs
    ``train/accuracy`` and so on for a classifier, and for regression on targets of ±1, where the sign counts.

    Args:
        out_features: The number of outputs. A classifier has one logit per class, or a single logit for labels 0 and 1.
        task: ``"regression"`` or ``"classification"``.
        optimizer: ``"sgd"``, ``"adam"`` or ``"adamw"``.
        lr: The learning rate.
        momentum: SGD's momentum.
        nesterov: Whether that momentum is Nesterov's.
        weight_decay: The optimizer's weight decay.
    """

    def __init__(
        self,
        *,
        out_features: int = 1,
        task: Task = "regression",
        optimizer: Literal["sgd", "adam", "adamw"] = "adam",
        lr: float | None = 1e-3,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        if task not in ("regression", "classification"):
            raise UsageError(f"task must be 'regression' or 'classification', not {task!r}.")
        if optimizer not in ("sgd", "adam", "adamw"):
            raise UsageError(f"optimizer must be 'sgd', 'adam' or 'adamw', not {optimizer!r}.")
        if out_features < 1:
            raise UsageError(f"out_features must be at least 1, not {out_features}.")
        if lr is not None and not lr >= 0:
            raise UsageError(f"lr must not be negative, and is {lr}.")
        if optimizer != "sgd" and (momentum or nesterov):
            raise UsageError(f"momentum and nesterov belong to SGD. Pass optimizer='sgd' instead of {optimizer!r}.")
        self.out_features = out_features
        self.task = task
        self.optimizer = optimizer
        self.lr = lr
        self.momentum = momentum
        self.nesterov = nesterov
        self.weight_decay = weight_decay
        self._totals: dict[str, Tensor] = {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.lr is None:
            raise UsageError(f"{type(self).__name__} cannot choose its own learning rate. Pass lr.")
        if self.optimizer == "sgd":
            return torch.optim.SGD(
                self.parameters(), self.lr, self.momentum, weight_decay=self.weight_decay, nesterov=self.nesterov
            )
        adam = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return adam(self.parameters(), self.lr, weight_decay=self.weight_decay)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """The mean loss of ``output``, of shape ``(n, out_features)``, against ``n`` targets or labels."""
        if self.task == "classification" and self.out_features > 1:
            return F.cross_entropy(output, y.reshape(len(y)).long())
        if y.numel() != output.numel():
            raise UsageError(
                f"The network's output has shape {tuple(output.shape)} and the targets have shape {tuple(y.shape)}. "
                "Set out_features to the number of target columns, or task='classification' for class labels."
            )
        if self.task == "classification":
            return F.binary_cross_entropy_with_logits(output, y.reshape(output.shape).to(output.dtype))
        return (output - y.reshape(output.shape)).square().sum() / (2 * len(y))

    def setup(self, stage: str) -> None:
        # Lightning remarks on the next hook whenever there is a data module, although it does call it.
        warnings.filterwarnings("ignore", "You have overridden `on_after_batch_transfer` in `LightningModule` but")

    def on_after_batch_transfer(self, batch: Sequence[Tensor], dataloader_idx: int) -> Sequence[Tensor]:
        # The weight travels with the batch, so that `training_step` needs no other rank and anyone may call it.
        if self.trainer.world_size == 1 or not self.trainer.training:
            return batch
        x, y = batch[:2]
        # Not `strategy.reduce`, whose barrier makes the host wait for the device. A Mac's GPU has no float64.
        dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        total = torch.full((), len(y), dtype=dtype, device=y.device)
        torch.distributed.all_reduce(total)
        return _Shard(x, y, len(y) * self.trainer.world_size / total)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self._step(batch, "train" if self.training else None)
        return loss * batch.weight.to(loss.dtype) if isinstance(batch, _Shard) else loss

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if torch.is_tensor(batch) else batch[0])

    def on_train_epoch_end(self) -> None:
        self._log_epoch("train")

    def on_validation_epoch_end(self) -> None:
        self._log_epoch("val")

    def on_test_epoch_end(self) -> None:
        self._log_epoch("test")

    def _step(self, batch: Sequence[Tensor], split: str | None) -> Tensor:
        x, y = batch[:2]
        if not len(y):  # An evaluation batch may have fewer rows than there are ranks.
            return x.new_zeros(())
        output = self(x)
        loss = self.loss(output, y)
        if split is not None:
            # Summed by hand: a `self.log` on every step would cost more than a small network's update.
            means = torch.stack([loss.detach().float(), *self._accuracy(output.detach(), y)])
            totals = F.pad(means, (0, 1), value=1.0) * len(y)
            self._totals[split] = totals + self._totals[split] if split in self._totals else totals
        return loss

    def _accuracy(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The share of right answers, and the share of targets that are no class label."""
        if self.task == "classification" and self.out_features > 1:
            right = output.argmax(1) == y.reshape(len(y))
        else:
            right = (output > 0) == (y.reshape(output.shape) > 0)
        accuracy = right.mean(dtype=torch.float32)
        if self.task == "classification":
            return accuracy, torch.zeros_like(accuracy)
        return accuracy, (y.abs() != 1).mean(dtype=torch.float32)

    def _log_epoch(self, split: str) -> None:
        totals = self._totals.pop(split, None)
        totals = torch.zeros(4, device=self.device) if totals is None else totals.clone()
        loss, right, continuous, rows = self.trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        if not rows:
            return
        metrics = {f"{split}/loss": loss / rows}
        if not continuous:
            metrics[f"{split}/accuracy"] = right / rows
        self.log_dict(metrics, prog_bar=True, sync_dist=True)
