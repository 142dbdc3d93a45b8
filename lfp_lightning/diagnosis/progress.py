"""Whether what is still open is on its way or stuck. Each cause gives its finding, or None."""

import math

import numpy as np

from lfp_lightning.diagnosis.case import SOONEST_STUCK, Case
from lfp_lightning.diagnosis.evidence import Evidence
from lfp_lightning.diagnosis.generalisation import has_open_band, rescale
from lfp_lightning.diagnosis.verdict import (
    NEEDS_HELD_OUT,
    either,
    more_or_fewer_steps,
    outcome,
    proved,
    rounded,
    suspected,
    undecided,
)
from lfp_lightning.finding import Change, Finding
from lfp_lightning.history import as_array, column
from lfp_lightning.wording import percent

_STUCK, _SETTLED, _INVENTED = 0.6, 0.3, 2.0  # band errors; above the last, the network has more there than the target
_NOTICEABLE, _STRONG = 0.01, 0.12  # a band's size over the whole target
_FEWEST_CYCLES = 2.0  # across the domain; a slower wave is no detail
_TOGETHER = 1.5  # the held-out error over the training error, up to which the two go together
_USEFUL_FALL, _BRISK_FALL = 0.03, 0.15
_GATHERING = 1.3  # the last doubling's drop over the one before
_UNLEARNED, _FAR = 0.8, 1.5  # a total error, and one over that of interpolation
_TRACE = 0.02  # a band's share of the target over the largest
_PEAK = 3.0  # a band's power per wave over that of a slower band
_OUT_OF_REACH = 0.8  # the share of a band's error that the kernel would leave after twenty times the steps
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
    if accuracy and evidence.train.shortfall < 0.5 and evidence.step >= SOONEST_STUCK:
        return False
    last, before = error.earlier() - error.now, error.earlier(2) - error.earlier()
    return error.now > error.start / 2 and last > max(_GATHERING * before, 0.005 * error.start)


def _is_early(evidence: Evidence) -> bool:
    """Whether it is too soon for a forecast to rule anything out: each takes the pace to slow down from here."""
    side = evidence.train
    # With its slow waves in place, or the rest out of the kernel's reach, creeping a little faster gets it nowhere.
    is_hemmed_in = (side.band_errors < _SETTLED).any() or _is_out_of_reach(evidence, np.arange(len(side.band_sizes)))
    creeps = is_hemmed_in and side.error.fall < _BRISK_FALL
    return evidence.step < SOONEST_STUCK or (_gathering_pace(evidence) and not creeps)


def _is_out_of_reach(evidence: Evidence, bands: np.ndarray) -> bool:
    """Whether the kernel, if one was taken, would leave the largest of these bands nearly as it is."""
    sizes, reach = evidence.train.band_sizes, evidence.outlook.get("reach", [])
    return len(reach) == len(sizes) > 0 and reach[bands[sizes[bands].argmax()]] > _OUT_OF_REACH


def _within_reach(evidence: Evidence, bands: np.ndarray) -> bool:
    """Whether more steps may close these bands. A total that still falls says nothing of a band that does not."""
    if _is_early(evidence):
        return True
    if _is_out_of_reach(evidence, bands):
        return False
    largest, more = bands[evidence.train.band_sizes[bands].argmax()], evidence.outlook["more_steps"]
    has_moved = _errors_halfway(evidence)[largest] > (1 + _USEFUL_FALL) * evidence.train.band_errors[largest]
    return has_moved and more is not None and evidence.step + more <= _LONGEST * evidence.step


def _errors_halfway(evidence: Evidence) -> np.ndarray:
    return column(evidence.record, lambda r: r["band_error"]).at(evidence.step / 2)


def _go_together(evidence: Evidence) -> bool:
    train, held_out = evidence.train, evidence.held_out
    return train.source == "train" and (held_out is None or held_out.error.now <= _TOGETHER * train.error.now)


def missing_detail(evidence: Evidence) -> np.ndarray:
    """The fast bands that a network on coordinates lacks, while the slow ones are in place."""
    side, none = evidence.train, np.array([], dtype=int)
    # What the neighbours cannot predict either may be noise, and a higher scale would only fit that.
    if not side.term["coordinates"] or side.accuracy or not _go_together(evidence):
        return none
    if side.error.now < (side.interpolation or 0) or side.error.now <= _goal(evidence):
        return none
    errors, sizes = side.band_errors, side.band_sizes
    detail = np.array(side.edges[:-1]) * side.unit.length / (2 * math.pi) > _FEWEST_CYCLES
    stuck = np.flatnonzero((errors > _STUCK) & (errors < _INVENTED) & (sizes > _NOTICEABLE) & detail)
    if not stuck.size:
        return none
    # A network that cannot even meet its boundary conditions has some other fault.
    conditions = [*evidence.terms.values()][1:]
    if conditions and all(term.best > term.start / 2 for term in conditions) and side.error.now > _UNLEARNED:
        return none
    # The slower waves must be in place, or else hold little of what is missing.
    slower = np.arange(len(errors)) < stuck[0]
    if not (errors[slower] < _SETTLED).any() and np.linalg.norm(sizes[slower]) > _SETTLED * np.linalg.norm(sizes):
        return none
    # Leakage puts a trace of the target into faster bands, which no network needs to reach.
    shares = as_array(side.term["band_shares"])[stuck]
    return stuck[shares >= _TRACE * shares.max()]


def _too_smooth(evidence: Evidence, stuck: np.ndarray, factor: float, proof: str = "") -> Finding:
    side = evidence.train
    where = side.unit.span(side.edges[stuck[0]], side.edges[stuck[-1] + 1])
    text = (
        f"The network is too smooth for its target: it is stuck with {evidence.scores()}, and misses {where} "
        f"by {percent(side.band_errors[stuck].min())}{' or more' * (stuck.size > 1)}.{proof}"
    )
    advice, change = rescale(evidence, factor)
    advice = f"{advice[:-1]}, or add Fourier features that reach {side.unit.name(side.edges[stuck[-1] + 1])}."
    return suspected(proved("too_smooth", text, advice, change), "rate_too_low", "still_learning", unless=proof)


def may_lack_detail(evidence: Evidence) -> bool:
    """Whether a network on coordinates fits its own points worse than their neighbours predict them."""
    side = evidence.train
    is_behind = evidence.is_equation or side.error.now > (side.interpolation or math.inf)
    return side.term["coordinates"] and not side.accuracy and evidence.fits_badly and is_behind


def scale_too_low(case: Case) -> Finding | None:
    if not isinstance(case, Evidence):
        return None
    stuck = missing_detail(case)
    if (trial := case.winner("scale", 0.7 if stuck.size else None)) is None or trial["remedy"]["factor"] < 1:
        return None
    factor = trial["remedy"]["factor"]
    proof = f" {outcome(case, trial, f'At {factor:g} times the scale')}"
    if stuck.size:
        return _too_smooth(case, stuck, factor, proof)
    text = f"The network is too smooth for its target: it has {case.scores()}.{proof}"
    return proved("too_smooth", text, *rescale(case, factor))


def too_smooth(evidence: Evidence) -> Finding | None:
    if not (stuck := missing_detail(evidence)).size or _within_reach(evidence, stuck):
        return None
    # An equation's residual starts out far larger at a higher scale, so a short trial cannot clear it.
    if evidence.clears("scale") and not evidence.is_equation:
        return None
    # What a network resolves grows more slowly than its scale, so a bold step is safe only where it has nothing yet.
    error, yardstick = evidence.train.error.now, evidence.train.interpolation
    return _too_smooth(evidence, stuck, 30 if error > _UNLEARNED else 5 if error > _FAR * (yardstick or 1) else 3)


def misses_a_cycle(evidence: Evidence) -> Finding | None:
    """Too smooth along the target's own axes, in a band that a plain method, or a peak, shows not to be noise."""
    side, settings = evidence.train, evidence.settings
    if not side.term["axes"] or not _go_together(evidence) or side.accuracy:
        return None
    errors, edges, scale = side.band_errors, side.edges, settings.get("scale")
    if "baseline" in evidence.end:
        is_signal = as_array(evidence.end["baseline"]["bands"]) < _STUCK * errors
    else:  # Noise, white or red, has no more power per wave than it has at any slower wave.
        power = as_array(side.term["band_shares"]) / np.diff(np.array(edges) ** len(side.term["axes"]))
        is_signal = np.array([band > 1 and power[band] > _PEAK * power[1:band].min() for band in range(len(errors))])
    has_modes = scale is not None and "modes" in scale["name"]
    for band in range(len(errors) - 1, 0, -1):
        missing = errors[band] > (_SETTLED if has_modes else _STUCK) and side.band_sizes[band] > _STRONG
        is_behind = (errors[:band] < min(_SETTLED, errors[band] / 2)).any()
        if not (missing and is_behind and (is_signal[band] or has_modes)) or _within_reach(evidence, np.array([band])):
            continue
        where = side.unit.span(edges[band], edges[band + 1])
        text = (
            f"The network is too smooth for its target: it is stuck with {evidence.scores()}, and misses a strong "
            f"cycle at {where} by {percent(errors[band])}."
        )
        if has_modes:
            advice, change = rescale(evidence, 4)
        else:
            pools = settings.get("pooling")
            how = f"pool 4 times less in {either(pools[:3], 'and')}" if pools else "give it 4 times the resolution"
            advice, change = f"Let it see and produce {where}: {how}.", Change("scale", "its resolution", factor=4)
        return suspected(proved("too_smooth", text, advice, change), "too_small", "still_learning")
    return None


def still_learning(evidence: Evidence) -> Finding | None:
    error, held_out = evidence.train.error, evidence.held_out
    judge = error if held_out is None else held_out.error
    early = _gathering_pace(evidence) and judge.fall > max(0, error.fall / 2)
    if not early and min(error.fall, judge.fall) < _USEFUL_FALL:
        return None
    # More steps would fit the training points better. Past a point, and soon for labels, that is not the question.
    if (held_out is None or evidence.repeats_training) and (
        error.now <= _goal(evidence) or (evidence.train.accuracy and not early)
    ):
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
    found = proved(
        "still_learning",
        f"The network is still learning: it has {evidence.scores()}, and the {'held-out ' * (held_out is not None)}"
        f"error fell by {percent(judge.fall)} over the second half of the run.",
        advice.format(more)
        + ("." if held_out else ", and read held-out data too: only that can show whether they help."),
        more_or_fewer_steps(evidence, evidence.step + more),
    )
    return suspected(found, "rate_too_low", "too_small")


def _gains_little(evidence: Evidence) -> bool:
    return evidence.outlook.get("held_out_left", evidence.outlook.get("left", 0.0)) > 1 - _USEFUL_FALL


def _must_be_resolved(evidence: Evidence) -> bool:
    """Whether the aim is every band, as for values on coordinates. A classifier or a forecaster never has them all."""
    return evidence.train.term["coordinates"] and not evidence.train.accuracy


def unexplained(evidence: Evidence) -> Finding:
    """What is known, and what would settle it."""
    side = evidence.train
    if evidence.held_out is None and side.source != "train":
        text = f"The network has {evidence.scores()}, and those points alone do not show why."
        return undecided(text, "Add FrequencySpectrum(), to read the training data too.")
    if evidence.held_out is None and evidence.held_out_record and evidence.held_out_record.history:
        text = f"The network has {evidence.scores()}, but no error could be read on its held-out data."
        return undecided(text, "Hold out examples whose targets vary, with every class among them.")
    if evidence.held_out is None:
        text = f"The network has {evidence.scores()}, but only held-out data can show whether that carries over."
        return undecided(text, NEEDS_HELD_OUT)
    if evidence.repeats_training:
        text = f"The network has {evidence.scores()}, but the held-out inputs are among the training points."
        return undecided(text, "Hold out points that it does not train on.")
    if evidence.baseline is not None and not evidence.does_badly and side.error.fall < _USEFUL_FALL:
        plain = f"the best plain method has an error of {percent(evidence.baseline)} to its {percent(evidence.error)}"
        return undecided(f"No fault shows, and what is left may be noise: it has {evidence.scores()}, and {plain}.")
    if side.error.now > _UNLEARNED:
        text = f"The network has learned little so far, with {evidence.scores()}, and the readings do not show why."
        return undecided(text, "To find out, train for 10 times the steps, or on only a few points.")
    if evidence.held_out.error.now > _TOGETHER * side.error.now:
        text = f"The network has {evidence.scores()}, and the readings do not show the cause of that gap."
        return undecided(text, f"To find out, {_AGAINST_A_GAP}")
    if min(side.error.fall, evidence.held_out.error.fall) >= _USEFUL_FALL:
        why = "to gain little" if _gains_little(evidence) else "to leave the largest open band open"
        text = f"The network still improves, with {evidence.scores()}, but more steps are forecast {why}."
        return undecided(text, f"To find out what would help, {_AGAINST_A_FLOOR}")
    if side.error.fall >= _USEFUL_FALL:
        text = f"The network still improves on its training data, but hardly on held-out data: {evidence.scores()}."
        return undecided(text, f"More steps have stopped helping. To find out what would, {_AGAINST_A_GAP}")
    return undecided(
        f"The network has levelled off, with {evidence.scores()}; the readings cannot tell whether the rest is noise.",
        f"To find out, {_AGAINST_A_FLOOR}",
    )
