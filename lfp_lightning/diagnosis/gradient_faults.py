"""Why the gradient does not reach the weights, or does not move them. Each cause gives its finding, or None."""

from lfp_lightning.diagnosis.case import POOR, SOONEST_STUCK, Case
from lfp_lightning.diagnosis.verdict import either, in_code, proved, suspected
from lfp_lightning.examination import Weights
from lfp_lightning.finding import Finding
from lfp_lightning.wording import number, percent

_MOST, _ALL = 0.5, 0.97  # of the weights, or of a layer's units
_BRISK = 0.3  # the loss's fall over the second half of the run
_FADED = 1e-3  # the first layer's gradient over the last one's
LEAST_RATE = 1e-7  # below which an update is lost in the rounding of a weight


def _named(weights: Weights) -> str:
    if weights["share"] == 1:
        return "any of the weights"
    names = [name for name in weights["names"] if name]
    return f"{percent(weights['share'])} of the weight tensors" + (f", such as {either(names, 'and')}" if names else "")


def cut_graph(case: Case) -> Finding | None:
    if not case.flows:
        return None
    flow, loss = case.flows[0], case.start.get("loss")
    if flow["drops_graph"]:
        text = "The loss holds a derivative that was taken without create_graph, so it gives the weights no gradient."
        advice = "Pass create_graph=True to each torch.autograd.grad in the loss."
        return proved("no_gradient", text, advice, in_code("create_graph", "False", "True"))
    if loss and loss["detached"] > 0.01 and case.does_badly:
        text = f"{percent(loss['detached'])} of the loss is made of detached outputs, and gives no gradient."
    elif all(one["unreached"]["share"] == 1 for one in case.flows) or (
        case.fits_badly and case.error > POOR and all(one["unreached"]["share"] > 0.3 for one in case.flows)
    ):
        text = f"The loss's graph does not reach {_named(flow['unreached'])}, so they get no gradient."
    else:
        return None
    advice = "Remove the detach(), .data, torch.tensor(), argmax or no_grad that lies between them and the loss."
    return proved("no_gradient", text, advice, in_code("the operation that cuts the graph"))


def flat_derivative(case: Case) -> Finding | None:
    if not case.flows:
        return None
    kinked = [one["activation"] for one in case.flows[0]["units"] if one["activation"].endswith("relu")]
    inert = [set(part["loss"]["inert"]) for part in (case.start, case.end) if "loss" in part]
    terms = sorted(set.intersection(*inert)) if inert else []
    if kinked and all(flow["flat_derivative"] for flow in case.flows):
        which = f'so the term "{terms[0]}" has no gradient' if terms else "so the loss cannot shape it"
        text = f"The step takes a second derivative of a {kinked[0]} network. That is zero everywhere, {which}."
        advice = f"Replace {kinked[0]} with a smooth activation, such as tanh."
        return proved("no_gradient", text, advice, in_code("the activation", kinked[0], "tanh"))
    if terms and case.does_badly:
        text = f'The term "{terms[0]}" is not met, and gives no weight a gradient.'
        return proved("no_gradient", text, "Compute it by smooth operations on the output.", in_code(terms[0]))
    return None


def free_constant(case: Case) -> Finding | None:
    """An equation of derivatives alone gives the last bias no gradient. Any condition on the values would."""
    terms = case.record.context.get("terms", ())
    if not case.differentiates or len(terms) != 1 or not case.flows or not (flow := case.flows[-1])["layers"]:
        return None
    bias = flow["layers"][-1].removesuffix("weight") + "bias"
    if bias not in (*flow["unreached"]["names"], *flow["flat"]["names"]):
        return None
    text = (
        f"The loss probably lacks its boundary or initial conditions: it has one term, which {bias} does not change, "
        "so the output plus any constant does as well."
    )
    return suspected(proved("wrong_loss", text, "Add a term for each condition.", in_code("the loss")))


def left_out(case: Case) -> Finding | None:
    share = min((flow["left_out"]["share"] for flow in case.flows), default=0)
    if share < 1 and not (share > 0.2 and case.fits_badly):
        return None
    weights = case.flows[-1]["left_out"]
    advice = "Build the optimizer from the parameters of the whole finished network."
    if "" in weights["names"]:
        advice = "Some layers are not registered in the module: keep them in an nn.ModuleList, not in a plain list."
    text = f"The optimizer does not hold {_named(weights)}, although the loss depends on them."
    found = proved("no_gradient", text, advice, in_code("the optimizer's parameters"))
    return suspected(
        found, "too_small", "still_learning", unless=share == 1 or "" in weights["names"] or case.error > POOR
    )


def zero_gradient(case: Case) -> Finding | None:
    """At the start alone that may be meant, as behind a last layer of zeros."""
    if len(case.flows) < 2 or not case.fits_badly or min(flow["flat"]["share"] for flow in case.flows) <= _MOST:
        return None
    if any(layer["is_constant"] for layer in case.settings.get("layers", ())[:-1]):
        return None
    text = f"The gradient is exactly zero, at the start and at the end, for {_named(case.flows[-1]['flat'])}."
    text = text.replace("for any of", "for all")
    advice = "Remove the rounding, threshold, clamp or dead activation that lies between them and the loss."
    return proved("no_gradient", text, advice, in_code("the operation with no slope"))


def no_update(case: Case) -> Finding | None:
    if "unmoved" not in case.end or case.end["unmoved"]["share"] < 1 or not case.flows:
        return None
    flow, rate = case.flows[-1], case.rate["value"]
    if 1 in (flow[key]["share"] for key in ("unreached", "flat", "left_out")) or (
        ("rate" in case.settings or rate is not None) and (rate or 0) < LEAST_RATE
    ):
        return None
    text = f"No weight has changed in {case.step:,} steps, although the loss has a gradient."
    advice = "Call zero_grad(), backward() and the optimizer's step(), in that order, in every step."
    return proved("no_update", text, advice, in_code("the training step"))


def stale_gradients(case: Case) -> Finding | None:
    if not (count := case.start.get("carried_over")):
        return None
    text = (
        f"The gradients are not cleared: after each of the {count} updates that were checked, the next backward pass "
        "added to the old gradient."
    )
    return proved("stale_gradients", text, "Call zero_grad() before each backward().", in_code("zero_grad()"))


def idle_units(case: Case) -> Finding | None:
    if not case.flows or not case.fits_badly or case.error < POOR:
        return None
    worst = max(case.flows[-1]["units"], key=lambda units: units["idle"], default=None)
    if worst is None or worst["idle"] < 0.9:
        return None
    name, is_dead = worst["activation"], worst["activation"] == "relu"
    state = "units are dead: no input turns them on" if is_dead else "values are saturated"
    text = f"Little gradient passes the {name} after {worst['layer']}: {percent(worst['idle'])} of its {state}."
    advised = "leaky_relu" if is_dead else "relu"
    advice = f"Replace that {name} with {advised}, or start {worst['layer']} with smaller weights."
    found = proved("no_gradient", text, advice, in_code("the activation", name, advised))
    return suspected(found, "unstable", "unscaled", "bad_initialisation", unless=is_dead and worst["idle"] > _ALL)


def fading_gradient(case: Case) -> Finding | None:
    if not case.flows or not case.fits_badly or case.error < POOR or not 0 < (flow := case.flows[0])["fading"] < _FADED:
        return None
    if case.step < SOONEST_STUCK:
        return None  # An optimizer may make up for a small gradient, and so short a run does not show whether it has.
    if any(units["activation"] == "sin" for units in flow["units"][:1]):
        return None  # That layer's gradient goes with its frequency scale, however shallow the network.
    first, *_, last = flow["layers"]
    text = (
        f"The gradient fades through the {len(flow['layers'])} layers: at the start that of {first} is "
        f"{number(1 / flow['fading'], 2)} times smaller than that of {last}."
    )
    advice = "Use fewer layers, or add skip connections or normalisation, or start from He's weights with relu."
    found = proved("no_gradient", text, advice, in_code("the network's depth"))
    return suspected(found, "bad_initialisation", "rate_too_low")


def frozen(case: Case) -> Finding | None:
    if not case.flows or case.flows[-1]["frozen"]["share"] < _MOST or not case.is_stuck:
        return None
    if case.loss and case.loss.fall > _BRISK:
        return None
    text = f"No gradient goes to {_named(case.flows[-1]['frozen'])}, which are frozen, and the rest learn little."
    found = proved("no_gradient", text, "Unfreeze more layers.", in_code("requires_grad", "False", "True"))
    return suspected(found, "too_small", "rate_too_low")
