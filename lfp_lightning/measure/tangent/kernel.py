"""The empirical tangent kernel of any module."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import Forward
from lfp_lightning.core.devices import float64_device, has_float64
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.snapshot import Snapshot
from lfp_lightning.core.untouched import untouched
from lfp_lightning.measure.gram import gram
from lfp_lightning.measure.tangent.factors import Layer, collect_factors, factorising_layers

_MAX_JACOBIAN_ENTRIES = 2**25
_MAX_VMAP_ENTRIES = 2**22
_FEW_POINTS = 32  # for which the factors at every position of a sequence or an image fit in memory

_Parameters = dict[str, nn.Parameter]


def tangent_kernel(
    model: nn.Module,
    x: Tensor,
    x2: Tensor | None = None,
    *,
    forward: Forward | None = None,
    per_output: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``K(x, x′) = ∇f(x)·∇f(x′)`` over the parameters that require gradients, in eval mode.

    A linear layer's share is ``(δ·δ′)(a·a′ + 1)``, from its inputs a and back-propagated derivatives δ, which needs no
    Jacobian. The other parameters' Jacobian is built in slices of at most 2²⁵ entries, so memory does not grow with the
    size of the model.

    Args:
        model: Any module whose rows do not affect each other in eval mode. It is left as it was.
        x: ``n`` inputs.
        x2: ``m`` inputs; by default ``x``.
        forward: ``(model, x) -> output``, where that is not ``model(x)``.
        per_output: Return the whole kernel, ``(n, outputs, m, outputs)``, and not its mean over equal outputs.
        dtype: The precision of the sums; by default the parameters', and at least float32. With float64, a float32
            model's small eigenvalues are resolved too; on a device that has none, the kernel is then on the CPU.

    Returns:
        A tensor of shape ``(n, m)``, or as ``per_output`` says.

    Example:
        >>> tangent_kernel(nn.Linear(1, 1), torch.tensor([[1.0], [2.0]])).tolist()
        [[2.0, 3.0], [3.0, 5.0]]
    """
    network = _Flattened(model, forward)
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if not parameters:
        raise NotApplicableError("The model has no parameter that requires gradients, so it has no tangent kernel.")
    dtype = dtype or torch.promote_types(next(iter(parameters.values())).dtype.to_real(), torch.float32)
    with torch.inference_mode(False), torch.enable_grad(), differentiable(model), untouched(model) as snapshot:
        points = torch.cat([x] if x2 is None else [x, x2]).detach()
        layers, outputs = factorising_layers(
            network, points[:3], positions=len(points) <= _FEW_POINTS and not per_output
        )
        device = float64_device(points.device) if dtype == torch.float64 else points.device
        kernel = _Gram(len(x), None if x2 is None else len(x2), outputs, per_output, dtype, device)
        dtype = dtype if has_float64(points.device) else torch.float32
        factors = collect_factors(network, layers, points)
        for layer, (taken, given) in factors.items():
            kernel.add_layer(layer, taken, given)
        done = {id(parameter) for layer in factors for parameter in layer.parameters()}
        rest = {name: parameter for name, parameter in parameters.items() if id(parameter) not in done}
        for selected in [range(outputs)] if per_output else [range(k, k + 1) for k in range(outputs)]:
            for columns in _column_groups(rest, max(1, _MAX_JACOBIAN_ENTRIES // (len(points) * len(selected)))):
                kernel.add_jacobian(_jacobian(network, snapshot, rest, columns, points, selected, dtype))
    return kernel.result()


class _Flattened(nn.Module):
    """The model behind its user's ``forward``, with outputs of shape ``(n, outputs)``."""

    def __init__(self, model: nn.Module, forward: Forward | None) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(x) if self._forward is None else self._forward(self.model, x)
        if not torch.is_tensor(output):
            raise NotApplicableError(f"The model returns a {type(output).__name__}. Pass forward=(model, x) -> tensor.")
        return output.reshape(len(x), -1)


class _Gram:
    """The running sum of inner products between the first ``n`` points and the last ``m``."""

    def __init__(
        self, n: int, m: int | None, outputs: int, per_output: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._n, self._start = n, 0 if m is None else n
        self._outputs, self._per_output = outputs, per_output
        copies = outputs if per_output else 1
        self._sum = torch.zeros(n, copies, m or n, copies, dtype=dtype, device=device)

    def _products(self, features: Tensor) -> Tensor:
        """The inner products ``(n, copies, m, copies)`` of ``features`` ``(points, copies, size)``."""
        features = features.to(self._sum.device).to(self._sum.dtype)
        left, right = features[: self._n], features[self._start :]
        rows, shape = left.flatten(0, 1), (*left.shape[:2], *right.shape[:2])
        return (rows @ right.flatten(0, 1).T if self._start else gram(rows)).view(shape)

    def add_jacobian(self, jacobian: Tensor) -> None:
        self._sum += self._products(jacobian)

    def add_layer(self, layer: Layer, taken: Tensor, given: Tensor) -> None:
        """Add one layer's part of the kernel, from its factors as ``collect_factors`` gives them."""
        (positions, size), bias = taken.shape[1:], layer.bias is not None and layer.bias.requires_grad
        if positions > 1 and positions**2 * (size + given.shape[3]) >= size * given.shape[3]:
            for delta in given:  # With many positions, each point's gradient is smaller than their products.
                parts = [(delta.mT @ taken).flatten(1)] * layer.weight.requires_grad + [delta.sum(1)] * bias
                self.add_jacobian(torch.cat(parts, 1)[:, None])
            return
        scale = self._products(taken).add_(float(bias)) if layer.weight.requires_grad else self._sum.new_ones(())
        if positions > 1:
            self._sum += (self._products(given.permute(1, 2, 0, 3).flatten(2)) * scale).sum((1, 3), keepdim=True)
        else:
            by_point = given[:, :, 0].transpose(0, 1)
            self._sum.addcmul_(self._products(by_point if self._per_output else by_point.flatten(1)[:, None]), scale)

    def result(self) -> Tensor:
        return self._sum if self._per_output else self._sum[:, 0, :, 0] / self._outputs


def _column_groups(parameters: _Parameters, size: int) -> Iterator[dict[str, slice]]:
    """The flattened parameters, cut into groups of ``size`` entries."""
    edges = [0, *accumulate(parameter.numel() for parameter in parameters.values())]
    for first in range(0, edges[-1], size):
        parts = (slice(max(first, a) - a, min(first + size, b) - a) for a, b in pairwise(edges))
        yield {name: part for name, part in zip(parameters, parts, strict=True) if part.start < part.stop}


def _jacobian(
    network: nn.Module,
    snapshot: Snapshot,
    parameters: _Parameters,
    columns: dict[str, slice],
    x: Tensor,
    outputs: range,
    dtype: torch.dtype,
) -> Tensor:
    """The selected columns of the selected outputs' Jacobian, ``(points, outputs, columns)``."""
    chosen = {name: parameters[name] for name in columns}

    def one_output(values: dict[str, Tensor], point: Tensor, index: int) -> Tensor:
        # Not functional_call, which leaves its own tensors in a module that has two names.
        snapshot.substitute({id(chosen[name]): value for name, value in values.items()})
        try:
            return network(point[None])[0, index]
        finally:
            snapshot.substitute({id(parameter): parameter for parameter in chosen.values()})

    def vectorised(rows: Tensor, index: int) -> list[Tensor]:
        detached = {name: parameter.detach() for name, parameter in chosen.items()}
        with torch.no_grad():  # torch.func.grad still differentiates, but no graph is kept for the other parameters
            return list(torch.vmap(torch.func.grad(one_output), (None, 0, None))(detached, rows, index).values())

    def looped(rows: Tensor, index: int) -> list[Tensor]:
        wanted = list(chosen.values())
        each = [torch.autograd.grad(network(row[None])[0, index], wanted, materialize_grads=True) for row in rows]
        return [torch.stack([one.to_dense() for one in gradients]) for gradients in zip(*each, strict=True)]

    # Recurrent layers cache their weights, and would keep vmap's temporary ones.
    gradients_of = looped if any(isinstance(module, nn.RNNBase) for module in network.modules()) else vectorised
    width = sum((part.stop - part.start) * (1 + chosen[name].is_complex()) for name, part in columns.items())
    jacobian = torch.empty(len(x), len(outputs), width, dtype=dtype, device=x.device)
    chunk = max(1, min(64, _MAX_VMAP_ENTRIES // sum(parameter.numel() for parameter in chosen.values())))
    for number, rows in enumerate(x.split(chunk)):
        for position, index in enumerate(outputs):
            try:
                gradients = gradients_of(rows, index)
            except RuntimeError:  # vmap refuses control flow that depends on the data, and custom autograd functions
                gradients_of = looped
                gradients = looped(rows, index)
            parts = [g.reshape(len(rows), -1)[:, part] for g, part in zip(gradients, columns.values(), strict=True)]
            # Both parts of a complex weight are weights.
            parts = [torch.view_as_real(p.resolve_conj()).flatten(1) if p.is_complex() else p for p in parts]
            jacobian[number * chunk : (number + 1) * chunk, position] = torch.cat(parts, dim=1).detach()
    return jacobian
