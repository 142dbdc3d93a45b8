"""What a forecast's reader must know before trusting it."""

from torch import Tensor

from lfp_lightning.forecast.inputs import TrainingSet
from lfp_lightning.linear.solvers import Solver

_FAR_FROM_ORIGIN = 5
_LAZY_WEIGHT_CHANGE = 0.1
_NOTABLE_MISFIT = 1e-3


def kernel_notes(closed_form: bool, reason: str | None) -> list[str]:
    if closed_form:
        return []
    caveat = "This holds only for gradient descent, and only while the tangent kernel stays as it is at the start."
    return [caveat] if reason is None else [f"{reason} The network's own kernel is used instead.", caveat]


def data_notes(points: TrainingSet, used: int) -> list[str]:
    notes = []
    if points.total is None or used < points.total:
        whole = "the data" if points.total is None else f"the {points.total:,} points"
        notes.append(
            f"This is the forecast for training on a sample of {used:,} of {whole}. It carries over to all of them "
            "as far as the sample resolves the target; raise max_points to check."
        )
    if points.batch_size is not None and points.batch_size < (points.total or used):
        notes.append(f"Batches of {points.batch_size} follow full batches only on average, and may need a lower rate.")
    inputs = points.x.reshape(len(points.x), -1).double()
    offset, spread = float(inputs.mean(0).norm()), float(inputs.std(0).norm())
    if points.x.is_floating_point() and offset > _FAR_FROM_ORIGIN * spread:
        notes.append(
            f"The inputs lie {offset / spread:.0f} times their spread from the origin, which slows learning a great "
            "deal. Centre and scale them first."
        )
    return notes


def misfit_notes(end: Tensor, target: Tensor) -> list[str]:
    misfit = float((end - target).norm() / (target - target.mean(0)).norm())
    if misfit < _NOTABLE_MISFIT:
        return []
    return [
        f"The end function misses the training targets by {misfit:.1%} of their spread. The kernel cannot fit that "
        "part, as with repeated inputs or too few weights, or would need over 10¹⁴ steps for it."
    ]


def weight_change_notes(solver: Solver, gram: Tensor, weight_norm: float, steps: list[int | None]) -> list[str]:
    """A note if the linear model's own weights move so far, by ``√(αᵀKα)``, that it has outrun its assumption."""
    last = max((step for step in steps if step), default=None)
    if last is None:
        return []
    alpha = solver.alpha(last)
    change = float((alpha * (gram @ alpha)).sum().clamp(min=0).sqrt())
    if not change > _LAZY_WEIGHT_CHANGE * weight_norm > 0:
        return []
    return [
        f"By step {last:,} the weights would have moved by {change / weight_norm:.0%} of their size, so a nonlinear "
        "network will have left this forecast before then. A wider network follows it for longer."
    ]
