"""From a model and its data to a forecast."""

from collections.abc import Sequence
from typing import Literal, get_args, overload

import torch
from torch import Tensor, nn

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.unpacking import Unpack
from lfp_lightning.forecast.by_the_step import by_the_step
from lfp_lightning.forecast.inputs import (
    Loss,
    choose_loss,
    held_out_set,
    optimizer_settings,
    target_values,
    training_set,
)
from lfp_lightning.forecast.notes import data_notes, kernel_notes, misfit_notes, weight_change_notes
from lfp_lightning.forecast.pilot import OptimizerLike, copy_with_optimizer, pilot_forecast
from lfp_lightning.forecast.pilot_result import PilotForecast
from lfp_lightning.forecast.result import Forecast
from lfp_lightning.linear.choice import closed_form_kernel
from lfp_lightning.linear.model import LinearModel
from lfp_lightning.linear.solvers import CrossEntropySolver, Descent, Solver, SquaredLossSolver
from lfp_lightning.measure.spectra.spectrum import BasisName, Frequencies, TargetSpectrum
from lfp_lightning.theory.flow import require_memory_for
from lfp_lightning.theory.kernel import Kernel
from lfp_lightning.theory.modes import Modes, largest_stable_lr
from lfp_lightning.theory.products import StoredProduct, largest_eigenvalue

Method = Literal["auto", "lfp", "empirical"]

_SQUARED_HORIZON = 10**9
_CROSS_ENTROPY_HORIZON = 2000
_PILOT_HORIZON = 50  # times the pilot's steps
_PILOT_POINTS = 1 << 16  # that it trains on


@overload
def forecast(
    model: nn.Module,
    data: object,
    *,
    threshold: float = 0.1,
    lr: float | None = None,
    momentum: float | None = None,
    nesterov: bool | None = None,
    loss: Loss | None = None,
    frequencies: Frequencies | None = None,
    basis: BasisName = "auto",
    direction: Sequence[float] | Tensor | None = None,
    method: Method = "auto",
    max_points: int = 4096,
    max_steps: int | None = None,
    unpack: Unpack | None = None,
    forward: Forward | None = None,
    optimizer: None = None,
) -> Forecast: ...
@overload
def forecast(
    model: nn.Module,
    data: object,
    *,
    threshold: float = 0.1,
    lr: float | None = None,
    momentum: float | None = None,
    nesterov: bool | None = None,
    loss: Loss | None = None,
    frequencies: Frequencies | None = None,
    max_points: int = 4096,
    max_steps: int | None = None,
    unpack: Unpack | None = None,
    forward: Forward | None = None,
    optimizer: OptimizerLike,
    pilot_steps: int = 200,
) -> PilotForecast: ...
@torch.inference_mode(False)
@borrowed_randomness()
def forecast(
    model: nn.Module,
    data: object,
    *,
    threshold: float = 0.1,
    lr: float | None = None,
    momentum: float | None = None,
    nesterov: bool | None = None,
    loss: Loss | None = None,
    frequencies: Frequencies | None = None,
    basis: BasisName = "auto",
    direction: Sequence[float] | Tensor | None = None,
    method: Method = "auto",
    max_points: int = 4096,
    max_steps: int | None = None,
    unpack: Unpack | None = None,
    forward: Forward | None = None,
    optimizer: OptimizerLike | None = None,
    pilot_steps: int = 200,
) -> Forecast | PilotForecast:
    """Forecast when full-batch descent will learn each frequency, how fast it may go, and the function it ends at.

    The network is treated as linear in its weights, so its residual after t plain steps is ``(1 − lr·K/n)ᵗ`` times the
    first. Errors are those of ``FrequencySpectrum``. The model and the random generators are left as they were.

    With an ``optimizer``, a copy of the model is trained for ``pilot_steps`` instead, and each band of frequency is
    forecast from there as ``LearningForecast`` would. That holds under Adam, and for a network that learns features.

    Args:
        model: Any module, as it is before training. One with no ``forward`` is read from its ``training_step``.
        data: ``(x, y)``, a data module, a loader or a dataset.
        threshold: The relative error at which a frequency counts as learned.
        lr: The learning rate; by default that of one of our models that trains by SGD, or else ``1 / λ_max``.
        momentum: SGD's momentum; by default the model's likewise, or else none.
        nesterov: Whether it is Nesterov's.
        loss: ``"half_squared"`` is Σ‖f − y‖²/2n, ``"mse"`` is ``nn.MSELoss``, and ``"cross_entropy"`` takes logits. By
            default that of one of our models, or else the last for integer targets and the first for the rest.
        frequencies: As in ``FrequencySpectrum``: by default those that the data declares, or else the target's peaks.
        basis: As in ``FrequencySpectrum``.
        direction: As in ``FrequencySpectrum``.
        method: ``"lfp"`` takes a TwoLayerNet's closed-form kernel, and ``"empirical"`` measures the network's own.
            ``"auto"`` takes the closed form where its assumptions hold.
        max_points: The largest side of the kernel matrix, at most 16,384; larger data is sampled. An empirical kernel
            has a row for each output of each point. A pilot needs no matrix, and reads four times as many points.
        max_steps: How far to look; by default 10⁹ steps, 2,000 for a classifier, or 50 times a pilot.
        unpack: ``batch -> (x, y)``, for unusual batches.
        forward: ``(model, x) -> output``, where that is not ``model(x)``.
        optimizer: A name in ``torch.optim``, a class, ``parameters -> optimizer``, or an optimizer of the model's
            weights, which is copied. ``frequencies`` then chooses among the bands.
        pilot_steps: How long that copy trains.

    Returns:
        A :class:`Forecast`, or with an ``optimizer`` a :class:`PilotForecast`. Either prints as a table.

    Example:
        >>> from lfp_lightning.data import SyntheticData
        >>> from lfp_lightning.models import TwoLayerNet
        >>> result = forecast(TwoLayerNet(), SyntheticData())
        >>> result.labels, result.steps
        (['1', '5'], [27, 1197])
    """
    _check_options(threshold, method, max_points, max_steps)
    notes: list[str] = []
    size = max_points if optimizer is None else _PILOT_POINTS
    if forward is None and unpack is None and (stepped := by_the_step(model, data, size)):
        forward, points, loss = stepped.forward, stepped.points, loss or stepped.loss
    else:
        points = training_set(data, size, unpack)
    if optimizer is not None:
        if (method, basis) != ("auto", "auto") or direction is not None:
            raise UsageError("method, basis and direction belong to the initial kernel. Leave them out of a pilot.")
        return pilot_forecast(
            *copy_with_optimizer(model, optimizer, lr=lr, momentum=momentum, nesterov=nesterov),
            points,
            choose_loss(model, points.y, loss, notes),
            steps=pilot_steps,
            horizon=max_steps or _PILOT_HORIZON * pilot_steps,
            threshold=threshold,
            max_points=4 * max_points,
            frequencies=frequencies,
            time_unit=getattr(data, "time_unit", None),
            forward=forward,
            notes=notes,
        )
    lr, momentum, nesterov = optimizer_settings(model, lr, momentum, nesterov, notes)
    loss = choose_loss(model, points.y, loss, notes)
    held_out = held_out_set(data)
    inputs = points.x if held_out is None else torch.cat([points.x, held_out[0]])
    kernel, reason = _choose_kernel(model, inputs, method, forward)
    linear = LinearModel(model, forward, kernel)
    outputs = linear.initial(points.x[:2])[0].numel()
    rows = seeded_rows(len(points.x), max_points if kernel else max_points // outputs)
    if len(rows) < 2:
        raise UsageError(f"A forecast needs two points or more, so at least {2 * outputs} for max_points.")
    x, target = points.x[rows], target_values(points.y[rows], outputs, loss)
    wanted = getattr(data, "frequencies", None) if frequencies is None else frequencies
    spectrum = TargetSpectrum(x, target, basis=basis, frequencies=wanted, direction=direction)

    start, gram = linear.initial(x).reshape(len(x), -1).cpu(), linear.gram(x)
    if not (start.isfinite().all() and gram.isfinite().all() and gram.any()):
        raise UsageError(
            "The network's output or gradient is not finite on this data, or no weight affects the output."
        )
    weight = (2 / outputs if loss == "mse" else 1) / len(x)
    top = weight * largest_eigenvalue(StoredProduct(gram), len(gram), gram.device)
    if lr is None:
        choose = getattr(model, "stable_lr", None)
        lr = 1 / top if choose is None else choose(points.x, points.batch_size)
    descent = Descent(lr, momentum, nesterov)
    solver: Solver | None = None
    if loss == "cross_entropy":
        # The curvature of cross-entropy in the logits never exceeds 1/2, or 1/4 for a single logit.
        max_lr = largest_stable_lr(top / (4 if outputs == 1 else 2), momentum, nesterov)
        max_steps = max_steps or _CROSS_ENTROPY_HORIZON
        solver = CrossEntropySolver(gram, start, target, descent, max_steps)
    else:
        max_lr, max_steps = largest_stable_lr(top, momentum, nesterov), max_steps or _SQUARED_HORIZON
        if lr < max_lr:
            modes = Modes(gram, (target - start).view(len(gram), -1), torch.full_like(gram[0], weight))
            solver = SquaredLossSolver(modes, start, descent)
            notes += misfit_notes(start + modes.fitted(modes.limit()).view_as(start), target)

    steps: list[int | None] = [None] * len(spectrum.labels)
    if solver is None:
        notes.insert(0, f"Training diverges at this learning rate. Take one below {max_lr:.4g}, such as {1 / top:.4g}.")
    else:
        steps = solver.first_steps(spectrum.error, threshold, max_steps)
        notes += weight_change_notes(solver, gram, _weight_norm(model), steps)
    notes = kernel_notes(kernel is not None, reason) + notes + data_notes(points, len(x)) + spectrum.notes
    return Forecast(
        method="lfp" if kernel else "empirical",
        loss=loss,
        steps=steps,
        threshold=threshold,
        max_steps=max_steps,
        lr=lr,
        momentum=momentum,
        nesterov=nesterov,
        max_lr=max_lr,
        x=x,
        y=target,
        notes=notes,
        time_unit=getattr(data, "time_unit", None),
        held_out=None if held_out is None else (held_out[0], target_values(held_out[1], outputs, loss)),
        _spectrum=spectrum,
        _model=linear,
        _solver=solver,
    )


def _choose_kernel(
    model: nn.Module, x: Tensor, method: Method, forward: Forward | None
) -> tuple[Kernel | None, str | None]:
    """The closed form where it holds, or else None, with the reason if the user might have expected it."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The model has no parameter that requires gradients, so there is nothing to forecast.")
    if method == "empirical" or (method == "auto" and not hasattr(model, "lfp_kernel")):
        return None, None
    try:
        return closed_form_kernel(model, x, forward=forward, any_width=method == "lfp"), None
    except NotApplicableError as error:
        if method == "lfp":
            raise UsageError(
                f"method='lfp' needs a TwoLayerNet for which the theory holds. {error} Use 'auto'."
            ) from error
        return None, str(error)


def _weight_norm(model: nn.Module) -> float:
    return sum(float(p.detach().abs().square().sum()) for p in model.parameters() if p.requires_grad) ** 0.5


def _check_options(threshold: float, method: str, max_points: int, max_steps: int | None) -> None:
    if not 0 < threshold < 1:
        raise UsageError(f"threshold is a relative error between 0 and 1, such as 0.1, but is {threshold}.")
    if method not in get_args(Method):
        raise UsageError(f"method must be one of {get_args(Method)}, not {method!r}.")
    if max_points < 2 or (max_steps is not None and max_steps < 1):
        raise UsageError(f"max_points must be 2 or more and max_steps 1 or more, not {max_points} and {max_steps}.")
    require_memory_for(max_points)
