"""The top exponent by QR through plain dense layers: the commonest deep case, in the fewest operations per layer."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.measure.jacobians.chain import Dense, LayerChain, as_dense
from lfp_lightning.measure.jacobians.growth import Growth
from lfp_lightning.measure.jacobians.jacobian import output_and_slope

_RENORMALISE_EVERY = 25
_SHORTEST, _LONGEST = 1e-15, 1e15


def dense_top_growth(chain: LayerChain, block: Tensor, dtype: torch.dtype) -> Growth | None:
    """What :func:`qr_growth` gives for one vector per input, or None if the chain needs its care.

    That is so for any layer that is not dense, and for any state or tangent that dies or nears the limits of ``dtype``.
    """
    layers = [dense for layer in chain.layers if (dense := as_dense(layer))]
    widths = [chain.start.shape[-1], *(layer.weight.shape[0] for layer in layers)]
    sizes_fit = chain.start.ndim == 2 and [layer.weight.shape[1] for layer in layers] == widths[:-1]
    if len(layers) < len(chain.layers) or not sizes_fit:
        return None
    state, tangent = chain.start.to(dtype), F.normalize(block[:, 0]).to(dtype).to(chain.start.device)
    tensors = [state, *(tensor for layer in layers for tensor in (layer.weight, layer.bias) if tensor is not None)]
    # With plain tensors none of the user's code runs, so a write guard would only slow each operation.
    plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
    with unrecorded() if plain else nullcontext():
        return _follow(layers, state, tangent)


def _follow(layers: list[Dense], state: Tensor, tangent: Tensor) -> Growth | None:
    dtype, by_layer = state.dtype, []
    for first in range(0, len(layers), _RENORMALISE_EVERY):
        norms = []
        for layer in layers[first : first + _RENORMALISE_EVERY]:
            weight, bias = layer.parameters_in(dtype)
            state, slope = output_and_slope(layer.activation, F.linear(state, weight, bias))
            tangent = F.linear(tangent, weight).mul_(slope)
            norms.append(torch.linalg.vector_norm(tangent, dim=1))
        lengths = torch.stack([*norms, torch.linalg.vector_norm(state, dim=1)])
        if not (lengths.min() > _SHORTEST and lengths.max() < _LONGEST):
            return None
        tangent /= norms[-1][:, None]
        logs = in_float64(lengths[:-1]).log()
        by_layer.append(logs.diff(dim=0, prepend=torch.zeros_like(logs[:1])))
    growth = torch.cat(by_layer).T
    return Growth(growth.sum(1, keepdim=True), growth, torch.ones_like(growth[:, 0], dtype=torch.bool))
