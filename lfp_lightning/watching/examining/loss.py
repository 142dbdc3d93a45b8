"""How a loss compares, read from the operations of one recorded step."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.examination import LossFacts, Meeting, Takes
from lfp_lightning.observing import graph
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.parts import parts_of, shares_of, unweighted
from lfp_lightning.observing.reading import Found
from lfp_lightning.observing.tape import RESHAPES, SUMS, Tail, Value, below, on_host, rerun

_TAKES: dict[str, Takes] = {
    "mse_loss": "values",
    "l1_loss": "values",
    "smooth_l1_loss": "values",
    "huber_loss": "values",
    "cross_entropy": "logits",
    "binary_cross_entropy_with_logits": "logits",
    "binary_cross_entropy": "probabilities",
    "nll_loss": "logarithms",
    "kl_div": "logarithms",
}
_VIEWS = {*RESHAPES, "permute", "transpose", "t"}
_ELEMENTWISE = {*SUMS, *RESHAPES, "mul", "rmul", "div", "truediv", "neg", "abs", "pow", "square", "sqrt", "log"}
_ACTIVATIONS = re.compile("log_softmax|softmax|sigmoid|tanh|softplus|^relu|^elu|^gelu|^silu|^clamp|^sin$|^exp$|^abs$")
_SATURATING, _SINGULAR = {"sigmoid", "softmax"}, {"log", "log2", "log10", "log1p", "div", "truediv", "reciprocal"}
_FAR = 1e3  # a layer's output that stands for infinity
_MANY = 1 << 16  # values


def loss_facts(model: nn.Module, observation: Observation) -> LossFacts:
    """What the first batch shows of the loss, with the targets of all the batches where that has one term."""
    run, found = observation.first_replay(model)
    tail = run.tail
    facts = LossFacts(
        meetings=[],
        broadcast=None,
        swapped=None,
        singular=None,
        inert=[],
        detached=0.0,
        penalty=0.0,
        weights={},
        scales={name: _summand_size(one.source) for name, one in found.items()},
        differentiates=observation.differentiates,
        mixes_rows=_mixes_rows(observation),
    )
    if tail is None:
        return facts
    facts["broadcast"] = next(filter(None, (_broadcast(value, tail) for value in tail.values)), None)
    calls = [value for value in tail.values if value.name in _TAKES and len(value.operands) > 1]
    swapped = (one for one in calls if [each.kind for each in one.operands[:2]] == ["data", "learned"])
    facts["swapped"] = next((one.name for one in swapped if _TAKES[one.name] != "values"), None)
    pairs = list(_pairs(calls, found))
    is_masked = any(one.term.mask is not None and not one.term.mask.all() for one in found.values())
    for function, prediction, target in () if is_masked and len(found) > 1 else pairs:
        seen = [term.target if term.mask is None else term.target[term.mask] for term in observation.first_seen]
        is_main = len(pairs) == len(found) == 1 and (is_masked or _holds(seen[0], target))
        everything = torch.cat([one.flatten() for one in seen]) if is_main else target
        facts["meetings"].append(_meeting(function, prediction, target.cpu(), everything.cpu()))
    facts["singular"] = _singular(tail)
    parts = parts_of(tail)
    shares = dict(zip(parts, shares_of(tail, parts), strict=True))
    facts["penalty"] = sum(share for part, share in shares.items() if part.kind == "weights")
    facts["detached"] = _detached_share(tail, parts)
    for name, one in found.items() if len(parts) > 1 else ():
        for part in one.parts[:1]:
            size, bare = (float(on_host(value).abs().sum()) for value in (part, unweighted(part)))
            facts["weights"][name] = size / bare if bare else 1.0
            # One backward pass for each term is worth it only where derivatives can make a whole term flat.
            if size and observation.differentiates and not _has_gradient(part.tensor):
                facts["inert"].append(name)
    return facts


def _mixes_rows(observation: Observation) -> bool:
    """Whether a row's output depends on the others, unless the step turns the batch to put the sequence first."""
    call, given = observation.call, tensors_in(observation.batches[0])
    if call is None or not call.whole_only or len(tensors_in(call.arguments)) > 1:
        return False
    return bool(given) and given[0].shape[:1] == call.x.shape[:1]


def _holds(one: Tensor, other: Tensor) -> bool:
    return one.numel() == other.numel() and bool((one.flatten() == other.flatten()).all())


def _has_gradient(part: Tensor) -> bool:
    weights = list(graph.weights([part.grad_fn]))
    pulls = torch.autograd.grad(part, weights, torch.ones_like(part), True, allow_unused=True) if weights else ()
    return any(pull is not None and bool(pull.ne(0).any()) for pull in pulls)


def _pairs(calls: Sequence[Value], found: Mapping[str, Found]) -> Iterator[tuple[str, Value, Tensor]]:
    """Each loss function's name, prediction and target, and likewise for the differences that are written by hand."""
    for call in calls:
        if (prediction := call.operands[0]).kind == "learned" and call.operands[1].kind == "data":
            yield call.name, prediction, plain(call.operands[1].tensor).detach()
    for one in found.values():
        term, is_plain = one.term, one.result not in calls and one.reads is None and one.term.mask is None
        if is_plain and term.class_axis is None and _holds(plain(one.source.tensor), term.prediction):
            yield "", one.source, term.target


def _broadcast(value: Value, tail: Tail) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shapes in an operation that pairs each row with every other, where nothing afterwards has a use for pairs."""
    if value.kind != "learned" or len(value.operands) < 2 or value.name not in (*_TAKES, *SUMS, "mul"):
        return None
    one, other = sorted(value.operands[:2], key=lambda operand: operand.kind != "learned")
    shapes = tuple(one.tensor.shape), tuple(other.tensor.shape)
    is_constant = other.kind == "data" and bool((on_host(other) == on_host(other).flatten()[:1]).all())
    if is_constant or shapes[0] == shapes[1] or _TAKES.get(value.name, "values") != "values":
        return None
    size = torch.broadcast_shapes(*shapes).numel()
    if value.name in _TAKES:
        return shapes if size > min(map(math.prod, shapes)) else None
    are_rows = shapes[0][:1] == shapes[1][:1] or (value.name in SUMS and other.kind == "data")
    if size == max(map(math.prod, shapes)) or len(shapes[0]) == len(shapes[1]) or not are_rows:
        return None
    later = [one for one in tail.above([value]) if any(each.tensor.numel() == size for each in one.operands)]
    given = (each for one in later for each in one.operands if each.tensor.numel() == size)
    is_plain = all(
        one.name in (*_ELEMENTWISE, *_TAKES) or (one.name in ("mean", "sum", "norm") and not one.tensor.ndim)
        for one in later
    )
    is_meant = _viewed(one) is _viewed(other) or any(each.name not in _ELEMENTWISE for each in given)
    return shapes if is_plain and not is_meant else None


def _viewed(value: Value) -> Value:
    """What ``value`` is only another view of."""
    while value.name in (*_VIEWS, "getitem") and value.operands[0].tensor.numel() == value.tensor.numel():
        value = value.operands[0]
    return value


def _meeting(function: str, prediction: Value, target: Tensor, everything: Tensor) -> Meeting:
    takes, inner = _TAKES.get(function, "values"), _viewed(prediction)
    normalised, is_logarithm = _normalised(on_host(prediction).float())
    # The proper last operation and its loss together take logits, which another activation may have bounded already.
    if (takes, inner.name) in (("logarithms", "log_softmax"), ("probabilities", "sigmoid")):
        takes, prediction = "logits", inner.operands[0]
    activation, (low, high) = _reach(prediction)
    known = everything[everything.isfinite()].double()
    known = known if len(known) else torch.zeros(1).double()
    spread = float(known.std(correction=0)) or float(known.abs().max())
    is_shaped = target.is_floating_point() and target.ndim > 1 and target.shape == prediction.tensor.shape
    return Meeting(
        function=function,
        takes=takes,
        shape=tuple(prediction.tensor.shape),
        activation=activation,
        reach=(low, high),
        normalised=normalised,
        is_logarithm=is_logarithm,
        target_range=(float(known.min()), float(known.max())),
        target_sums=(float(target.sum(1).min()), float(target.sum(1).max())) if is_shaped else None,
        labels=not target.is_floating_point(),
        levels=len(known[:_MANY].unique()) if (known == known.round()).all() else None,
        out_of_reach=float((known - known.clamp(low, high)).square().mean().sqrt()) / (spread or math.inf),
    )


def _normalised(values: Tensor) -> tuple[int | None, bool]:
    """The axis along which they are a distribution, if any, and whether as its logarithms."""
    is_logarithm = bool(values.max() <= 0)
    shares = values.exp() if is_logarithm else values
    for axis in (*range(1, values.ndim), 0) if values.ndim and shares.min() >= 0 else ():
        if (shares.sum(axis) - 1).abs().max() < 1e-4:
            return axis, is_logarithm
    return None, False


def _reach(prediction: Value) -> tuple[str, tuple[float, float]]:
    """The last activation and the prediction's range, found by giving the last layers' outputs extreme values."""
    path: list[Value] = []
    free: dict[Value, tuple[str, Tensor]] = {}
    waiting = [prediction]
    while waiting:
        if (value := waiting.pop()) in free or value in path:
            continue
        if value.learned_operands and all(operand.kind != "weights" for operand in value.operands):
            path.append(value)
            waiting += value.learned_operands
        else:  # An activation that works in place is known only to the graph.
            node = value.tensor.grad_fn
            free[value] = "relu" if node and node.name().startswith("Relu") else "", torch.ones_like(on_host(value))
    names = [*(value.name for value in path), *(name for name, _ in free.values())]
    activation = next((name for name in names if _ACTIVATIONS.search(name)), "")
    if not activation or any(not ones.is_floating_point() for _, ones in free.values()):
        return "", (-math.inf, math.inf)
    ordered = [value for value in below([prediction]) if value in path]

    def ends(size: float) -> Tensor:
        generator, results = torch.Generator().manual_seed(0), []
        for mean, spread in ((1, 0), (-1, 0), (0, 0), (0, 1), (0, 1))[: 5 if prediction.tensor.numel() < _MANY else 4]:
            given = {}
            for value, (name, ones) in free.items():
                noise = torch.randn(ones.shape, generator=generator, device="cpu").to(ones) if spread else ones
                extreme = size * (mean + spread * noise)
                given[value] = extreme.relu() if name else extreme
            made = rerun(ordered, given)[prediction].detach().real.float()
            results += [made.nan_to_num(math.inf, math.inf, -math.inf).min(), made.nan_to_num(-math.inf).max()]
        return torch.stack([torch.stack(results[::2]).min(), torch.stack(results[1::2]).max()])

    # A bound stays where it is when those values are several times larger.
    near, far = ends(_FAR / 4), ends(_FAR)
    is_bound = ((far - near).abs() <= 0.1 * near.abs() + 1e-6) & (far.abs() < _FAR)
    low, high = far.where(is_bound, torch.tensor([-math.inf, math.inf], device="cpu")).tolist()
    return activation if is_bound.any() else "", (low, high)


def _singular(tail: Tail) -> str | None:
    """The first logarithm or division that a saturated sigmoid or softmax would take to infinity."""
    for squashed in (one for one in tail.values if one.name in _SATURATING and one.learned_operands):
        given = squashed.learned_operands[0]
        if not any(one.name in _SINGULAR for one in tail.above([squashed])):
            continue
        signs = torch.randn(given.tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").sign()
        path = tail.above([given])
        last = max(at for at, one in enumerate(path) if one.name in _SINGULAR)
        made = rerun(path[: last + 1], {given: _FAR * signs.to(given.tensor.dtype)})
        if spoiled := next((one for one in made if one.name in _SINGULAR and not made[one].isfinite().all()), None):
            return f"{spoiled.name} of a {squashed.name}"
    return None


def _summands(value: Value) -> list[Value]:
    return [each for operand in value.operands for each in _summands(operand)] if value.name in SUMS else [value]


def _summand_size(residual: Value) -> float:
    sizes = sorted(float(on_host(one).abs().float().square().mean().sqrt()) for one in _summands(_viewed(residual)))
    return sizes[-1] if len(sizes) > 1 else 0.0


def _detached_share(tail: Tail, parts: Sequence[Value]) -> float:
    inside = set(below(parts))
    sums = [value for value in tail.values if value.name in SUMS and value not in inside]
    # A loss with one live part is that part as a whole, so its own summands are looked at too.
    summands = {each for value in (*sums, tail.loss) for each in _summands(value) if not each.tensor.ndim}
    cut = [one for one in summands if one.kind == "data" and any(each.kind == "learned" for each in below([one]))]
    return sum(float(on_host(one).abs()) for one in cut) / (float(on_host(tail.loss).abs().sum()) or math.inf)
