"""Faults of the optimisation, which training data alone can show. Each rule gives its finding, or None."""

import math

from lfp_lightning.diagnosis.evidence import Evidence, Spectra, curve_of
from lfp_lightning.diagnosis.verdict import sweep, verdict
from lfp_lightning.finding import Finding
from lfp_lightning.wording import number, percent

# An error of 1 is what the target's mean scores, so from here on next to nothing has been learned.
_UNLEARNED = 0.8
_OVERSHOOT, _BLOW_UP = 1.3, 10.0  # the highest error over the first
_RELAPSE = 2.0  # the present error over the best
_FLAT = 0.1  # a fall over the second half of the run that is no recovery
_DEAD = 0.01  # the output's variation over its first, and over the target's
_SETTLING_STEPS = 50  # after which a sound run is over its first overshoot
_UNMOVED, _RESHAPED = 0.01, 0.2  # the change of the error, and of the output's variation
_USUAL_RATE, _LOW_RATE = 1e-3, 1e-5
_NEGLECTED, _IMBALANCE = 0.2, 5.0  # a term's size over its largest, and that over the main term's
_ROUNDING = 1e-5


def lower_rate(rate: float | None, text: str, divisor: int) -> Finding:
    amount = f", from {rate:.2g} to about {rate / divisor:.1g}" if rate else ""
    return verdict("unstable", text, f"Divide the learning rate by {divisor}{amount}.", rate_factor=1 / divisor)


def diverged(record: Spectra, rate: float | None) -> Finding | None:
    if not (steps := record.divergences()):
        return None
    text = f"Training diverged: the network's values were NaN or infinite by step {steps[0]:,}."
    return lower_rate(rate, text, 30)


def unstable(evidence: Evidence) -> Finding | None:
    side, error = evidence.train, evidence.train.error
    if side.source != "train" and error.peak < _BLOW_UP * max(error.start, 1):
        return None  # These points may be held out, and overfitting raises their error too.
    variation = curve_of(side.record, lambda r: r["variation"])
    unlearned = error.now > _UNLEARNED * min(error.start, 1) and error.fall < _FLAT
    unlearned |= error.now > max(error.start, 1) and evidence.step >= _SETTLING_STEPS
    if error.now > _OVERSHOOT * max(error.start, 1) or (unlearned and error.peak > _OVERSHOOT * error.start):
        text = (
            f"The learning rate is too high: the error rose to {number(error.peak / error.start, 2)} times its first "
            f"value, and has ended with {evidence.scores()}."
        )
        return lower_rate(evidence.learning_rate, text, 30)
    spread = side.term["spread"] or math.inf  # Large inputs can make the first output vary far more than the target.
    if unlearned and variation and variation.values[-1] < _DEAD * min(variation.start, spread):
        text = f"The output has collapsed to a constant, as too high a learning rate makes it: {evidence.scores()}."
        return lower_rate(evidence.learning_rate, text, 30)
    if error.now > max(_RELAPSE * error.best, error.best + evidence.threshold):
        text = (
            f"The learning rate is too high: the training data had been fitted to {side.said(error.best_step)} at step "
            f"{error.best_step:,}, and is back at {side.figure()}."
        )
        return lower_rate(evidence.learning_rate, text, 3)
    if error.peak > _BLOW_UP * max(error.start, 1) and error.now > 3 * evidence.threshold:
        text = (
            f"The learning rate is too high: the error rose to {number(error.peak / error.start, 2)} times its first "
            f"value, and has only come back to {evidence.scores()}."
        )
        return lower_rate(evidence.learning_rate, text, 10)
    return None


def not_learning(evidence: Evidence) -> Finding | None:
    error, rate = evidence.train.error, evidence.learning_rate
    movement = max(curve.movement for curve in (error, *evidence.terms.values()))
    if movement > _UNMOVED or error.now <= evidence.threshold:
        return None
    variation = curve_of(evidence.train.record, lambda r: r["variation"])
    if evidence.train.term["coordinates"] and variation and variation.movement > _RESHAPED:
        return None  # The network does move, but has nothing in common with a target of fast waves alone.
    text = f"Nothing has moved in {evidence.step:,} steps: {evidence.scores()}, as at the start."
    return not_moving(text, rate, movement)


def not_moving(text: str, rate: float | None, movement: float) -> Finding:
    """The advice for a run whose errors or loss have changed by only the share ``movement``."""
    if rate is not None and rate < _LOW_RATE:
        advice = f"Raise the learning rate from {rate:.2g} to about {_USUAL_RATE:g}."
        return verdict("not_learning", text, advice, rate=_USUAL_RATE)
    if rate is not None and rate <= _USUAL_RATE and movement > _ROUNDING:
        advice = f"Multiply the learning rate by 10, from {rate:.2g} to {10 * rate:.2g}."
        return verdict("not_learning", text, advice, rate_factor=10)
    advice = "Check that gradients reach the weights: none frozen or detached, and all given to the optimizer."
    return verdict("not_learning", text, advice)


def _neglected_term(evidence: Evidence) -> tuple[str, float, float] | None:
    """The name of a term that lags far behind, its size over its largest, and the same for the one that leads."""
    terms = evidence.terms
    if len(terms) < 2 or not evidence.train.term["coordinates"]:
        return None  # Elsewhere a second term is as a rule a penalty, which is not meant to vanish.
    left = {name: curve.now / curve.peak for name, curve in terms.items() if curve.peak > _ROUNDING}
    first = next(iter(terms))
    if first not in left or len(left) < 2:
        return None
    name = max(left.keys() - {first}, key=lambda name: (left[name], name))
    if left[name] > max(_NEGLECTED, _IMBALANCE * left[first]) and terms[name].fall < 3 * _FLAT:
        return name, left[name], left[first]
    return None


def term_imbalance(evidence: Evidence) -> Finding | None:
    if (found := _neglected_term(evidence)) is None:
        return None
    name, left, main = found
    # Terms enter a loss squared, so this weight would give the two an equal say.
    factor = 10 ** min(max(round(2 * math.log10(left / max(main, 1e-9))), 1), 4)
    return verdict(
        "term_imbalance",
        f'The loss neglects its term "{name}": on the training data it is still at {percent(left)} of its largest '
        f'size, while "{next(iter(evidence.terms))}" has fallen to {percent(main)}.',
        f'Multiply the weight of "{name}" in the loss by {factor:,}.{sweep(evidence)}',
        weight_factor=factor,
    )
