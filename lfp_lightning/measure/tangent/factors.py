"""A linear or convolutional layer's gradient as Σ δ aᵀ over positions, which needs no Jacobian.

Here a is what the layer takes at a position, and δ the derivative of the network's output by what it gives there.
"""

from collections import Counter
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import plain

_ROWS_PER_PASS = 512

Layer = nn.Linear | nn.Conv2d
# a as (n, positions, in), and δ as (outputs, n, positions, out).
Factors = dict[Layer, tuple[Tensor, Tensor]]


def _is_plain(layer: nn.Module) -> TypeGuard[Layer]:
    if isinstance(layer, nn.Conv2d) and (
        layer.groups > 1 or layer.padding_mode != "zeros" or layer.padding in ("same", "valid")
    ):
        return False
    own = type(layer) in (nn.Linear, nn.Conv2d) and all(
        isinstance(p, nn.Parameter | None) for p in (layer.weight, layer.bias)
    )
    return own and any(p.requires_grad and not p.is_complex() for p in layer.parameters())


def _taken(layer: Layer, x: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return x.reshape(len(x), -1, x.shape[-1])
    return F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]


def _given(layer: Layer, delta: Tensor) -> Tensor:
    return delta.reshape(len(delta), -1, delta.shape[-1]) if isinstance(layer, nn.Linear) else delta.flatten(2).mT


def _trace(network: nn.Module, layers: list[Layer], x: Tensor) -> tuple[Tensor, dict[Layer, list[Tensor]]]:
    """The output, and the input and output of each layer that was called once, with the points on its first axis."""
    calls: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def remember(layer: Layer, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls[layer] += [*(plain(argument.detach()) for argument in arguments), output]
        return torch.clone(output)  # an in-place activation must not overwrite what we differentiate by

    handles = [layer.register_forward_hook(remember, prepend=True) for layer in layers]
    try:
        output = network(x)
    finally:
        for handle in handles:
            handle.remove()
    once = {layer: call for layer, call in calls.items() if len(call) == 2 and call[1].ndim > 1}
    return output, {layer: call for layer, call in once.items() if len(call[1]) == len(x) and call[1].requires_grad}


def factorising_layers(network: nn.Module, x: Tensor, *, positions: bool) -> tuple[list[Layer], int]:
    """The layers whose factors give autograd's own gradient, and the number of outputs.

    Trying it on a few inputs ``x`` settles every way in which it can fail, such as rows that are not the points.
    Without ``positions``, layers that have several are left out.
    """
    owners = Counter(id(parameter) for _, parameter in network.named_parameters(remove_duplicate=False))
    candidates = [m for m in network.modules() if _is_plain(m) and all(owners[id(p)] == 1 for p in m.parameters())]
    output, calls = _trace(network, candidates, x)
    if not output.requires_grad:
        raise NotApplicableError(
            "The model's output carries no gradient. Remove detach() or no_grad() from its forward."
        )
    layers = [layer for layer, call in calls.items() if positions or call[1].ndim == 2]
    trained = [(layer, p) for layer in layers for p in layer.parameters() if p.requires_grad]
    if not trained:
        return [], output.shape[1]
    # Only the last point's outputs are differentiated, so the whole gradient must come from the last row.
    mix = torch.linspace(1, 2, output.shape[1]).to(output)
    wanted = [calls[layer][1] for layer, _ in trained] + [p for _, p in trained]
    gradients = [plain(part) for part in torch.autograd.grad(output[-1] @ mix, wanted, materialize_grads=True)]
    agrees = dict.fromkeys(layers, True)
    for (layer, parameter), delta, gradient in zip(trained, gradients, gradients[len(trained) :], strict=False):
        given = _given(layer, delta[-1:])[0]
        taken = given.new_ones(len(given), 1) if parameter is layer.bias else _taken(layer, calls[layer][0][-1:])[0]
        probe = torch.linspace(1, 2, taken.shape[1]).to(taken)  # Both sides are applied to one vector.
        error = (given.T @ (taken @ probe) - gradient.reshape(len(gradient), -1) @ probe).norm()
        agrees[layer] &= bool(
            error <= 8 * torch.finfo(gradient.dtype).eps * (given.abs().T @ (taken.abs() @ probe)).norm()
        )
    return [layer for layer in layers if agrees[layer]], output.shape[1]


def collect_factors(network: nn.Module, layers: list[Layer], x: Tensor) -> Factors:
    """Each layer's factors at all the points ``x``."""
    pieces: list[Factors] = []
    for rows in x.split(_ROWS_PER_PASS) if layers else ():
        output, calls = _trace(network, layers, rows)
        if not (layers := list(calls)):
            return {}
        results = [call[1] for call in calls.values()]
        deltas = [
            torch.autograd.grad(total, results, retain_graph=True, materialize_grads=True) for total in output.sum(0)
        ]
        pieces.append(
            {
                layer: (_taken(layer, calls[layer][0]), torch.stack([_given(layer, plain(d[i])) for d in deltas]))
                for i, layer in enumerate(layers)
            }
        )
    if len(pieces) == 1:
        return pieces[0]
    return {
        layer: (torch.cat([piece[layer][0] for piece in pieces]), torch.cat([piece[layer][1] for piece in pieces], 1))
        for layer in layers
    }
