"""Whether what is still open is on its way or stuck. Each rule gives its finding, or None."""

import math

import numpy as np

from lfp_lightning.diagnosis.evidence import Evidence
from lfp_lightning.diagnosis.generalisation import SCALE, has_open_band
from lfp_lightning.diagnosis.verdict import NEEDS_HELD_OUT, rounded, sweep, verdict
from lfp_lightning.finding import Finding
from lfp_lightning.history import as_array
from lfp_lightning.wording import percent

_SOONEST_STUCK = 100  # steps; a sound run may pause before that, between its slow and its fast waves
_STUCK, _SETTLED, _INVENTED = 0.6, 0.3, 2.0  # band errors; above the last, the network has more there than the target
_NOTICEABLE = 0.01  # a band's size over the whole target
_FEWEST_CYCLES = 2.0  # across the domain; a slower wave is no detail
_TOGETHER = 1.5  # the held-out error over the training error, up to which the two go together
_USEFUL_FALL = 0.03
_GATHERING = 1.3  # the last doubling's drop over the one before
_UNLEARNED, _FAR = 0.8, 1.5  # a total error, and one over that of interpolation
_TRACE = 0.02  # a band's share of the target over the largest
_PEAK = 3.0  # a band's power per wave over that of a slower band
_LONGEST, _USUAL = 10, 4  # times the steps so far: the longest wait, and that for a goal which is not in sight
_AGAINST_A_FLOOR = "compare a network twice as wide, and one with a tenth of the learning rate at the end."
_AGAINST_A_GAP = "compare a run on more data, and one with weight decay."


def _goal(evidence: Evidence) -> float:
    """The training error to aim for. Detail much finer than interpolation gives does not carry over."""
    if has_open_band(evidence):
        return min(evidence.threshold, evidence.train.error.now / 2)
    return max(evidence.threshold, (evidence.train.interpolation or 0) / 2)


def _gathering_pace(evidence: Evidence) -> bool:
    """Whether the error is still near its start, and falls faster with each doubling of the steps."""
    error, accuracy = evidence.train.error, evidence.train.accuracy
    # A classifier that is mostly right but unsure keeps a large error, and is far from its start all the same.
    if accuracy and 1 - accuracy.values[-1] < evidence.train.term["chance_error"] / 2:
        return False
    last, before = error.earlier() - error.now, error.earlier(2) - error.earlier()
    return error.now > error.start / 2 and last > max(_GATHERING * before, 0.005 * error.start)


def _is_early(evidence: Evidence) -> bool:
    """Whether it is too soon for a forecast to rule anything out: each takes the pace to slow down from here."""
    return evidence.step < _SOONEST_STUCK or _gathering_pace(evidence)


def _within_reach(evidence: Evidence) -> bool:
    more = evidence.outlook["more_steps"]
    return _is_early(evidence) or (more is not None and evidence.step + more <= _LONGEST * evidence.step)


def too_smooth(evidence: Evidence) -> Finding | None:
    side, held_out = evidence.train, evidence.held_out
    if side.source != "train" or not side.term["coordinates"] or side.accuracy or _within_reach(evidence):
        return None
    # What the neighbours cannot predict either may be noise, and a higher scale would only fit that.
    if side.error.now < (side.interpolation or 0) or side.error.now <= _goal(evidence):
        return None
    if held_out is not None and held_out.error.now > _TOGETHER * side.error.now:
        return None
    errors, sizes, edges = side.band_errors, side.band_sizes, side.edges
    detail = np.array(edges[:-1]) * side.unit.length / (2 * math.pi) > _FEWEST_CYCLES
    stuck = np.flatnonzero((errors > _STUCK) & (errors < _INVENTED) & (sizes > _NOTICEABLE) & detail)
    if not stuck.size:
        return None
    # A network that cannot even meet its boundary conditions has some other fault.
    conditions = [*evidence.terms.values()][1:]
    if conditions and all(term.best > term.start / 2 for term in conditions) and side.error.now > _UNLEARNED:
        return None
    # The slower waves must be in place, or else hold little of what is missing.
    slower = np.arange(len(errors)) < stuck[0]
    if not (errors[slower] < _SETTLED).any() and np.linalg.norm(sizes[slower]) > _SETTLED * np.linalg.norm(sizes):
        return None
    # What a network resolves grows more slowly than its scale, so a bold step is safe only where it has nothing yet.
    factor = 30 if side.error.now > _UNLEARNED else 5 if side.error.now > _FAR * (side.interpolation or 1) else 3
    # Leakage puts a trace of the target into faster bands, which no network needs to reach.
    shares = as_array(side.term["band_shares"])[stuck]
    stuck = stuck[shares >= _TRACE * shares.max()]
    where = side.unit.span(edges[stuck[0]], edges[stuck[-1] + 1])
    return verdict(
        "too_smooth",
        f"The network is too smooth for its target: it is stuck with {evidence.scores()}, and misses {where} "
        f"by {percent(errors[stuck].min())}{' or more' * (stuck.size > 1)}.",
        f"Multiply {SCALE} by {factor}, or add Fourier features that reach {side.unit.name(edges[stuck[-1] + 1])}."
        + sweep(evidence),
        scale_factor=factor,
    )


def misses_a_cycle(evidence: Evidence) -> Finding | None:
    """Too smooth along the target's own axes, where only a peak of the spectrum is sure not to be noise."""
    side, held_out = evidence.train, evidence.held_out
    if side.source != "train" or not side.term["axes"] or _within_reach(evidence):
        return None
    if held_out is not None and held_out.error.now > _TOGETHER * side.error.now:
        return None
    errors, edges = side.band_errors, side.edges
    # Noise, white or red, has no more power per wave than it has at any slower wave.
    power = as_array(side.term["band_shares"]) / np.diff(np.array(edges) ** len(side.term["axes"]))
    for band in range(len(errors) - 1, 1, -1):
        missing = errors[band] > _STUCK and side.band_sizes[band] > evidence.threshold
        if missing and power[band] > _PEAK * power[1:band].min() and (errors[:band] < _SETTLED).any():
            where = side.unit.span(edges[band], edges[band + 1])
            return verdict(
                "too_smooth",
                f"The network is too smooth for its target: it is stuck with {evidence.scores()}, and misses a strong "
                f"cycle at {where} by {percent(errors[band])}.",
                f"Let it see and produce {where}: pool or downsample 4 times less, or give it 4 times the modes or "
                "basis functions.",
                scale_factor=4,
            )
    return None


def still_learning(evidence: Evidence) -> Finding | None:
    error, held_out = evidence.train.error, evidence.held_out
    judge = error if held_out is None else held_out.error
    early = _gathering_pace(evidence) and judge.fall > max(0, error.fall / 2)
    if not early and min(error.fall, judge.fall) < _USEFUL_FALL:
        return None
    # More steps would fit the training points better. Past a point, and soon for labels, that is not the question.
    if held_out is None and (error.now <= _goal(evidence) or (evidence.train.accuracy and not early)):
        return None
    advice, more = "Train for about {:,} more steps", evidence.outlook["more_steps"]
    advice += ", with the schedule stretched to match" * evidence.is_annealed
    if not _is_early(evidence) and (_gains_little(evidence) or (more is None and _must_be_resolved(evidence))):
        return None
    if more is None:
        more = evidence.step * ((_LONGEST if _is_early(evidence) else _USUAL) - 1)
        too_soon, partly = (
            "it is too soon for a forecast to rule a band out",
            "expect a lower error, but bands still open",
        )
        advice += f" ({too_soon if _is_early(evidence) else partly})"
    more = rounded(min(max(more, evidence.step), (_LONGEST - 1) * evidence.step))
    return verdict(
        "still_learning",
        f"The network is still learning: it has {evidence.scores()}, and the {'held-out ' * (held_out is not None)}"
        f"error fell by {percent(judge.fall)} over the second half of the run.",
        advice.format(more)
        + ("." if held_out else ", and read held-out data too: only that can show whether they help."),
        steps=evidence.step + more,
    )


def _gains_little(evidence: Evidence) -> bool:
    return evidence.outlook.get("left", 0.0) > 1 - _USEFUL_FALL


def _must_be_resolved(evidence: Evidence) -> bool:
    """Whether the aim is every band, as for values on coordinates. A classifier or a forecaster never has them all."""
    return evidence.train.term["coordinates"] and not evidence.train.accuracy


def undecided(evidence: Evidence) -> Finding:
    """What is known, and what would settle it."""
    side = evidence.train
    if evidence.held_out is None and side.source != "train":
        text = f"The network has {evidence.scores()}, and those points alone do not show why."
        return verdict(None, text, "Add FrequencySpectrum(), to read the training data too.")
    if evidence.held_out is None:
        text = f"The network has {evidence.scores()}, but only held-out data can show whether that carries over."
        return verdict(None, text, NEEDS_HELD_OUT)
    if side.error.now > _UNLEARNED:
        text = f"The network has learned little so far, with {evidence.scores()}, and the readings do not show why."
        return verdict(None, text, "To find out, train for 10 times the steps, or on only a few points.")
    if evidence.held_out.error.now > _TOGETHER * side.error.now:
        text = f"The network has {evidence.scores()}, and the readings do not show the cause of that gap."
        return verdict(None, text, f"To find out, {_AGAINST_A_GAP}")
    if min(side.error.fall, evidence.held_out.error.fall) >= _USEFUL_FALL:
        why = "to gain little" if _gains_little(evidence) else "to leave the largest open band open"
        text = f"The network still improves, with {evidence.scores()}, but more steps are forecast {why}."
        return verdict(None, text, f"To find out what would help, {_AGAINST_A_FLOOR}")
    if side.error.fall >= _USEFUL_FALL:
        text = f"The network still improves on its training data, but hardly on held-out data: {evidence.scores()}."
        return verdict(None, text, f"More steps have stopped helping. To find out what would, {_AGAINST_A_GAP}")
    return verdict(
        None,
        f"The network has levelled off, with {evidence.scores()}; the readings cannot tell whether the rest is noise.",
        f"To find out, {_AGAINST_A_FLOOR}",
    )
