"""Faults in how the loss meets the network's output. Each cause gives its finding, or None."""

import math

from lfp_lightning.diagnosis.case import POOR, Case
from lfp_lightning.diagnosis.verdict import either, in_code, proved, suspected
from lfp_lightning.examination import Meeting
from lfp_lightning.finding import Finding
from lfp_lightning.wording import number, percent

_OUT_OF_REACH = 0.1  # an error that no weights can get below
_NARROW = 4.0  # a range of logits within which no class can be told surely from the others
_MOST_CLASSES = 30
_SETTLED, _SAFE_RATE = 3, 0.02  # readings, and a rate at which Adam's bounded steps cannot overflow
_GUARD = "Keep what the loss takes the logarithm or the root of, or divides by, away from zero and below."


def _function(meeting: Meeting) -> str:
    return meeting["function"] or "the loss"


def _span(low: float, high: float) -> str:
    if low == high:
        return f"at {number(low)}"
    if math.isinf(low) or math.isinf(high):
        return f"above {number(low)}" if math.isinf(high) else f"below {number(high)}"
    return f"between {number(low)} and {number(high)}"


def loss_shapes(case: Case) -> Finding | None:
    if "loss" not in case.start or not (shapes := case.start["loss"]["broadcast"]):
        return None
    mine, theirs = shapes
    return proved(
        "loss_shapes",
        f"In the loss, outputs of shape {mine} meet targets of shape {theirs}. They are broadcast, so each output is "
        "compared with targets that are not its own.",
        "Give both the same shape before the loss.",
        in_code("the shapes in the loss", f"{mine} and {theirs}", "one shape"),
    )


def wrong_axis(case: Case) -> Finding | None:
    for one in case.meetings:
        axis, shape = one["normalised"], one["shape"]
        over_rows = axis == 0 and shape[0] > 1 and (len(shape) > 1 or case.does_badly)
        if over_rows or (one["function"] == "nll_loss" and one["is_logarithm"] and axis not in (None, 0, 1)):
            return proved(
                "wrong_axis",
                f"The softmax runs over axis {axis} of outputs of shape {shape}"
                f"{', which is the batch' * over_rows}, and not over the classes.",
                f"Change the softmax's dim from {axis} to that of the classes.",
                in_code("the softmax's dim", str(axis), "1"),
            )
    return None


def mixed_rows(case: Case) -> Finding | None:
    if "loss" not in case.start or not case.start["loss"]["mixes_rows"] or not case.does_badly:
        return None
    text = "The network mixes the rows of a batch: an input's output changes with the other inputs beside it."
    if layers := case.settings.get("sequence_first"):
        advice = f"Set batch_first=True in {either(layers[:3], 'and')}, which takes the batch for the sequence."
        return proved("wrong_axis", text, advice, in_code(f"{layers[0]}.batch_first", "False", "True"))
    advice = "Unless that is meant, find the view, reshape, softmax or mean that crosses the batch's axis."
    return suspected(proved("wrong_axis", text, advice, in_code("the operation across the batch")), "too_small")


def output_range(case: Case) -> Finding | None:
    for one in (one for one in case.meetings if one["activation"] and one["takes"] in ("values", "probabilities")):
        name, least, sums = one["activation"], one["out_of_reach"], one["target_sums"]
        change = in_code("the last activation", name, "none")
        is_sure = least > _OUT_OF_REACH and len(case.meetings) == 1
        if one["reach"][0] == one["reach"][1] and "softmax" in name:
            text = f"The network ends in a {name} over a single output, which stays {_span(*one['reach'])}."
            advice = f"Replace that {name} with a sigmoid for two classes, or with nothing for a regression."
            return proved("output_range", text, advice, change)
        if one["takes"] == "values" and (is_sure or (case.fits_badly and least > min(case.error / 3, _OUT_OF_REACH))):
            return proved(
                "output_range",
                f"The last {name} keeps the output {_span(*one['reach'])}, but the targets lie "
                f"{_span(*one['target_range'])}. No weights can bring the error under {percent(least)}.",
                f"Remove that {name}, or rescale the targets into its range.",
                change,
            )
        if name == "softmax" and one["normalised"] == 1 and sums and max(abs(end - 1) for end in sums) > POOR:
            text = f"The last softmax makes each row of outputs sum to 1, but the targets' sums lie {_span(*sums)}."
            return proved("output_range", text, "Replace that softmax with a sigmoid, or with nothing.", change)
    return None


def double_activation(case: Case) -> Finding | None:
    for one in case.meetings:
        (low, high), name = one["reach"], one["activation"]
        is_probability = low >= 0 and high <= 1 and name in ("softmax", "sigmoid")
        if one["takes"] == "logarithms" and is_probability:
            text = f"{_function(one)} takes the logarithms of probabilities, but is given a {name}'s probabilities."
            advice = f"Replace that {name} with log_softmax."
            return proved("double_activation", text, advice, in_code("the last activation", name, "log_softmax"))
        is_tight = name != "log_softmax" and (high - low <= _NARROW or (low >= -1 and high == math.inf))
        if one["takes"] == "logits" and (is_probability or (is_tight and case.does_badly)):
            return proved(
                "double_activation",
                f"A {name} keeps the logits {_span(low, high)}, and then they are turned into probabilities for "
                f"{_function(one)}.",
                f"Remove that {name}, and give the last layer's output as it is.",
                in_code("the last activation", name, "none"),
            )
    return None


def wrong_loss(case: Case) -> Finding | None:
    def found(text: str, present: str, advised: str) -> Finding:
        return proved("wrong_loss", text, f"Use {advised}.", in_code("the loss", present, advised))

    binary = "binary_cross_entropy_with_logits"
    if "loss" in case.start and (name := case.start["loss"]["swapped"]):
        text = f"{name} is given the target first and the prediction second."
        return found(text, f"{name}(target, prediction)", f"{name}(prediction, target)")
    for one in case.meetings:
        name, shape, sums = one["function"], one["shape"], one["target_sums"]
        if name in ("cross_entropy", "nll_loss") and (shape[1:2] == (1,) or (len(shape) == 1 and not one["labels"])):
            how = "is zero whatever they are" if len(shape) > 1 else "takes the batch's rows for the classes"
            text = f"{name} is given outputs of shape {shape}, one for each example, and so {how}."
            return found(text, name, f"{binary} for two classes, or mse_loss for a regression")
        if name == "cross_entropy" and sums and max(abs(end - 1) for end in sums) > POOR and case.does_badly:
            text = f"cross_entropy picks one class for each example, but the targets' sums lie {_span(*sums)}."
            return found(text, name, f"{binary} for several labels, or mse_loss for a regression")
        if one["takes"] == "logarithms" and one["normalised"] is None and one["reach"][1] > 1:
            text = f"{name} takes the logarithms of probabilities, but is given raw scores, so it can fall without end."
            return found(text, name, "log_softmax before it")
    return None


def singular_loss(case: Case) -> Finding | None:
    """A loss that is undefined, or whose gradient is, on finite data."""
    if not case.flows or "flow" not in case.start or case.start.get("data", {}).get("not_finite"):
        return None
    flow, singular = case.flows[0], case.start["loss"]["singular"] if "loss" in case.start else None
    if singular and case.has_diverged:
        text = (
            f"Training reached NaN or infinity by step {case.record.divergences()[0]:,}, and the loss takes the "
            f"{singular} with no guard, which is infinite as soon as the network is sure of one answer."
        )
        advice = "Compute it from the logits, with log_softmax or logsigmoid, or add a small constant inside it."
        found, loss = proved("singular_loss", text, advice, in_code(f"the {singular}")), case.loss
        return suspected(found, "unstable", unless=loss and loss.values[-1] < loss.start / 2)
    if not math.isfinite(flow["loss"]):
        text = "The loss is NaN or infinite before the first step, although the data is finite."
        advice = f"{_GUARD} Check too that no term is the mean of an empty selection."
        return proved("singular_loss", text, advice, in_code("the loss"))
    if operation := flow["not_finite"]:
        text = f"The loss is finite before the first step, but the gradient of its {operation} is not."
        advice = f"Add a small constant to what that {operation} is given."
        return proved("singular_loss", text, advice, in_code(operation))
    return None


def sudden_nan(case: Case) -> Finding | None:
    """Too high a rate shows as a rise first. A loss that only ever fell has more likely met a singular point."""
    loss, rate = case.loss, case.rate["value"]
    if not case.has_diverged or loss is None or len(loss.steps) < _SETTLED or not case.settings.get("adapts"):
        return None
    if loss.peak > loss.start + abs(loss.start) or loss.values[-1] >= loss.start or (rate or 0) > _SAFE_RATE:
        return None
    text = (
        f"The loss probably has a singular point: it fell from {number(loss.start)} to {number(loss.values[-1])} at a "
        f"moderate rate, and by step {case.record.divergences()[0]:,} the network's values were NaN or infinite."
    )
    return suspected(proved("singular_loss", text, _GUARD, in_code("the loss")), "unstable", "bad_inputs")


def classes_as_values(case: Case) -> Finding | None:
    for one in case.meetings if case.is_stuck else ():
        (low, high), levels = one["target_range"], one["levels"] or 0
        are_numbers = 2 < levels <= _MOST_CLASSES and low in (0, 1) and high - low == levels - 1
        if one["takes"] == "values" and are_numbers and math.prod(one["shape"][1:]) == 1:
            text = f"The targets are probably {levels} classes, but {_function(one)} takes their numbers for amounts."
            advice = f"Give the network {levels} outputs, and use cross_entropy."
            change = in_code("the loss", _function(one), "cross_entropy")
            return suspected(proved("wrong_loss", text, advice, change), "too_small", "still_learning")
    return None
