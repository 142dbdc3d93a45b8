"""A forecast for any optimizer: train a copy of the model for a few steps, and forecast from there."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lfp_lightning.callbacks import LearningForecast, Watching
from lfp_lightning.core import internals
from lfp_lightning.core.calling import Forward, call_model, device_of
from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.untouched import untouched
from lfp_lightning.forecast.inputs import Loss, SupervisedModule, TrainingSet, target_values
from lfp_lightning.forecast.pilot_result import PilotForecast
from lfp_lightning.forecasting.schedule import present_rates
from lfp_lightning.measure.spectra.spectrum import Frequencies
from lfp_lightning.record import ForecastReading
from lfp_lightning.watching.plain_data import as_loader
from lfp_lightning.watching.plain_loop import PlainLoop

OptimizerLike = str | Optimizer | Callable[..., Optimizer]
_ROWS_A_CALL = 1024
_SHORTEST = 8


def copy_with_optimizer(model: nn.Module, given: OptimizerLike, **options: Any) -> tuple[nn.Module, Optimizer]:
    """A copy of ``model``, and an optimizer of its weights with those of ``options`` that are not None."""
    options = {key: value for key, value in options.items() if value is not None}
    # A Trainer that a LightningModule remembers is no part of the network.
    spared = {id(trainer): None} if (trainer := internals.trainer_of(model)) is not None else {}
    if isinstance(given, Optimizer):
        own = {id(weight) for weight in model.parameters()}
        if options or not all(id(weight) in own for group in given.param_groups for weight in group["params"]):
            raise UsageError("An optimizer that is made already must hold this model's weights, and sets its own rate.")
        return copy.deepcopy((model, given), spared)
    if isinstance(given, str):
        classes = {name.lower(): cls for name, cls in vars(torch.optim).items() if isinstance(cls, type)}
        if given.lower() not in classes.keys() - {"optimizer", "lbfgs"}:
            raise UsageError(f"optimizer must name one of torch.optim's, such as 'Adam' or 'SGD', not {given!r}.")
        given = classes[given.lower()]
    if isinstance(model, SupervisedModule) and getattr(given, "__name__", "").lower() == model.optimizer:
        names = ("lr", "weight_decay", *(("momentum", "nesterov") if model.optimizer == "sgd" else ()))
        options = {name: getattr(model, name) for name in names if getattr(model, name) is not None} | options
    twin = copy.deepcopy(model, spared)
    try:
        optimizer = given([weight for weight in twin.parameters() if weight.requires_grad], **options)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The optimizer could not be made ({error}). Pass a name, a class, or lambda parameters: Adam(parameters)."
        ) from error
    return twin, optimizer


def pilot_forecast(
    model: nn.Module,
    optimizer: Optimizer,
    points: TrainingSet,
    loss: Loss,
    *,
    steps: int,
    horizon: int,
    threshold: float,
    max_points: int,
    frequencies: Frequencies | None,
    time_unit: float | None,
    forward: Forward | None,
    notes: list[str],
) -> PilotForecast:
    """Train ``model`` for ``steps``, as LearningForecast would watch it, and forecast as far as ``horizon``."""
    if not (isinstance(steps, int) and _SHORTEST <= steps < horizon):
        raise UsageError(f"pilot_steps must be a whole number from {_SHORTEST} up, and below max_steps, not {steps!r}.")
    with untouched(model), torch.no_grad():
        target_values(points.y, call_model(model, points.x[:2], forward)[0].numel(), loss)  # raises if they differ

    def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
        output, y = call_model(model, batch[0], forward), batch[1]
        if y.numel() != output.numel():
            return F.cross_entropy(output, y.flatten().long())
        y = y.reshape(output.shape).to(output.dtype)
        if loss == "cross_entropy":
            return F.binary_cross_entropy_with_logits(output, y)
        return F.mse_loss(output, y) * (1 if loss == "mse" else output[0].numel() / 2)

    device, batch_size = device_of(model), int(min(points.batch_size or math.inf, len(points.x)))
    loader = as_loader("train", (points.x, points.y), rows := min(_ROWS_A_CALL, len(points.x)))
    loop = PlainLoop(model, loss_of, {"train": loader}, [optimizer], end=horizon)
    loop.batches_per_update, loop.datamodule = batch_size / rows, SimpleNamespace(time_unit=time_unit)
    forecast = LearningForecast(threshold=threshold, schedule=[steps // 2, steps], probe_size=max_points, strict=True)
    try:
        with Watching(loop, [forecast], None, loop.first_batch()) as watching, torch.enable_grad():
            for chosen in islice(_batches(len(points.x), batch_size), steps):
                model.train()
                optimizer.zero_grad()
                loss_of((points.x[chosen], points.y[chosen].to(device))).backward()
                optimizer.step()
                watching.step()
    except FloatingPointError as error:
        raise UsageError(f"The pilot diverged by step {loop.step:,}. Take a lower learning rate.") from error
    history = forecast.record.history
    if reason := history[-1].get("reason"):
        notes = [f"The forecast extrapolates the pilot's errors, since {reason}.", *notes]
    return PilotForecast(
        record=forecast.record,
        optimizer=type(optimizer).__name__,
        lr=float(present_rates(optimizer).max()),
        batch_size=batch_size,
        loss=loss,
        bands=_chosen_bands(history[-1], frequencies),
        notes=notes,
    )


def _chosen_bands(reading: ForecastReading, frequencies: Frequencies | None) -> list[int]:
    """The indices of the bands that the target has and, if ``frequencies`` are given, that hold one of them."""
    present = (~reading["band_error"].isnan()).nonzero()[:, 0].tolist()
    if frequencies is None:
        return present
    wanted = torch.as_tensor(frequencies).double()
    holding = torch.bucketize(wanted.reshape(len(wanted), -1).norm(dim=1), reading["band_edges"], right=True) - 1
    return [band for band in present if band in holding]


def _batches(points: int, size: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        yield from (torch.randperm(points, generator=generator) if size < points else torch.arange(points)).split(size)
