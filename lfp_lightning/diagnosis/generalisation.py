"""What held-out data shows: a fit that does not carry over, or one that does. Each cause gives its finding, or None."""

import math

from lfp_lightning.diagnosis.case import POOR, Case
from lfp_lightning.diagnosis.curve import curve_of
from lfp_lightning.diagnosis.evidence import Evidence, Side
from lfp_lightning.diagnosis.verdict import in_code, more_or_fewer_steps, multiply, outcome, proved, rounded, suspected
from lfp_lightning.examination import Setting
from lfp_lightning.finding import Change, Finding
from lfp_lightning.history import column
from lfp_lightning.wording import percent

_SCALE = Setting(name="the network's frequency scale (ω₀, σ or the first layer's weights)", value=None)
_FITTED = 0.5  # the training error over the held-out one, below which the two have parted
# The held-out error over that of interpolation: as good as the points allow, and clearly worse.
_AS_GOOD, _WORSE = 1.25, 1.3
# The held-out error over its best, where that was above the threshold and where it was within it.
_RISE, _RISE_FROM_GOOD, _LEAST_RISE = 1.06, 1.25, 0.02
_MEMORISED = 0.7  # a held-out error
_ACCURACY_GAP, _ALL_RIGHT = 0.25, 0.99
_FAR_BEHIND = 4.0  # the held-out error over the training error
_STILL_FALLING = 0.1
_OPEN, _NOTICEABLE = 0.5, 0.01  # a band's error, and its size over the whole target


def rescale(case: Case, factor: float) -> tuple[str, Change]:
    """The advice and the change for the network's frequency scale."""
    return multiply(case.settings.get("scale", _SCALE), factor, "scale")


def _good_enough(evidence: Evidence, side: Side) -> float:
    """The held-out error that counts as resolved. No network predicts what its points do not show."""
    return max(evidence.threshold, min(_AS_GOOD * (side.interpolation or 0), _MEMORISED))


def lagging_statistics(evidence: Evidence) -> Finding | None:
    held_out = evidence.held_out
    if held_out is None or (by_batch := curve_of(held_out.record, lambda r: r["error_by_batch"])) is None:
        return None
    error = held_out.error.values[-1]
    if error <= evidence.threshold or not statistics_lag(evidence.train.error.now, error, by_batch.now):
        return None
    return by_statistics(
        f"{evidence.scores()}, but with each batch's own statistics the held-out error is {percent(by_batch.now)} in "
        f"place of {percent(error)}"
    )


def statistics_lag(train: float, held_out: float, by_batch: float) -> bool:
    """Whether BatchNorm's running statistics make most of a clear gap between two errors or losses."""
    return held_out - by_batch > max((held_out - train) / 2, (_WORSE - 1) * abs(by_batch))


def by_statistics(scores: str) -> Finding:
    found = proved(
        "stale_statistics",
        f"BatchNorm's running statistics do not fit the held-out data: {scores}.",
        "Train for longer, or raise those layers' momentum. If the gap stays, that data may be of another kind.",
        in_code("BatchNorm's momentum"),
    )
    return suspected(found, "data_shift", "still_learning")


def stop_early(case: Case, text: str, step: int, how: str) -> Finding:
    advice = f"Stop near step {step:,}{how}; to do better than that, add training data or weight decay."
    return proved("overfitting", text, advice, more_or_fewer_steps(case, step))


def memorised(text: str) -> Finding:
    advice = "Check the labels, and train on at least 4 times as many examples; more steps will not help."
    found = proved("overfitting", text, advice, Change("data", "the number of training examples", factor=4))
    return suspected(found, "bad_targets", "data_shift")


def too_rough(evidence: Evidence) -> Finding | None:
    train, held_out = evidence.train, evidence.held_out
    if held_out is None or not train.term["coordinates"]:
        return None
    yardstick = held_out.interpolation
    if yardstick is None and not held_out.term["constant_target"]:
        return None
    excess = held_out.error.best / max(yardstick or 0, evidence.threshold)
    if excess < _WORSE or train.error.now > _FITTED * held_out.error.now or evidence.clears("scale"):
        return None
    divisor = 2 if excess < 2 else 3 if excess < 3 else 5
    against = "" if yardstick is None else f", where plain interpolation gives {held_out.figure(error=yardstick)}"
    text = f"The network fits its training points with detail that is not there: {evidence.scores()}{against}."
    trial = evidence.winner("scale", 0.7)
    text += f" {outcome(evidence, trial, f'At 1/{divisor} of the scale')}" if trial else ""
    found = proved("too_rough", text, *rescale(evidence, 1 / divisor))
    return suspected(found, "overfitting", "bad_targets", unless=trial)


def overfitting(evidence: Evidence) -> Finding | None:
    train, held_out = evidence.train, evidence.held_out
    if held_out is None:
        return None
    error = held_out.error
    rise = _RISE_FROM_GOOD if error.best <= evidence.threshold else _RISE
    rose = error.now > max(rise * error.best, error.best + _LEAST_RISE)
    fitted_further = train.error.now < train.error.smoothed[train.error.steps <= error.best_step].min(initial=math.inf)
    if rose and fitted_further and error.best < 0.9 * min(error.start, 1) and not _more_accurate(held_out):
        step = rounded(error.best_step)
        text = (
            f"The network is overfitting: its held-out score was best near step {step:,}, with "
            f"{held_out.said(error.best_step)}, and has worsened to {held_out.figure()}{evidence.in_units()} while "
            "training improved."
        )
        return stop_early(evidence, text, step, f", as EarlyStopping on {held_out.record.name}/total_error would")
    gap = train.accuracy.values[-1] - held_out.accuracy.values[-1] if train.accuracy and held_out.accuracy else 0
    is_far_behind = evidence.does_badly and evidence.error > max(POOR, _FAR_BEHIND * evidence.training_error)
    is_far_behind &= not train.term["coordinates"]  # There such a gap is usual, and `too_rough` has judged it.
    if (
        gap > _ACCURACY_GAP
        or (is_far_behind and evidence.baseline is not None)
        or (train.error.now < min(_MEMORISED, _FITTED * error.now) and error.now > _MEMORISED)
    ):
        how = "has memorised its training targets"
        if _made_of_lower_degrees(train):
            how = "has fitted its training points with low-degree patterns (of few inputs each) that do not carry over"
        return memorised(f"The network {how}: {evidence.scores()}.")
    return None


def _made_of_lower_degrees(side: Side) -> bool:
    """Whether the network's strongest Walsh degree lies below the target's."""
    output, context = column(side.record, lambda r: r["grid_output"]).at(), side.record.context
    return context.get("basis") == "walsh" and bool(output.size and output.argmax() < context["grid_target"].argmax())


def _more_accurate(side: Side) -> bool:
    """Whether a classifier has only grown too sure of itself, so that stopping early would cost right answers."""
    accuracy = side.accuracy
    return bool(accuracy and accuracy.values[-1] >= accuracy.at(side.error.best_step) - 0.01)


def has_open_band(evidence: Evidence) -> bool:
    """Whether a small total error hides a band that is missing, and that cannot be noise."""
    side = evidence.train
    noiseless = side.term["constant_target"] or side.error.now > _AS_GOOD * (side.interpolation or math.inf)
    return noiseless and bool(((side.band_errors > _OPEN) & (side.band_sizes > _NOTICEABLE)).any())


def healthy(evidence: Evidence) -> Finding | None:
    text = f"The network has learned its target: {evidence.scores()}"
    if reference := (evidence.held_out or evidence.train).reference:
        return proved("healthy", f"{text}.") if reference.now <= evidence.threshold / 2 else None
    if (side := evidence.held_out) is None or evidence.repeats_training:
        return None
    if evidence.is_equation:
        return _solved(evidence)
    error, limit, plain = side.error, _good_enough(evidence, side), evidence.baseline
    if has_open_band(evidence) or column(side.record, lambda r: r["output_error"]).at().max(initial=0) > 2 * limit:
        return None
    if plain is not None and evidence.error > max(evidence.good_enough, _AS_GOOD * plain):
        return None
    right = side.accuracy is not None and 1 - side.accuracy.values[-1] <= evidence.threshold * side.term["chance_error"]
    fitted = evidence.train.accuracy is not None and evidence.train.accuracy.values[-1] > _ALL_RIGHT
    as_good = error.now <= limit and evidence.train.error.now < (evidence.train.interpolation or 0)
    settled = fitted or error.fall <= _STILL_FALLING
    if error.now > evidence.threshold and not (settled and (right or as_good)):
        return None
    if error.now > evidence.threshold and not right:
        text += f", where plain interpolation gives {side.figure(error=side.interpolation)}"
    return proved("healthy", f"{text}.")


def _solved(evidence: Evidence) -> Finding | None:
    """An equation alone has many solutions, and often zero among them. So it takes conditions, and they must be met."""
    size, spread, _ = evidence.end["output"]
    if len(evidence.left_of_terms) < 2 or evidence.error > evidence.threshold / 2 or spread < _NOTICEABLE * size:
        return None
    text = (
        f"The network has probably solved its equation: every term is met to within {percent(evidence.error)}, also "
        "at new points, and the output is no constant."
    )
    return suspected(proved("healthy", text, "To be sure, pass a known solution as reference=."))
