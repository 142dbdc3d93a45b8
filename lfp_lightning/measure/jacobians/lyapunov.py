"""Lyapunov exponents through depth: how fast a network's layers shrink or stretch a small change of its input."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.core.devices import float64_device, has_float64
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.untouched import untouched
from lfp_lightning.measure.jacobians.chain import Dense, LayerChain, as_dense
from lfp_lightning.measure.jacobians.growth import qr_growth, singular_growth
from lfp_lightning.measure.jacobians.jacobian import jacobians
from lfp_lightning.measure.jacobians.layers import Network, layer_chain
from lfp_lightning.measure.jacobians.nudging import same_noise

Method = Literal["auto", "qr", "finite_depth"]
Regime = Literal["ordered", "critical", "chaotic", "dead"]

QR_FROM_DEPTH = 100
CRITICAL_BAND = 0.01
# Inputs are measured in chunks of about this many tangent entries, which then stay in the processor's cache.
_CHUNK_ENTRIES = 2**17
_MOST_ENTRIES = 1 << 18  # in the inputs of one chunk, unless one has more


@dataclass(frozen=True)
class LyapunovSpectrum:
    """The exponents of n inputs through L layers. Averages are over the surviving inputs, whose Jacobian is not zero.

    Attributes:
        method: ``"qr"`` or ``"finite_depth"``.
        per_input: Shape ``(n, k)``, in nats per layer; −∞ beyond the rank of the input's Jacobian.
        per_input_growth: Shape ``(n, L)``: the top direction's log growth in each layer; −∞ from its death on.
        converged: Shape ``(n,)``: False where the finite-depth iteration stopped early, at a lower bound.
        layer_names: One label per layer.
        notes: How the layers were chosen, where that needs saying.
    """

    method: str
    per_input: Tensor
    per_input_growth: Tensor
    converged: Tensor
    layer_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def depth(self) -> int:
        return self.per_input_growth.shape[1]

    @property
    def dead(self) -> Tensor:
        """For each input, whether no change of it reaches the last layer, ``(n,)``."""
        return self.per_input[:, 0] == -torch.inf

    @property
    def dead_fraction(self) -> float:
        return self.dead.double().mean().item()

    @property
    def death_layer(self) -> Tensor:
        """The index of the layer in which each input dies, ``(n,)``; −1 for a survivor."""
        lasted = (self.per_input_growth > -torch.inf).sum(1)
        return lasted.clamp(max=self.depth - 1).where(self.dead, -1)

    @property
    def exponents(self) -> Tensor:
        """The Lyapunov exponents as a mean over the survivors, ``(k,)``; −∞ if there is none."""
        return self._survivors(self.per_input).mean(0)

    @property
    def standard_error(self) -> Tensor:
        """The standard error of each exponent's mean over inputs, for these weights, ``(k,)``.

        It is 0 at −∞, and ∞ from a single survivor.
        """
        rows = self._survivors(self.per_input)
        error = rows.std(0) / len(rows) ** 0.5 if len(rows) > 1 else torch.full_like(rows[0], torch.inf)
        return error.where(self.exponents > -torch.inf, 0.0)

    @property
    def layer_growth(self) -> Tensor:
        """The mean log growth in each layer, ``(L,)``, which averages to the top exponent.

        With no survivor, the mean is over the inputs that are alive after each layer.
        """
        growth = self._survivors(self.per_input_growth)
        return growth.where(growth > -torch.inf, torch.nan).nanmean(0).nan_to_num(nan=-torch.inf)

    @property
    def regime(self) -> Regime:
        """The network's regime by its top exponent: ordered, critical, chaotic or dead.

        It is critical within 0.01, or two standard errors, of zero, and dead with no survivor.
        """
        top = self.exponents[0].item()
        if top == -torch.inf:
            return "dead"
        if abs(top) <= max(CRITICAL_BAND, 2 * self.standard_error[0].nan_to_num(posinf=0.0).item()):
            return "critical"
        return "ordered" if top < 0 else "chaotic"

    def _survivors(self, rows: Tensor) -> Tensor:
        return rows if self.dead.all() else rows[~self.dead]


def lyapunov_exponents(
    network: Network,
    x: Tensor,
    *,
    k: int | None = 1,
    method: Method = "auto",
    seed: int = 0,
    offset: int = 0,
) -> LyapunovSpectrum:
    """The Lyapunov exponents of a network through its L layers, λᵢ = (1/L) log σᵢ(J_L ⋯ J₁).

    Jₗ is layer l's Jacobian at the state that an input has reached. The network is measured in evaluation mode and left
    as it was, as is torch's random number generator. Its layers run in at least float32, and in float64 for k > 1,
    where a lost direction must be told from a small one.

    Args:
        network: A list of layers; a model or function, whose layers are found from its forward pass; or anything with
            a ``layer_chain`` method, such as ``DeepNarrowNet`` and :class:`Unrolled`.
        x: Inputs of shape ``(n, ...)``.
        k: How many exponents, from the top. None asks for one per dimension of the first state.
        method: ``"finite_depth"`` is the formula above. ``"qr"`` follows k random directions and re-orthonormalises
            them after each layer: it estimates the limit of infinite depth, in memory that does not grow with depth,
            and lies O(1/L) lower at the top. ``"auto"`` takes QR from 100 layers on.
        seed: Seeds the first directions.
        offset: The index of ``x[0]`` in a larger set that is measured in parts, each input keeping its directions.

    Returns:
        The exponents in nats per layer, for each input and on average, with each layer's share.

    Example:
        >>> layer = nn.Linear(2, 2, bias=False)
        >>> layer.weight.data = torch.tensor([[2.0, 0.0], [0.0, 0.25]])
        >>> spectrum = lyapunov_exponents([layer] * 10, torch.ones(3, 2), k=2)
        >>> spectrum.exponents.exp().round(decimals=6).tolist(), spectrum.regime
        ([2.0, 0.25], 'chaotic')
    """
    check_options(k, method)
    if x.ndim == 0 or not x.numel():
        raise UsageError(f"x must hold at least one input, in shape (n, ...), and has shape {tuple(x.shape)}.")
    if not x.isfinite().all():
        raise NotApplicableError("x holds NaN or infinite values. Remove those inputs.")
    if isinstance(network, list | tuple | Iterator):
        network = [as_dense(layer) or layer for layer in network]
    with measuring(network, x):
        x = x.detach().clone()  # An ordinary tensor, even if x was made in inference mode.
        chain = chain_for(network, x)
        size = chain.start[0].numel()
        k, method, notes = resolve_options(chain, k, method)
        # Functions in a list may hold data for each input, so they get all the inputs at once.
        divisible = not isinstance(network, list | tuple) or all(
            isinstance(layer, nn.Module | Dense) for layer in network
        )
        fewest = min(32 if k == 1 else 2, math.ceil(_MOST_ENTRIES / size))
        rows = max(_CHUNK_ENTRIES // (k * size), fewest) if divisible else len(x)
        parts = []
        for first in range(0, len(x), rows):
            part = chain if rows >= len(x) else chain_for(network, x[first : first + rows])
            if len(part.layers) != len(chain.layers):
                raise NotApplicableError(
                    "The model's number of layers depends on its inputs. Pass the layers to measure."
                )
            growth = _growth(part, k, method, seed, offset + first)
            parts.append([values[: min(rows, len(x) - first)] for values in growth])
    total, by_layer, converged = (torch.cat(column) for column in zip(*parts, strict=True))
    if total.isnan().any() or total.isposinf().any():
        raise FloatingPointError("A layer's derivative is not finite at one of the inputs.")
    return LyapunovSpectrum(method, total / len(chain.layers), by_layer, converged, (*chain.names,), (*notes,))


def check_options(k: int | None, method: str) -> None:
    if k is not None and (not isinstance(k, int | np.integer) or k < 1):
        raise UsageError(f"k must be a positive integer, or None for all exponents, not {k!r}.")
    if method not in ("auto", "qr", "finite_depth"):
        raise UsageError(f"method must be 'auto', 'qr' or 'finite_depth', not {method!r}.")


def choose_method(method: Method, depth: int) -> Method:
    if method != "auto":
        return method
    return "qr" if depth >= QR_FROM_DEPTH else "finite_depth"


def resolve_options(chain: LayerChain, k: int | None, method: Method) -> tuple[int, Method, list[str]]:
    """The number of exponents and the method for this chain, and the notes that go with them."""
    size = chain.start[0].numel()
    k = size if k is None else int(k)
    if k > size:
        raise UsageError(f"k={k}, but the first state has only {size} dimensions. Pass k=None for all exponents.")
    notes = list(chain.notes)
    if k > 1 and (dtype := _precision(chain, k)) != torch.float64:
        notes.append(f"The model can run only in {dtype}, so a direction that shrinks to rounding error reads as −∞.")
    return k, choose_method(method, len(chain.layers)), notes


@contextmanager
def measuring(network: Network, x: Tensor) -> Iterator[None]:
    """Evaluation mode and differentiable kernels for every module of the network, all undone afterwards."""
    if isinstance(network, list | tuple):
        members = list(network)
    else:  # A module, a method of one, or an object that holds one.
        members = [network, getattr(network, "__self__", None), *getattr(network, "__dict__", {}).values()]
    modules = nn.ModuleList(dict.fromkeys(member for member in members if isinstance(member, nn.Module)))
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(x.device.type, enabled=False),
        same_noise(x),
        untouched(modules),
        differentiable(modules or None),
    ):
        yield


def chain_for(network: Network, x: Tensor) -> LayerChain:
    """The chain of x. A model's single input is doubled, since the batch axis is told from others by its two rows."""
    alone = len(x) == 1 and not isinstance(network, list | tuple)
    return layer_chain(network, torch.cat([x, x]) if alone else x)


def random_block(rows: range, seed: int, device: torch.device, p: int, size: int) -> Tensor:
    """Random vectors ``(len(rows), p, size)`` that depend only on the seed, their row's index and their own."""
    block = np.empty((p, len(rows), size))
    for index, vectors in enumerate(block):
        bits = np.random.PCG64([seed, index])
        bits.advance(rows.start * size)  # A uniform number takes exactly one step.
        np.random.Generator(bits).random(out=vectors)
    return torch.from_numpy(block).sub_(0.5).transpose(0, 1).contiguous().to(device)


def _precision(chain: LayerChain, k: int) -> torch.dtype:
    if not chain.castable:
        return chain.start.dtype
    if not has_float64(chain.start.device):
        return torch.float32
    double = k > 1 or any(tensor.dtype == torch.float64 for tensor in (chain.start, *chain.weights))
    return torch.float64 if double else torch.float32


def _growth(chain: LayerChain, k: int, method: str, seed: int, offset: int) -> list[Tensor]:
    size, dtype = chain.start[0].numel(), _precision(chain, k)
    draw = partial(random_block, range(offset, offset + len(chain.start)), seed, float64_device(chain.start.device))
    # Through plain dense layers none of the user's code runs, so the write guard would only slow each operation.
    plain = type(chain.start) is Tensor and chain.start.ndim == 2 and all(map(as_dense, chain.layers))
    with unrecorded() if plain else nullcontext():
        if method == "qr":
            total, by_layer, converged = qr_growth(jacobians(chain, dtype), draw(k, size))
        else:
            total, by_layer, converged = singular_growth(list(jacobians(chain, dtype)), size, k, draw)
    return [nn.functional.pad(total, (0, k - total.shape[1]), value=-torch.inf), by_layer, converged]
