"""Faults in the data. Each cause gives its finding, or None."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from lfp_lightning.diagnosis.case import FEWEST_STEPS, POOR, SOONEST_STUCK, Case
from lfp_lightning.diagnosis.curve import curve_of
from lfp_lightning.diagnosis.verdict import either, in_code, outcome, proved, suspected
from lfp_lightning.examination import Columns
from lfp_lightning.finding import Change, Finding
from lfp_lightning.history import column
from lfp_lightning.wording import number, percent

Part = Literal["inputs", "targets"]
_PARTS: tuple[Part, ...] = ("inputs", "targets")
_FEWEST_LABELS = 16
_OFF, _FAR_OFF = 4.0, 30.0  # a column's size or its offset over what the first weights are made for
_NO_SIGNAL, _SIGNAL = 0.93, 0.65  # a baseline's error
_NOVEL = 0.1  # of the held-out inputs' variance
_GAP = 1.5  # the held-out error over the training error


def not_finite(case: Case) -> Finding | None:
    """NaN in the data is a fault only where it gets into the loss, and is not masked."""
    parts, history = case.start.get("data", {}).get("not_finite"), case.record.history
    if not parts or not (case.has_diverged or not history or "loss" not in history[0]):
        return None
    return proved(
        "bad_inputs" if "inputs" in parts else "bad_targets",
        f"The training {either(parts, 'and')} hold NaN or infinity, which gets into the loss.",
        "Drop those rows, or fill the missing values, before training.",
        in_code(f"the {parts[0]}", "not finite", "finite"),
    )


def bad_targets(case: Case) -> Finding | None:
    for one in case.meetings:
        low, high = one["target_range"]
        if one["function"].startswith("binary") and (low < -1e-3 or high > 1.001):
            text = f"{one['function']} takes targets from 0 to 1, but they run from {number(low)} to {number(high)}."
            change = in_code("the targets", f"{number(low)} to {number(high)}", "0 to 1")
            return proved("bad_targets", text, "Map the targets into that range, or use a loss that fits them.", change)
    own, theirs = (one.get("data", {}).get("classes") for one in (case.start, case.held_out_start))
    if own is None or own.sum() < _FEWEST_LABELS or own.count_nonzero() > 1:
        return None
    if theirs is None or theirs.count_nonzero() < 2:  # A sample of one class may only have missed a rare one.
        return None
    others = f", while the held-out ones have {int(theirs.count_nonzero())} classes"
    text = f"All {int(own.sum()):,} training labels that were read are of class {int(own.argmax())}{others}."
    advice = "Check how the training labels are loaded, scaled and split."
    return proved("bad_targets", text, advice, in_code("the training labels", "one class"))


def _sizes(columns: Columns, at: int) -> str:
    return f"{number(float(columns['mean'][at]))} ± {number(float(columns['spread'][at]), 2)}"


def _column(part: str, columns: Columns, at: int) -> str:
    return f"the {part}" if len(columns["mean"]) == 1 else f"the {part} of column {at}"


def _has_gap(case: Case) -> bool:
    """Whether the held-out error is well above the training error, and clearly more than needs no explaining."""
    least = 0 if case.plain_methods_break else min(_GAP * case.good_enough, POOR)
    return case.does_badly and case.error > max(_GAP * case.training_error, least)


def other_grid(case: Case) -> Finding | None:
    own, theirs = (one.get("data", {}).get("grid") for one in (case.start, case.held_out_start))
    terms = case.record.context.get("terms")
    if not terms or not terms[0]["axes"] or None in (own, theirs) or own == theirs or not _has_gap(case):
        return None
    text = (
        f"The network probably depends on its grid: its error is {percent(case.training_error)} on training fields of "
        f"shape {own}, and {percent(case.error)} on held-out ones of shape {theirs}."
    )
    advice = "Give padding, kernels and coordinates in the domain's units and not in points, or train on both grids."
    return suspected(proved("grid_dependent", text, advice, in_code("what is counted in points")), "overfitting")


def data_shift(case: Case) -> Finding | None:
    own, theirs = (one.get("data", {}) for one in (case.start, case.held_out_start))
    has_gap = _has_gap(case)
    advice = "Give both splits the same preprocessing, and split at random unless the task is to extrapolate."
    for part in (part for part in _PARTS if part in own and part in theirs):
        mine, other = own[part], theirs[part]
        if mine["mean"].shape != other["mean"].shape or not (varies := mine["spread"] > 0).any():
            continue
        shift = ((other["mean"] - mine["mean"]).abs() / mine["spread"]).where(varies, 0.0)
        stretch = (other["spread"] / mine["spread"]).log().abs().where(varies & (other["spread"] > 0), 0.0)
        # Most columns must differ, since a rare feature's few values do by chance, or one must have left its range.
        distance = torch.maximum(shift, stretch)
        usual, is_outside = distance[varies].median(), (other["mean"] > mine["high"]) | (other["mean"] < mine["low"])
        is_gross = shift[varies].median() > 10 or stretch[varies].median() > 3
        is_felt = case.does_badly and case.error > _GAP * case.training_error
        if (is_gross and (case.step < FEWEST_STEPS or is_felt)) or (
            has_gap and (usual > 0.9 or (is_outside & varies).any())
        ):
            at = int((distance if usual > 0.9 else distance * is_outside).argmax())
            text = (
                f"The held-out data has shifted from the training data: {_column(part, mine, at)} are "
                f"{_sizes(other, at)} there, and {_sizes(mine, at)} in training."
            )
            return proved("data_shift", text, advice, in_code(f"the held-out {part}"))
    if has_gap and (novel := case.held_out_end["baseline"]["novel"] if "baseline" in case.held_out_end else 0) > _NOVEL:
        text = (
            f"The held-out data has shifted from the training data: {percent(novel)} of its inputs' variance lies in "
            "patterns that no training input has."
        )
        return proved("data_shift", text, "Train on inputs of that kind too.", in_code("the training data"))
    if "classes" in own and "classes" in theirs and _has_many_labels(own["classes"], theirs["classes"]):
        seen = torch.cat([own["classes"], torch.zeros_like(theirs["classes"])])[: len(theirs["classes"])]
        unseen = float(theirs["classes"][seen == 0].sum() / theirs["classes"].sum())
        # A sample may miss rare classes, so that takes a gap to bear it out, unless they make up most of the other.
        if unseen > (POOR / 2 if has_gap else 0.5):
            text = f"{percent(unseen)} of the held-out examples are of classes that the training data lacks."
            return proved("data_shift", text, "Shuffle the data before it is split.", in_code("the split"))
    return None


def _has_many_labels(own: Tensor, theirs: Tensor) -> bool:
    """Whether a class that the training probe lacks is not absent by chance. One class alone is another fault."""
    return bool(own.sum() > 10 * len(theirs) and own.count_nonzero() > 1)


def labels_misaligned(case: Case) -> Finding | None:
    """Plain methods find the targets from the inputs in one split, but not in the other or not across the two."""
    if "baseline" not in case.end or "baseline" not in case.held_out_end or case.error < _NO_SIGNAL:
        return None
    own, theirs = case.end["baseline"]["within"], case.held_out_end["baseline"]["within"]
    if theirs < _SIGNAL and own > _NO_SIGNAL:
        wrong, sound = "training", "held-out"
    elif (
        own < _SIGNAL
        and case.held_out_end["baseline"]["error"] > _NO_SIGNAL
        and _has_gap(case)
        and not data_shift(case)
    ):
        wrong, sound = "held-out", "training"
    else:
        return None
    return proved(
        "labels_misaligned",
        f"The {wrong} targets are out of step with their inputs. Plain regression or nearest neighbours predict the "
        f"{sound} ones with {percent(min(own, theirs))} of the error of guessing, and these no better than guessing.",
        f"Shuffle, sort and encode the {wrong} inputs and targets together, and as for the {sound} data.",
        in_code(f"the {wrong} targets"),
    )


def no_signal(case: Case) -> Finding | None:
    baseline = case.end.get("baseline")
    if not baseline or baseline["within"] < _NO_SIGNAL or not case.error > _NO_SIGNAL:
        return None
    # A parity has no signal that a plain method could find.
    if case.step < SOONEST_STUCK or case.record.context.get("basis") == "walsh":
        return None
    text = (
        "The targets are probably out of step with the inputs: neither the network nor plain regression or nearest "
        "neighbours predict new ones better than guessing."
    )
    advice = "Check that inputs and targets are shuffled, sorted and cut together."
    return suspected(proved("labels_misaligned", text, advice, in_code("the targets")), "bad_targets", "too_small")


def unshuffled(case: Case) -> Finding | None:
    if (share := case.start.get("data", {}).get("sorted_batches", 0)) < 0.5 or not case.does_badly:
        return None
    text = f"The training data is served in order of class: {percent(share)} of its batches hold only one."
    if trial := case.winner("none", 0.8, onward=False):
        text += f" {outcome(case, trial, 'Shuffled')}"
    change = in_code("the training loader's shuffle", "False", "True")
    found = proved("unshuffled", text, "Pass shuffle=True to the training loader.", change)
    return suspected(found, "still_learning", unless=trial)


def _misfit(columns: Columns) -> Tensor:
    """How many times too large each column is, or too narrow for its offset; and all together, too small."""
    size, spread = torch.hypot(columns["mean"], columns["spread"]), columns["spread"]
    narrow = (columns["mean"].abs() / spread).where(spread > 1e-6 * size, 0.0)
    small = 0.2 / spread.max() if spread.max() > 0 else 0.0
    return torch.maximum(size.where(spread > 0, 0.0), narrow).clamp(min=small)


def _are_forcing(case: Case) -> bool:
    """Whether the targets are an equation's right side, which is large for a fast solution of the usual size too."""
    sizes = column(case.record, lambda r: r["term_sizes"])
    conditions = sizes.values[0][1:] if sizes else ()
    return case.differentiates and max([*conditions, case.end.get("output", (0,))[0]]) < _FAR_OFF / 3


def off_scale(case: Case, factor: float = _OFF) -> dict[Part, str]:
    """The parts of the data that are off by that factor, each with its worst column and that one's size."""
    data, found = case.start.get("data", {}), {}
    for part in (part for part in _PARTS if part in data and (part == "inputs" or not _are_forcing(case))):
        if (misfit := _misfit(columns := data[part])).max() > factor:
            at, others = int(misfit.argmax()), int((misfit > factor).sum()) - 1
            more = f" (and {others} more columns are off)" if others else ""
            found[part] = f"{_column(part, columns, at)} are {_sizes(columns, at)}{more}"
    return found


def _felt(case: Case) -> Iterator[Part]:
    """The parts whose scale shows in the untrained network, which therefore does not standardise them itself."""
    if case.flows and any(one["size"] > _FAR_OFF / 3 for one in case.flows[0]["units"][:1]):
        yield "inputs"
    terms, variation = case.record.context.get("terms"), curve_of(case.record, lambda r: r["variation"])
    error = curve_of(case.record, lambda r: r["total_error"])
    if terms and variation and error and (error.start > _OFF or variation.start * _FAR_OFF**2 < terms[0]["spread"] * 3):
        yield "targets"


def unscaled(case: Case) -> Finding | None:
    parts, trial = off_scale(case), case.winner("standardise")
    if trial is None:
        is_early = case.step < FEWEST_STEPS and not case.has_diverged
        far = off_scale(case, _FAR_OFF * (10 if is_early else 1))
        parts = {part: far[part] for part in _felt(case) if part in far}
        if case.clears("standardise") or not (is_early or (case.fits_badly and case.error > POOR)):
            return None
    if not parts:
        return None
    sizes = either([*parts.values()], "and")
    text = f"The data is {'' if trial else 'probably '}on the wrong scale for the network: {sizes}."
    text += f" {outcome(case, trial, 'Standardised')}" if trial else ""
    which = either([*parts], "and")
    change = Change(
        "standardise", f"the {which}", None, "mean 0 and deviation 1", part="both" if len(parts) > 1 else which
    )
    found = proved("unscaled", text, f"Standardise the {which}, by the training data's mean and deviation.", change)
    is_sure = trial and (off_scale(case, _FAR_OFF) or not case.is_outdone(trial))
    return suspected(found, "unstable", "rate_too_low", "still_learning", unless=is_sure)
