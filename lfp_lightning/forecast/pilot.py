"""A forecast for any optimizer: train a copy of the model for a few steps, and forecast from there."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import Forward, call_model
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.untouched import untouched
from lfp_lightning.forecast.inputs import Loss, SupervisedModule, TrainingSet, target_values
from lfp_lightning.forecast.pilot_result import PilotForecast
from lfp_lightning.forecasting.linearised import LinearisedTraining
from lfp_lightning.forecasting.rates import shared_rates
from lfp_lightning.forecasting.schedule import present_rates
from lfp_lightning.forecasting.tracker import MEASURED_STEPS, Coverage, Tracker, main_term_and_loss
from lfp_lightning.forecasting.update_rule import update_rule
from lfp_lightning.measure.spectra.spectrum import Frequencies
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import term_from_shapes
from lfp_lightning.record import ForecastReading, Record

OptimizerLike = str | Optimizer | Callable[..., Optimizer]
_ROWS_A_CALL = 1024
_SHORTEST = 8


def copy_with_optimizer(model: nn.Module, given: OptimizerLike, **options: Any) -> tuple[nn.Module, Optimizer]:
    """A copy of ``model``, and an optimizer of its weights with those of ``options`` that are not None."""
    options = {key: value for key, value in options.items() if value is not None}
    # A Trainer that a LightningModule remembers is no part of the network.
    spared = {id(trainer): None} if (trainer := getattr(model, "_trainer", None)) is not None else {}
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

    def step_on(rows: Tensor) -> Step:
        x = points.x[rows]
        output = call_model(model, x, forward)
        y = points.y[rows].to(output.device)
        link: Any = "sigmoid" if loss == "cross_entropy" and y.numel() == output.numel() else None
        term = replace(term_from_shapes("loss", output, y, link), inputs=x.to(output.device))
        if loss != "cross_entropy":
            squares = (output - term.target.to(output.dtype)).square()
            return Step(squares.mean() if loss == "mse" else squares.sum() / (2 * len(x)), [term])
        if term.has_labels:
            return Step(F.cross_entropy(output, term.target), [term])
        return Step(F.binary_cross_entropy_with_logits(output, term.target.to(output.dtype)), [term])

    probe, batch_size = seeded_rows(len(points.x), max_points), min(points.batch_size or math.inf, len(points.x))
    coverage = Coverage(points.total is None or len(probe) < points.total, len(probe) / batch_size)
    batches, history, tracker = _batches(len(points.x), int(batch_size)), [], None
    for step in range(steps + 1):
        forecasts = step in (steps // 2, steps)
        if forecasts or not step or step in MEASURED_STEPS:
            with untouched(model), torch.no_grad():
                term, value = main_term_and_loss(map(step_on, probe.split(_ROWS_A_CALL)))
            if not math.isfinite(value):
                raise UsageError(f"The pilot diverged by step {step:,}. Take a lower learning rate.")
            if tracker is None:
                errors = TermErrors(term.inputs, *term.values()[::-1], class_axis=term.class_axis)
                tracker = Tracker(errors, threshold, time_unit=time_unit)
            reading = tracker.measure(step, term, value)
        if tracker is not None and (forecasts or not step):
            with untouched(model), differentiable(model), torch.enable_grad():
                reading = reading | _forecast(
                    tracker, map(step_on, probe.split(_ROWS_A_CALL)), optimizer, coverage, horizon
                )
            history.append(cast(ForecastReading, reading | {"step": step}))
        if step < steps:
            model.train()
            optimizer.zero_grad()
            with torch.enable_grad():
                cast(Tensor, step_on(next(batches)).loss).backward()
            optimizer.step()
    assert tracker is not None
    context = tracker.context() | {"probe_source": "train", "probe_size": len(probe)}
    if reason := history[-1].get("reason"):
        notes = [f"The forecast extrapolates the pilot's errors, since {reason}.", *notes]
    return PilotForecast(
        record=Record("forecast", "forecast", history, context),
        optimizer=type(optimizer).__name__,
        lr=float(present_rates(optimizer).max()),
        batch_size=int(batch_size),
        loss=loss,
        bands=_chosen_bands(history[-1], frequencies),
        notes=notes,
    )


def _forecast(
    tracker: Tracker, batches: Iterator[Step], optimizer: Optimizer, coverage: Coverage, horizon: int
) -> dict[str, Any]:
    """At step 0 there is none, and the kernel is only noted, so that its motion can be told later."""
    step = tracker.forecaster.measured.last
    rates, scales = shared_rates(step, present_rates(optimizer)[None])
    kernel, reason = None, tracker.objection(coverage)
    try:
        if reason is None:
            training = LinearisedTraining(batches, update_rule(optimizer, scales))
            motion = tracker.motion(training)
            kernel = tracker.kernel_curves(training, motion, rates, horizon, noisy=coverage.noisy) if step else None
    except (NotApplicableError, RuntimeError) as error:  # torch's is for a layer with no second derivative
        reason = str(error)
    return tracker.forecast(rates, horizon, kernel, reason) if step else {}


def _chosen_bands(reading: ForecastReading, frequencies: Frequencies | None) -> list[int]:
    """Those that the target has, and of them those that hold one of ``frequencies``."""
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
