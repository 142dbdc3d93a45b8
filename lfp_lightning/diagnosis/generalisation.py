"""What held-out data shows: a fit that does not carry over, or one that does. Each rule gives its finding, or None."""

import math

from lfp_lightning.diagnosis.evidence import Evidence, Side, curve_of
from lfp_lightning.diagnosis.verdict import rounded, sweep, verdict
from lfp_lightning.finding import Finding
from lfp_lightning.history import column
from lfp_lightning.wording import percent

SCALE = "the network's frequency scale (ω₀, σ or the first layer's weights)"
_FITTED = 0.5  # the training error over the held-out one, below which the two have parted
# The held-out error over that of interpolation: as good as the points allow, and clearly worse.
_AS_GOOD, _WORSE = 1.25, 1.3
# The held-out error over its best, where that was poor and where it was good.
_RISE, _RISE_FROM_GOOD, _LEAST_RISE = 1.06, 1.25, 0.02
_MEMORISED = 0.7  # a held-out error
_ACCURACY_GAP, _ALL_RIGHT = 0.25, 0.99
_STILL_FALLING = 0.1
_OPEN, _NOTICEABLE = 0.5, 0.01  # a band's error, and its size over the whole target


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
    return verdict(
        None,
        f"BatchNorm's running statistics do not fit the held-out data: {scores}.",
        "Train for longer, or raise those layers' momentum. If the gap stays, that data may be of another kind.",
    )


def too_rough(evidence: Evidence) -> Finding | None:
    train, held_out = evidence.train, evidence.held_out
    if held_out is None or not train.term["coordinates"]:
        return None
    yardstick = held_out.interpolation
    if yardstick is None and not held_out.term["constant_target"]:
        return None
    excess = held_out.error.best / max(yardstick or 0, evidence.threshold)
    if excess < _WORSE or train.error.now > _FITTED * held_out.error.now:
        return None
    divisor = 2 if excess < 2 else 3 if excess < 3 else 5
    against = "" if yardstick is None else f", where plain interpolation gives {held_out.figure(error=yardstick)}"
    return verdict(
        "too_rough",
        f"The network fits its training points with detail that is not there: {evidence.scores()}{against}.",
        f"Divide {SCALE} by {divisor}.{sweep(evidence)}",
        scale_factor=1 / divisor,
    )


def overfitting(evidence: Evidence) -> Finding | None:
    train, held_out = evidence.train, evidence.held_out
    if held_out is None:
        return None
    error = held_out.error
    rise = _RISE_FROM_GOOD if error.best <= _good_enough(evidence, held_out) else _RISE
    rose = error.now > max(rise * error.best, error.best + _LEAST_RISE)
    fitted_further = train.error.now < train.error.smoothed[train.error.steps <= error.best_step].min(initial=math.inf)
    if rose and fitted_further and error.best < 0.9 * min(error.start, 1) and not _more_accurate(held_out):
        step = rounded(error.best_step)
        return verdict(
            "overfitting",
            f"The network is overfitting: its held-out score was best near step {step:,}, with "
            f"{held_out.said(error.best_step)}, and has worsened to {held_out.figure()} while training improved.",
            f"Stop near step {step:,}, as EarlyStopping on {held_out.record.name}/total_error would; to do better "
            "than that, add training data or weight decay.",
            steps=step,
        )
    gap = train.accuracy.values[-1] - held_out.accuracy.values[-1] if train.accuracy and held_out.accuracy else 0
    if gap > _ACCURACY_GAP or (train.error.now < min(_MEMORISED, _FITTED * error.now) and error.now > _MEMORISED):
        how = "has memorised its training targets"
        if _made_of_lower_degrees(train):
            how = "has fitted its training points with low-degree patterns (of few inputs each) that do not carry over"
        return verdict(
            "overfitting",
            f"The network {how}: {evidence.scores()}.",
            "Check the labels, and train on at least 4 times as many examples; more steps will not help.",
            data_factor=4,
        )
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
    if (side := evidence.held_out) is None or has_open_band(evidence):
        return None
    error, limit = side.error, _good_enough(evidence, side)
    if column(side.record, lambda r: r["output_error"]).at().max(initial=0) > 2 * limit:
        return None
    right = side.accuracy is not None and 1 - side.accuracy.values[-1] <= evidence.threshold * side.term["chance_error"]
    fitted = evidence.train.accuracy is not None and evidence.train.accuracy.values[-1] > _ALL_RIGHT
    as_good = error.now <= limit and evidence.train.error.now < (evidence.train.interpolation or 0)
    settled = fitted or error.fall <= _STILL_FALLING
    if error.now > evidence.threshold and not (settled and (right or as_good)):
        return None
    text = f"The network has learned its target: {evidence.scores()}"
    if error.now > evidence.threshold and not right:
        text += f", where plain interpolation gives {side.figure(error=side.interpolation)}"
    return verdict("healthy", f"{text}.")
