"""Faults in how the network is built, started or switched. Each cause gives its finding, or None."""

from lfp_lightning.diagnosis.case import POOR, SOONEST_STUCK, Case
from lfp_lightning.diagnosis.verdict import either, in_code, outcome, proved, suspected
from lfp_lightning.examination import Layer, Units
from lfp_lightning.finding import Finding
from lfp_lightning.wording import number, percent

_USUAL_GAINS = 0.35, 4.3  # over torch's own; He's is 2.4
_FADED = 0.01  # the last activation's size over the first one's, or the other way
_WRAPS = 4.0  # the size of a hidden sine's argument, beyond which it wraps round at random
HEAVY_DROPOUT = 0.5
_NARROW, _STILL_FALLING = 4, 0.3  # units, and the loss's fall over the second half of the run
_BEHIND = 1.5  # the error over that of a plain method


def _gain(layer: Layer) -> float:
    return 1.0 if layer["gain"] is None else layer["gain"]


def odd_layers(case: Case) -> list[Layer]:
    """Those that start far from the usual sizes. On coordinates, the first one's size is the frequency scale."""
    layers, terms = case.settings.get("layers", []), case.record.context.get("terms")
    has_sines = any(units["activation"] == "sin" for flow in case.flows[:1] for units in flow["units"])
    exempt = layers if has_sines else layers[:1] if terms and terms[0]["coordinates"] else []
    low, high = _USUAL_GAINS
    alike = case.end.get("alike", ())  # A head or an adapter may start at zero, and its units then part.
    sized = [one for one in layers if one not in exempt and not one["is_constant"] and not low < _gain(one) < high]
    return [one for one in layers if one in sized or one["name"] in alike]


def scrambling_layers(case: Case) -> list[Units]:
    """The hidden layers whose sines start out with arguments of many periods."""
    sines = [units for flow in case.flows[:1] for units in flow["units"] if units["activation"] == "sin"]
    return [units for units in sines if units["is_hidden"] and units["size"] > _WRAPS]


def bad_initialisation(case: Case) -> Finding | None:
    if not case.does_badly:
        return None
    advice, change = (
        "Leave those layers with torch's own initialisation.",
        in_code("the initialisation", None, "default"),
    )
    odd, trial = odd_layers(case), case.winner("initialise")
    equal = [one for one in odd if one["is_constant"]]
    if equal and (trial or case.error > POOR):
        text = f"All the units of {equal[0]['name']} start with the same weights, and they are still alike."
        text += f" {outcome(case, trial, 'Initialised anew')}" if trial else ""
        return suspected(
            proved("bad_initialisation", text, advice, change), "too_small", unless=trial or len(equal) > 1
        )
    if trial:
        worst = max(odd, key=lambda one: max(_gain(one), 1 / (_gain(one) or 1e-9)))
        text = f"{worst['name']} starts at {number(_gain(worst), 2)} times torch's own size."
        found = proved("bad_initialisation", f"{text} {outcome(case, trial, 'Initialised anew')}", advice, change)
        return suspected(found, "unstable", "rate_too_low", unless=not case.is_outdone(trial))
    sizes = [units["size"] for flow in case.flows[:1] for units in flow["units"]]
    if len(odd) > 1 and sizes and case.error > POOR and not sizes[0] / _FADED > sizes[-1] > sizes[0] * _FADED:
        text = (
            f"The layers probably start at the wrong size: {len(odd)} of them are far from torch's own, such as "
            f"{odd[0]['name']}, and the signal goes from a size of {number(sizes[0], 2)} to {number(sizes[-1], 2)}."
        )
        advice = "Scale each layer's first weights by its number of inputs, as nn.init.kaiming_normal_ does."
        return suspected(proved("bad_initialisation", text, advice, change), "no_gradient", "rate_too_low")
    if not (wrapping := scrambling_layers(case)):
        return None
    layer, size, trial = wrapping[0]["layer"], number(wrapping[0]["size"], 2), case.winner("shrink")
    text = (
        f"The hidden layers {'' if trial else 'probably '}start too large: the sine after {layer} is given values of "
        f"size {size}, and scrambles its input."
    )
    text += f" {outcome(case, trial, 'Started smaller')}" if trial else ""
    advice = f"Divide the first weights of the later layers, such as {layer}, by {size}."
    return suspected(proved("bad_initialisation", text, advice, in_code(layer)), "too_rough", "unstable", unless=trial)


def no_nonlinearity(case: Case) -> Finding | None:
    if not case.end.get("is_affine") or not case.fits_badly or not (baseline := case.plain):
        return None
    # On inputs far from zero, each unit of a sound network is always on or always off.
    if any(units["layer"] != flow["layers"][-1] for flow in case.flows for units in flow["units"]):
        return None
    if baseline["linear"] < _BEHIND * baseline["error"] or case.training_error < _BEHIND * baseline["error"]:
        return None
    return proved(
        "no_nonlinearity",
        f"The network is linear in its input, and the targets are not: nearest neighbours have an error of "
        f"{percent(baseline['error'])}, where the best linear fit has {percent(baseline['linear'])}.",
        "Put an activation, such as relu, between its layers, and add a hidden layer if it has none.",
        in_code("the activation", "none", "relu"),
    )


def dropout_in_eval(case: Case) -> Finding | None:
    if not case.flows or not (modules := case.flows[-1]["drops_in_eval"]) or not case.does_badly:
        return None
    text = f"The dropout in {modules[0] or 'the module'} acts in eval mode too, so every prediction is noisy."
    advice = "Pass training=self.training to the dropout function, or use nn.Dropout made in __init__."
    return proved("wrong_mode", text, advice, in_code("dropout's training", "True", "self.training"))


def trained_in_eval(case: Case) -> Finding | None:
    if not (layers := case.end.get("in_eval")) or not case.does_badly:
        return None
    names = either(layers[:3], "and")
    text = f"The network trains in eval mode, which turns off the dropout or batch statistics of {names}."
    found = proved("wrong_mode", text, "Call train() on it before training.", in_code("the mode", "eval", "train"))
    return suspected(found, "still_learning", "overfitting")


def too_much_dropout(case: Case) -> Finding | None:
    if not case.flows or not case.fits_badly or not (rates := case.flows[0]["dropout"]):
        return None
    name, trial = max(rates, key=rates.__getitem__), case.winner("no_dropout")
    if not trial and (case.trials("no_dropout") or rates[name] < 0.8 or case.error < POOR):
        return None
    where = f"the dropout in {name or 'the module'}"
    text = f"The fit is {'' if trial else 'probably '}held back by {where}, which drops {percent(rates[name])}."
    text += f" {outcome(case, trial, 'Without dropout')}" if trial else ""
    advised = min(0.1, rates[name] / 4)
    change = in_code(where, f"{rates[name]:g}", f"{advised:g}")
    found = proved("too_much_dropout", text, f"Lower {where} from {rates[name]:g} to {advised:g}.", change)
    return suspected(found, "too_small", "still_learning", unless=trial)


def unseen_inputs(case: Case) -> Finding | None:
    (unseen, count), baseline = case.end.get("unseen", (0, 1)), case.plain
    if not count / 2 <= unseen < count or not baseline or not _is_behind(case, baseline["error"]):
        return None
    return proved(
        "ignores_input",
        f"The output does not depend at all on {unseen:,} of an example's {count:,} values. The training error is "
        f"{percent(case.training_error)}, where a plain method that sees them all has {percent(baseline['error'])}.",
        "Check which step or slice the network reads its output from, and how far its receptive field reaches.",
        in_code("the part of the input that is used"),
    )


def _dense(case: Case) -> list[Layer]:
    """The layers whose first axis is known to count their units."""
    return [layer for layer in case.settings.get("layers", ()) if layer["gain"] is not None]


def _is_behind(case: Case, plain: float) -> bool:
    return case.fits_badly and case.training_error > _BEHIND * max(plain, case.good_enough)


def bottleneck(case: Case) -> Finding | None:
    if not (span := case.end.get("span")) or not case.fits_badly or span["floor"] < case.training_error / _BEHIND:
        return None
    rank, baseline = span["rank"], case.plain
    name = next((one["name"] for one in _dense(case) if one["outputs"] == rank), None)
    if name is None or (baseline and not _is_behind(case, baseline["error"])):
        return None
    text = (
        f"The network is too narrow: {name} has {rank} units, and all its outputs are mixtures of as many patterns. "
        f"No {rank} patterns can bring the error under {percent(span['floor'])}, and it is at "
        f"{percent(case.training_error)}."
    )
    advice = f"Widen {name} from {rank} to {4 * rank} units."
    found = proved("too_small", text, advice, in_code(name, str(rank), str(4 * rank)))
    return suspected(found, "bad_targets", unless=baseline)


def too_small(case: Case) -> Finding | None:
    baseline, hidden = case.plain, _dense(case)[:-1]
    if not baseline or not hidden or not _is_behind(case, baseline["error"]) or case.step < SOONEST_STUCK:
        return None
    narrowest = min(hidden, key=lambda layer: layer["outputs"])
    name, width = narrowest["name"], narrowest["outputs"]
    if width > _NARROW or case.training_error < POOR or (case.loss and case.loss.fall > _STILL_FALLING):
        return None
    text = (
        f"The network is probably too narrow: {name} has {width} units, and the training error is "
        f"{percent(case.training_error)} where a plain method has {percent(baseline['error'])}."
    )
    found = proved("too_small", text, f"Widen {name} from {width} to 32 units.", in_code(name, str(width), "32"))
    return suspected(found, "still_learning", "rate_too_low")
