"""The points, the loss and the optimizer's settings, taken from whatever the user has."""

import math
from typing import Any, Literal, NamedTuple, Protocol, get_args, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.batches import count_rows, sample, seeded_rows
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.unpacking import Unpack, split_batch

Loss = Literal["half_squared", "mse", "cross_entropy"]

SHOWN_POINTS = 400


@runtime_checkable
class SupervisedData(Protocol):
    """A data module that gives a split's points as tensors, as ours do."""

    def points(self, split: Literal["train", "test"]) -> tuple[Tensor, Tensor]: ...
    def load(self) -> object: ...


@runtime_checkable
class SupervisedModule(Protocol):
    """A model that names its loss and its optimizer's settings, as ours do."""

    task: str
    optimizer: str
    lr: float | None
    momentum: float
    nesterov: bool
    weight_decay: float


class TrainingSet(NamedTuple):
    """A sample ``x, y`` of ``total`` points, which is None where only reading them all would tell."""

    x: Tensor
    y: Tensor
    total: int | None
    batch_size: int | None


def training_source(data: Any) -> tuple[Any, int | None]:
    """A data module's training data, or else ``data`` itself, and its batch size if it has one."""
    batch_size = getattr(data, "batch_size", None)
    if hasattr(data, "train_dataloader"):
        data.prepare_data()
        data.setup("fit")
        data = data.points("train") if isinstance(data, SupervisedData) else data.train_dataloader()
        batch_size = getattr(data, "batch_size", None) or batch_size
    return data, batch_size


def is_pair(data: object) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")


def training_set(data: Any, size: int, unpack: Unpack | None) -> TrainingSet:
    """At most ``size`` of the training points of a data module, a loader, a dataset or a pair ``(x, y)``."""
    data, batch_size = training_source(data)
    if is_pair(data):
        x, y = split_batch([torch.as_tensor(part) for part in data])
        total: int | None = len(x)
        rows = seeded_rows(len(x), size)
        x, y = x[rows], None if y is None else y[rows]
    else:
        (x, y), total = sample(data, size, unpack), count_rows(data)
    if y is None:
        raise UsageError("A forecast needs targets, and the data has none. Pass (x, y), or unpack=batch -> (x, y).")
    x = x[:, None] if x.ndim == 1 and x.is_floating_point() else x
    return TrainingSet(
        x.detach().cpu(), y.detach().cpu(), len(x) if total is None and len(x) < size else total, batch_size
    )


def held_out_set(data: object) -> tuple[Tensor, Tensor] | None:
    """A sample of the test points of one of our data modules, if it has any."""
    if not isinstance(data, SupervisedData):
        return None
    x, y = data.points("test")
    rows = seeded_rows(len(x), SHOWN_POINTS)
    return (x[rows], y[rows]) if len(x) > 1 else None


def choose_loss(model: nn.Module, y: Tensor, loss: Loss | None, notes: list[str]) -> Loss:
    if loss is not None:
        if loss not in get_args(Loss):
            raise UsageError(f"loss must be one of {get_args(Loss)}, not {loss!r}.")
        return loss
    if isinstance(model, SupervisedModule):
        return "cross_entropy" if model.task == "classification" else "half_squared"
    if not y.is_floating_point():
        return "cross_entropy"
    notes.append("The loss is taken to be Σ‖f − y‖²/2n. For nn.MSELoss, which has no half, pass loss='mse'.")
    return "half_squared"


def target_values(y: Tensor, outputs: int, loss: Loss) -> Tensor:
    """What the outputs, or a classifier's probabilities, are compared with: ``(n, outputs)``."""
    values = y.reshape(len(y), -1).double()
    if loss == "cross_entropy" and values.shape[1] == 1:
        if not ((values >= 0) & (values < max(outputs, 2)) & (values == values.round())).all():
            raise UsageError(
                f"A classifier with {outputs} outputs needs labels from 0 to {max(outputs, 2) - 1}, and these run from "
                f"{values.min():g} to {values.max():g}. Change the outputs, or pass loss= for a regression."
            )
        return values if outputs == 1 else F.one_hot(values[:, 0].long(), outputs).double()
    if values.shape[1] != outputs:
        raise UsageError(f"The model has {outputs} outputs, and the targets have {values.shape[1]} columns.")
    return values


def optimizer_settings(
    model: nn.Module, lr: float | None, momentum: float | None, nesterov: bool | None, notes: list[str]
) -> tuple[float | None, float, bool]:
    """``lr, momentum, nesterov``, from the arguments or else from one of our models that trains by SGD."""
    if isinstance(model, SupervisedModule):
        if model.optimizer == "sgd":
            lr = model.lr if lr is None else lr
            momentum = model.momentum if momentum is None else momentum
            nesterov = model.nesterov if nesterov is None else nesterov
        else:
            notes.append(
                f"The model is set to train with {model.optimizer}, which no fixed kernel describes. These figures "
                "are for gradient descent, and will not match that run."
            )
        if model.weight_decay:
            notes.append(f"The model's weight decay of {model.weight_decay:g} is left out.")
    if lr is not None and not 0 < lr < math.inf:
        raise UsageError(f"lr must be a positive number, but is {lr}.")
    if momentum is not None and not 0 <= momentum < 1:
        raise UsageError(f"momentum must be at least 0 and below 1, but is {momentum}.")
    return lr, momentum or 0.0, bool(nesterov and momentum)
