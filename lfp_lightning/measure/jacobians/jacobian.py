"""Products with the Jacobian of each layer along a chain's trajectory, without forming any Jacobian.

A block of vectors has shape ``(n, p, size)``: for each of n inputs, p flattened vectors.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.devices import has_float64, in_float64
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.measure.jacobians.chain import Dense, Layer, LayerChain, apply_layer, as_dense
from lfp_lightning.measure.jacobians.precision import Precision

# Below this many numbers in a state, a loop over the vectors would spend its time in Python.
_VECTORISE_BELOW = 2**15
_SATURATED = 1e-3
# States are kept within 2^±range, where squares and small factors are still far from under- and overflow.
_RANGE = {torch.float32: 40, torch.float64: 200}


class DenseJacobian:
    """The Jacobian of a :class:`Dense` layer, J = diag(σ′(W h + b)) W."""

    def __init__(self, layer: Dense, state: Tensor) -> None:
        if state.shape[1] != layer.weight.shape[1]:
            raise UsageError(
                f"A layer with {layer.weight.shape[1]} inputs was given {state.shape[1]}. Each layer must take the "
                "output of the one before it, and the first must take the inputs."
            )
        self._weight, bias = layer.parameters_in(state.dtype)
        self.output, slope = _output_and_slope(layer.activation, F.linear(state, self._weight, bias))
        self._slope = slope[:, None]

    def push(self, block: Tensor) -> Tensor:
        return (block.to(self._weight.dtype) @ self._weight.T).mul_(self._slope)

    def pull(self, block: Tensor) -> Tensor:
        return (block.to(self._weight.dtype) * self._slope) @ self._weight

    def grading(self) -> Tensor | float:
        """The smallest non-zero slope over the largest: how far the slopes alone can shrink a direction."""
        slope = self._slope.abs()
        return (slope.where(slope > 0, torch.inf).amin(2) / slope.amax(2)).clamp(max=1)


class AutogradJacobian:
    """Any layer's Jacobian. J v is the derivative of Jᵀu by u, which needs no forward-mode rules and one evaluation."""

    def __init__(self, layer: Layer, state: Tensor) -> None:
        self._input = state.detach().requires_grad_()
        with torch.enable_grad():
            self._output = apply_layer(layer, self._input)
        self.output = self._output.detach()

    def push(self, block: Tensor) -> Tensor:
        pulled, cotangent = self._transposed
        if not pulled.requires_grad:  # A piecewise constant layer, such as a rounding.
            return block.new_zeros(*block.shape[:2], self.output[0].numel())
        return _products(pulled, cotangent, block)

    def pull(self, block: Tensor) -> Tensor:
        return _products(self._output, self._input, block)

    def grading(self) -> Tensor | float:
        return 1.0

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        cotangent = torch.zeros_like(self._output, requires_grad=True)
        with torch.enable_grad():
            return _gradient(self._output, self._input, cotangent, create_graph=True), cotangent


class HostJacobian:
    """A Jacobian on a device with no float64, for blocks that are kept and orthonormalised on the CPU."""

    def __init__(self, inner: DenseJacobian | AutogradJacobian) -> None:
        self._inner, self.output = inner, inner.output

    def push(self, block: Tensor) -> Tensor:
        return self._inner.push(block.to(self.output.dtype).to(self.output.device)).cpu()

    def pull(self, block: Tensor) -> Tensor:
        return self._inner.pull(block.to(self.output.dtype).to(self.output.device)).cpu()

    def grading(self) -> Tensor | float:
        grading = self._inner.grading()
        return grading.cpu() if isinstance(grading, Tensor) else grading


Jacobian = DenseJacobian | AutogradJacobian | HostJacobian


def jacobians(chain: LayerChain, dtype: torch.dtype) -> Iterator[Jacobian]:
    """Each layer's Jacobian at the state that reaches it, computed in ``dtype``, one at a time.

    Through thousands of ReLU layers the state under- or overflows, and would then pass for dead. So while the layers
    are homogeneous, f(2h) = 2f(h), and the Jacobian ignores the state's scale, that scale is kept aside as an exponent.
    """
    state = chain.start.detach().to(dtype)
    set_aside, moderate = None, _is_moderate(state)
    for name, layer in zip(chain.names, chain.layers, strict=True):
        dense = as_dense(layer) if state.ndim == 2 else None
        function = dense or (partial(_in_precision, layer, dtype) if chain.castable else layer)
        if dtype in _RANGE and (set_aside is not None or not moderate):
            state, set_aside = _within_range(state, set_aside, function)
        jacobian = DenseJacobian(dense, state) if dense else AutogradJacobian(function, state)
        state = jacobian.output
        moderate = _is_moderate(state)
        if not (moderate or state.isfinite().all()):
            raise FloatingPointError(
                f"The output of layer {name} is not finite: the weights or inputs hold NaN, or the network overflows."
            )
        yield jacobian if has_float64(state.device) else HostJacobian(jacobian)


def _output_and_slope(activation: Callable[[Tensor], Tensor], z: Tensor) -> tuple[Tensor, Tensor]:
    """σ(z) and σ′(z), for an activation that acts on each unit alone."""
    if activation is torch.tanh:
        return _tanh_and_slope(z)
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        output = activation(z.clone())
        return output.detach(), torch.autograd.grad(output, z, torch.ones_like(output))[0]


def _tanh_and_slope(z: Tensor) -> tuple[Tensor, Tensor]:
    if z.is_cpu and z.dtype in _RANGE:
        # NumPy's tanh can be ten times as fast as torch's, which would cost more than the layer's products.
        output = np.tanh(z.numpy())
        squares = np.square(output)
        if squares.max() < 1 - _SATURATED:
            return torch.from_numpy(output), torch.from_numpy(np.subtract(1, squares, out=squares))
    # Where tanh saturates, 1 − tanh² loses its digits, and beyond |z| = 9 would pass for a dead unit.
    return z.tanh(), z.cosh().pow_(-2)


def _is_moderate(state: Tensor) -> bool:
    """A quick test that every row is finite, not zero, and well within range."""
    smallest, largest = torch.linalg.vector_norm(_rows(state), dim=1).aminmax()
    limit = 2.0 ** _RANGE.get(state.dtype, 0)
    return smallest.item() * limit > 1 and largest.item() < limit


def _in_precision(layer: Layer, dtype: torch.dtype, state: Tensor) -> object:
    with Precision(dtype):
        return layer(state)


def _within_range(state: Tensor, set_aside: Tensor | None, layer: Layer) -> tuple[Tensor, Tensor | None]:
    """The state scaled into range by powers of two, wherever the layer is homogeneous, and the powers set aside.

    The true state is ``state`` · 2^``set_aside``, row by row.
    """
    limit = _RANGE[state.dtype]
    size = _rows(state).abs().amax(1)
    exponent = torch.frexp(size).exponent
    if set_aside is None and exponent.abs().max() <= limit:
        return state, None
    before = torch.zeros_like(exponent) if set_aside is None else set_aside.where(size > 0, 0)
    after = exponent + before - (exponent + before).clamp(-limit, limit)
    kept = _scaled(state, before - after)
    once, twice = _rows(apply_layer(layer, kept)), _rows(apply_layer(layer, 2 * kept))
    after = after.where((twice - 2 * once).abs().amax(1) <= 1e-4 * twice.abs().amax(1), 0)
    return _scaled(state, before - after), after if after.any() else None


def _scaled(state: Tensor, exponent: Tensor) -> Tensor:
    scaled = in_float64(_rows(state)) * in_float64(exponent).exp2()[:, None]
    return scaled.to(state.dtype).to(state.device).view(state.shape)


def _rows(state: Tensor) -> Tensor:
    return state.reshape(len(state), -1)


def _products(output: Tensor, source: Tensor, block: Tensor) -> Tensor:
    """vᵀ ∂output/∂source for each vector v of the block."""
    vectors = block.to(output.dtype).transpose(0, 1).reshape(-1, *output.shape)
    product = partial(_gradient, output, source)
    results = None
    if len(vectors) > 3 and max(output.numel(), source.numel()) < _VECTORISE_BELOW:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                results = torch.vmap(product, out_dims=1)(vectors)
            except RuntimeError:  # Some backward passes have no batching rule; a real error recurs in the loop.
                results = None
    if results is None:
        results = torch.stack([product(vector) for vector in vectors], dim=1)
    return results.reshape(*block.shape[:2], -1)


def _gradient(output: Tensor, source: Tensor, vector: Tensor, create_graph: bool = False) -> Tensor:
    options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    gradient = torch.autograd.grad(output, source, vector, **options)[0] if output.requires_grad else None
    if gradient is None:
        raise NotApplicableError(
            "A layer's output does not depend differentiably on its input, as after a cast to integers or a detour "
            "through NumPy. Pass the differentiable layers, with the inputs that they receive."
        )
    return gradient
