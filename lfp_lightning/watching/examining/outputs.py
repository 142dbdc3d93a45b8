"""What kind of function a trained network is: whether it is linear, what it can give, and what it sees."""

import torch
from torch import Tensor, nn

from lfp_lightning.examination import Span
from lfp_lightning.observing.network_call import NetworkCall
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.term import Term

_POINTS, _MOST_ROWS, _MOST_OUTPUTS = 8, 256, 1 << 14
_ROUNDING = 1e-4  # of the largest singular value, or of a change of the output


def _some_rows(observation: Observation, sets: int) -> tuple[NetworkCall, tuple[Tensor, ...]] | None:
    """The network's call and that many sets of its inputs, if it is a function of rows of numbers."""
    call = observation.call
    if call is None or call.whole_only or not call.x.is_floating_point() or len(call.per_row) > 1:
        return None
    count = min(_POINTS, observation.rows_per_call or _POINTS, len(call.x) // sets)
    return (call, call.x[:: len(call.x) // (sets * count)][: sets * count].split(count)) if count else None


def is_affine(model: nn.Module, observation: Observation, last: str) -> bool | None:
    """Whether the layer with the weight ``last`` gives a straight line of outputs for a straight line of inputs."""
    if (found := _some_rows(observation, 2)) is None:
        return None
    (call, (one, other)), outputs = found, list[Tensor]()
    layer = model.get_submodule(last.rpartition(".")[0])
    with observation.row_by_row(model), layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
        for x in (one, other, (2 * one + other) / 3):
            call.bound(x)(model, x.clone())
    if len(outputs) != 3 or not all(map(torch.is_tensor, outputs)):
        return None
    bend = (outputs[2] - (2 * outputs[0] + outputs[1]) / 3).norm()
    return bool(bend < _ROUNDING * (outputs[0] - outputs[1]).norm())


def unseen_inputs(model: nn.Module, observation: Observation) -> tuple[int, int] | None:
    """How many of an example's values have no effect at all on the output, and of how many."""
    if (found := _some_rows(observation, 1)) is None:
        return None
    call, (rows,) = found
    with observation.row_by_row(model), torch.enable_grad():
        x = rows.clone().requires_grad_()
        output = call.bound(rows)(model, x.clone())
        if not isinstance(output, Tensor) or not output.requires_grad or output.is_complex():
            return None
        # Random signs, since outputs that are a distribution always have the same sum.
        (slope,) = torch.autograd.grad(output, x, torch.randn_like(output), allow_unused=True)
    return None if slope is None else (int((slope == 0).all(0).sum()), x[0].numel())


def span(term: Term) -> Span | None:
    """The span of a regression's predictions, if they keep to fewer directions than their number and size allow."""
    if term.class_axis is not None or term.mask is not None or not 2 < term.prediction[0].numel() <= _MOST_OUTPUTS:
        return None
    few = term.map(lambda tensor: tensor[:: -(-len(tensor) // _MOST_ROWS)])
    made, wanted = (torch.linalg.svdvals(one.flatten(1) - one.flatten(1).mean(0)) for one in few.values())
    rank = int((made > _ROUNDING * made[0]).sum())
    if not 0 < rank < len(made) - 1 or not (total := (few.target.double() - few.target.double().mean()).norm()):
        return None
    return Span(rank=rank, floor=float(wanted[rank:].norm()) / float(total))
