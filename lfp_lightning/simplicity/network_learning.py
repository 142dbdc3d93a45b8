"""Three ways to get networks that fit a sample: draw them, move them along a Markov chain, or train them.

A network fits if each of its outputs on the inputs x ``(s, d)`` lies within the tolerance of the target y, which has
shape ``(s, outputs)`` or ``(s,)``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.simplicity.networks import NetworkPrior, Networks, Seed, as_generator
from lfp_lightning.simplicity.search import Fits, SearchExhausted, check_budget, progress_bar, search

_BATCH_NUMBERS = 2**21
_STEPS_PER_LEVEL = 20
_WANTED_ACCEPTANCE = 0.35


@dataclass(frozen=True)
class Chains:
    """The ends of Markov chains.

    Attributes:
        candidates: One network per chain.
        acceptance_rate: The share of proposed moves that were kept, at the last tolerance.
        fit_probability: An estimate of the chance that a network drawn from the prior fits to that tolerance.
    """

    candidates: Networks
    acceptance_rate: float
    fit_probability: float


def fit_networks(
    prior: NetworkPrior,
    x: Tensor,
    y: Tensor,
    tolerance: float,
    count: int = 1,
    *,
    max_attempts: int = 10**7,
    seed: Seed = 0,
    progress: bool = True,
) -> Fits[Networks]:
    """The naive algorithm: draw networks from the prior, thousands at a time, until ``count`` fit.

    Args:
        prior: The distribution that networks are drawn from.
        x: Inputs of shape ``(s, d)``.
        y: Their targets, one row each.
        tolerance: The largest misfit at which a network fits.
        seed: An integer or a generator.
        progress: Show a bar once the work has taken a second.

    Returns:
        The networks that fit, and the draws that each took.

    Raises:
        SearchExhausted: After ``max_attempts`` networks, with the acceptance rate and the fits so far.

    Example:
        >>> x, y = torch.eye(3)[:2], torch.tensor([0.5, -0.5])
        >>> fits = fit_networks(NetworkPrior([3, 3, 1]), x, y, tolerance=0.2, count=10)
        >>> bool((fits.candidates(x)[..., 0] - y).abs().max() <= 0.2)
        True
    """
    y, generator = _targets(prior, x, y, tolerance), as_generator(seed, x.device)

    def draw(batch: int) -> tuple[Networks, np.ndarray]:
        networks = prior.sample(batch, seed=generator, dtype=y.dtype)
        indices = (_misfit(networks(x), y) <= tolerance).nonzero()[:, 0]
        return networks[indices], indices.cpu().numpy()

    def join(parts: Sequence[Networks], first: int) -> Networks:
        return Networks(prior, torch.cat([part.parameters for part in parts])[:first])

    return search(
        draw,
        join,
        count=count,
        max_attempts=max_attempts,
        largest_batch=max(1, _BATCH_NUMBERS // max(sum(prior.layer_sizes), len(x) * max(prior.widths))),
        progress=progress,
        remedy="Raise max_attempts or the tolerance, or use fit_by_markov_chain, which reaches far rarer fits.",
    )


def fit_by_markov_chain(
    prior: NetworkPrior,
    x: Tensor,
    y: Tensor,
    tolerance: float,
    count: int = 1000,
    *,
    steps: int = 500,
    max_attempts: int = 10**7,
    seed: Seed = 0,
    progress: bool = True,
) -> Chains:
    """Sample the networks of :func:`fit_networks` by the move W′ = √(1 − β²) W + β G, kept whenever it still fits.

    The ``count`` chains start from the prior with a wide tolerance. It is narrowed to their median misfit again and
    again, and each time the worse half restarts from the better. At the wanted tolerance they take ``steps`` moves to
    part from each other. β adapts so that about a third of the moves are kept. Use hundreds of chains at least.

    Args:
        prior: The distribution that networks are drawn from.
        x: Inputs of shape ``(s, d)``.
        y: Their targets, one row each.
        tolerance: The largest misfit at which a network fits.
        seed: An integer or a generator.
        progress: Show a bar once the work has taken a second.

    Returns:
        The chains' last networks, and an estimate of the chance that a drawn network fits.

    Raises:
        SearchExhausted: If ``max_attempts`` proposals, over all chains, do not narrow the tolerance far enough.
    """
    check_budget(count, max_attempts)
    if count < 2 or steps < 1:
        raise UsageError(f"At least 2 chains and 1 step are needed, not {count} and {steps}.")
    y, generator = _targets(prior, x, y, tolerance), as_generator(seed, x.device)
    parameters = prior.sample(count, seed=generator, dtype=y.dtype).parameters
    misfit = _misfit(Networks(prior, parameters)(x), y)
    beta, probability, level, attempts, rate = 0.5, 1.0, math.inf, count, 0.0
    with progress_bar(max_attempts + count * steps, "moves", progress) as bar:
        while level > tolerance:
            if attempts > max_attempts:
                raise SearchExhausted(
                    f"Gave up after {attempts:,} attempts at a tolerance of {level:.3g}, short of {tolerance:g}, with "
                    f"an acceptance rate of {rate:.2g}. Raise max_attempts or the tolerance, if such networks exist.",
                    Chains(Networks(prior, parameters), rate, probability),
                )
            level = max(tolerance, _next_level(misfit))
            inside = (misfit <= level).nonzero()[:, 0]
            probability *= len(inside) / count
            shuffled = inside[torch.randperm(len(inside), generator=generator, device=generator.device)]
            restart = shuffled[torch.arange(count, device=x.device) % len(inside)]
            parameters, misfit = parameters[restart], misfit[restart]
            moves, rate = _STEPS_PER_LEVEL if level > tolerance else steps, 0.0
            for _ in range(moves):
                noise = prior.sample(count, seed=generator, dtype=y.dtype).parameters
                proposal = noise.mul_(beta).add_(parameters, alpha=math.sqrt(1 - beta**2))
                proposed_misfit = _misfit(Networks(prior, proposal)(x), y)
                kept = proposed_misfit <= level
                parameters[kept], misfit[kept] = proposal[kept], proposed_misfit[kept]
                share = kept.double().mean().item()
                beta, rate = min(1.0, beta * math.exp(share - _WANTED_ACCEPTANCE)), rate + share / moves
                bar.set_postfix_str(f"tolerance {level:.3g}", refresh=False)
                bar.update(count)
            attempts += moves * count
    return Chains(Networks(prior, parameters), rate, probability)


def fit_by_descent(
    networks: Networks,
    x: Tensor,
    y: Tensor,
    tolerance: float,
    *,
    lr: float,
    max_steps: int = 1000,
    batch_size: int | None = None,
    last_layer_only: bool = False,
    seed: Seed = 0,
    progress: bool = True,
) -> Networks:
    """Train each network on Σ‖f − y‖²/2s, stop it as soon as it fits, and return those that did so in ``max_steps``.

    The steps act on the unscaled parameters, as the tangent kernel assumes. With a ``batch_size`` each network draws
    its own batches; by default the descent is full-batch.

    Args:
        networks: Where descent starts.
        x: Inputs of shape ``(s, d)``.
        y: Their targets, one row each.
        tolerance: The largest misfit at which a network fits.
        lr: The learning rate.
        last_layer_only: Train the readout alone.
        seed: An integer or a generator.
        progress: Show a bar once the work has taken a second.
    """
    y = _targets(networks.prior, x, y, tolerance).to(networks.parameters)
    generator = as_generator(seed, y.device)
    parameters = networks.parameters.detach().clone()
    first = parameters.shape[1] - networks.prior.layer_sizes[-1] if last_layer_only else 0
    fitted = torch.zeros(len(networks), dtype=torch.bool, device=y.device)
    active = torch.arange(len(networks), device=y.device)
    with progress_bar(max_steps, "steps", progress) as bar, torch.enable_grad():
        for step in range(max_steps + 1):
            current = parameters[active].requires_grad_()
            output = Networks(networks.prior, current)(x)
            misfit = _misfit(output.detach(), y)
            fitted[active] = misfit <= tolerance
            going = (misfit > tolerance) & misfit.isfinite()
            if step == max_steps or not going.any():
                break
            losses = (output - y).square().sum(2) / 2
            if batch_size is not None:
                order = torch.rand(losses.shape, generator=generator, device=y.device).argsort(1)
                losses = losses.gather(1, order[:, :batch_size])
            (gradient,) = torch.autograd.grad(losses.mean(1).sum(), current)
            active = active[going]
            parameters[active, first:] -= lr * gradient[going, first:]
            bar.update()
    return Networks(networks.prior, parameters[fitted])


def _targets(prior: NetworkPrior, x: Tensor, y: Tensor, tolerance: float) -> Tensor:
    if not tolerance > 0:
        raise UsageError(f"tolerance must be positive, since an exact fit has probability zero; it is {tolerance}.")
    if not len(x) or len(y) != len(x) or y.numel() != len(x) * prior.widths[-1]:
        raise UsageError(
            f"y must have shape ({len(x)}, {prior.widths[-1]}), and not be empty; it has {tuple(y.shape)}."
        )
    if not (x.isfinite().all() and y.isfinite().all()):
        raise UsageError("x or y holds NaN or infinite values, which no network fits. Remove those rows.")
    return y.reshape(len(x), -1).to(x.device, torch.promote_types(x.dtype, torch.float32))


def _misfit(output: Tensor, y: Tensor) -> Tensor:
    return (output - y).abs().amax((1, 2)).nan_to_num(nan=math.inf, posinf=math.inf)


def _next_level(misfit: Tensor) -> float:
    """The next tolerance: the median misfit, or the value below where dead or saturated networks tie for the worst."""
    median, better = misfit.median(), misfit[misfit < misfit.max()]
    return (median.minimum(better.max()) if len(better) else median).item()
