"""What the loss alone shows, where it cannot be read as errors: instability, stalling and overfitting.

A loss may be negative, and its best value is unknown. So it is only ever compared with its own past.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lfp_lightning.diagnosis.curve import Curve
from lfp_lightning.diagnosis.evidence import Spectra, curve_of, fixed
from lfp_lightning.diagnosis.generalisation import by_statistics, statistics_lag
from lfp_lightning.diagnosis.optimisation import lower_rate, not_moving
from lfp_lightning.diagnosis.verdict import NEEDS_HELD_OUT, rounded, verdict
from lfp_lightning.finding import Finding
from lfp_lightning.wording import number

_FEWEST_STEPS, _FEWEST_READINGS = 10, 4
# Each is a share of the loss at the start.
_UNMOVED, _NOTICEABLE, _OVERSHOOT = 0.01, 0.05, 0.3
# Each is a share of all that the loss has fallen.
_STILL_FALLING, _GIVEN_BACK, _RELAPSE = 0.03, 0.1, 0.5


@dataclass(frozen=True)
class Losses:
    """The loss on the training probe, with its record, and on the held-out probe if that was read.

    Attributes:
        by_batch: The last held-out loss with each batch's own statistics, for a network with BatchNorm.
    """

    record: Spectra
    train: Curve
    held_out: Curve | None
    by_batch: Curve | None

    @property
    def rate(self) -> float | None:
        rates = curve_of(self.record, lambda r: r["learning_rate"])
        return rates.peak if rates else None

    def said(self) -> str:
        """Such as "the training loss went from 2.3 to 0.1, and the held-out loss from 2.3 to 1.9"."""
        text = f"the training loss went from {number(self.train.start)} to {number(self.train.values[-1])}"
        if self.held_out is None:
            return text
        return f"{text}, and the held-out loss from {number(self.held_out.start)} to {number(self.held_out.values[-1])}"


def losses_in(records: Sequence[Spectra]) -> Losses | None:
    """Those of a run's spectra, if one of them read the training loss."""
    curves = [(one, curve_of(fixed(one), lambda r: r["loss"])) for one in reversed(records) if one.kind == "spectrum"]
    found = {record.context.get("probe_source"): (record, curve) for record, curve in curves if curve}
    if "train" not in found:
        return None
    record, held_out = found.get("val", (None, None))
    return Losses(*found["train"], held_out, curve_of(record, lambda r: r["loss_by_batch"]) if record else None)


def by_the_loss(losses: Losses) -> Finding:
    """The diagnosis of a run of which only the loss, its gradient and the rate are known."""
    train, said = losses.train, losses.said()
    if train.steps[0] or train.steps[-1] < _FEWEST_STEPS or len(train.steps) < _FEWEST_READINGS:
        text = f"There are too few readings to say where training is going: {said}."
        return verdict(None, text, f"Watch at least {_FEWEST_STEPS} steps, from the first.")
    if losses.record.context.get("several_optimizers"):
        return verdict(None, f"With several optimizers a loss need not fall, so no cause can be told from it: {said}.")
    if found := _unstable(losses) or _stalled(losses) or _overfitting(losses):
        return found
    if all(one.earlier() - one.now > _STILL_FALLING * _fall(one) > 0 for one in (train, losses.held_out) if one):
        more = rounded(int(train.steps[-1]))
        advice = f"Train for about {more:,} more steps." + f" {NEEDS_HELD_OUT}" * (losses.held_out is None)
        text = f"The network is still learning: {said}, and it fell over the second half of the run too."
        return verdict("still_learning", text, advice, steps=train.steps[-1] + more)
    text = f"The loss has levelled off: {said}. The loss alone does not show whether that is good."
    return verdict(None, text, "To find out, compare a wider network, and a tenth of the learning rate at the end.")


def _fall(loss: Curve) -> float:
    return loss.start - loss.best


def _unstable(losses: Losses) -> Finding | None:
    loss, guess = losses.train, "Training is unstable, probably from too high a learning rate"
    if loss.now > loss.start + _OVERSHOOT * abs(loss.start):
        return lower_rate(losses.rate, f"{guess}: {losses.said()}.", 30)
    if _fall(loss) > _OVERSHOOT * abs(loss.start) and loss.now - loss.best > _RELAPSE * _fall(loss):
        text = (
            f"the training loss was {number(loss.best)} at step {loss.best_step:,}, and is back at {number(loss.now)}"
        )
        return lower_rate(losses.rate, f"{guess}: {text}.", 3)
    return None


def _stalled(losses: Losses) -> Finding | None:
    loss, gradient = losses.train, curve_of(losses.record, lambda r: r["gradient_norm"])
    movement = float(abs(loss.values - loss.start).max()) / (abs(loss.start) or 1)
    if movement > _UNMOVED:
        return None
    text = f"Nothing has moved in {loss.steps[-1]:,} steps: {losses.said()}."
    if gradient is not None and not gradient.peak:
        return not_moving(f"{text} Its gradient is zero.", None, 0)
    return not_moving(text, losses.rate, movement)


def _overfitting(losses: Losses) -> Finding | None:
    train, held_out = losses.train, losses.held_out
    if held_out and losses.by_batch and statistics_lag(train.now, held_out.values[-1], losses.by_batch.now):
        return by_statistics(
            f"{losses.said()}, which with each batch's own statistics is {number(losses.by_batch.now)}"
        )
    if held_out is None or train.now >= train.at(held_out.best_step) - _STILL_FALLING * _fall(train):
        return None
    size = _NOTICEABLE * abs(held_out.start)
    if _fall(held_out) <= size and _fall(train) > _OVERSHOOT * abs(train.start):
        advice = "Check the labels, and train on at least 4 times as many examples; more steps will not help."
        text = f"The network has memorised its training data: {losses.said()}."
        return verdict("overfitting", text, advice, data_factor=4)
    if _fall(held_out) <= size or held_out.now - held_out.best < max(_GIVEN_BACK * _fall(held_out), size):
        return None
    step = rounded(held_out.best_step)
    return verdict(
        "overfitting",
        f"The network is overfitting: its held-out loss was {number(held_out.best)} near step {step:,}, and has risen "
        f"to {number(held_out.values[-1])} while training improved.",
        f"Stop near step {step:,}; to do better than that, add training data or weight decay.",
        steps=step,
    )
