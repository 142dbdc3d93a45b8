"""From a training step's terms and its optimizer to the band errors that the present kernel leads to."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import NODE_OUTPUTS
from lfp_lightning.core.structures import plain
from lfp_lightning.forecasting import corrections
from lfp_lightning.forecasting.curves import Curves, log_of
from lfp_lightning.forecasting.dynamics import LinearDynamics
from lfp_lightning.forecasting.forecaster import KernelCurves
from lfp_lightning.forecasting.gauss_newton import WhitenedTerm
from lfp_lightning.forecasting.kernel import PreconditionedKernel
from lfp_lightning.forecasting.rates import Rates
from lfp_lightning.forecasting.update_rule import UpdateRule
from lfp_lightning.measure.spectra.bands import Bands
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term, join

_MOST_PREDICTIONS = 1 << 20  # 64 float64 vectors of this size take 0.5 GB
_MOST_ACTIVATIONS = 1 << 28
_RESIDUALS_AT_ONCE = 16
_LEAST_SHARE = 0.1  # of its present value, below which the probability of a right class is not forecast to fall
_RESHAPES: tuple[str, ...] = (
    "ViewBackward",
    "UnsafeView",
    "ReshapeAlias",
    "Alias",
    "Clone",
    "Squeeze",
    "Unsqueeze",
    "ToCopy",
)
_RESHAPES += ("AddBackward",)  # a residual with its forcing added back
_FREE = ("ViewBackward", "UnsafeView", "TBackward", "Transpose", "Permute", "Expand")


def mean_loss(losses: Sequence[Tensor], terms: Sequence[Term]) -> Tensor:
    """The mean of some batches' losses, each weighted by the rows of its main term."""
    rows = [len(term.target) for term in terms]
    return torch.stack([loss.reshape(()) * (count / sum(rows)) for loss, count in zip(losses, rows, strict=True)]).sum()


def residual_of(term: Term) -> Tensor:
    """link(prediction) − target, in float64 on the CPU."""
    values, target = term.values()
    return values - target


class LinearisedTraining:
    """Training on some batches, with the network taken as linear in its weights from here on.

    Args:
        batches: The training step on each, with its graph. All the graphs are kept.
        rule: The optimizer's.
        gigabytes: The memory that it may take.

    Raises:
        NotApplicableError: If that would take too much memory, or the derivatives cannot be taken.
    """

    def __init__(self, batches: Iterable[Step], rule: UpdateRule, gigabytes: float = 1) -> None:
        kept = _within_memory(batches, gigabytes)
        mains = [batch.terms[0] for batch in kept]
        with torch.enable_grad():
            self._loss = mean_loss([batch.loss for batch in kept if batch.loss is not None], mains)
        whitened, self._is_main = [], []
        for term, gradient in _gradients(self._loss, [term for batch in kept for term in batch.terms]):
            residual = residual_of(term).to(torch.promote_types(gradient.dtype, torch.float32)).to(gradient.device)
            whitened.append(WhitenedTerm(term.prediction, residual, gradient, term.link, term.class_axis or 0))
            self._is_main.append(any(term is main for main in mains))
        self._rule, self.kernel = rule, PreconditionedKernel(whitened, rule)
        values, self._target = join([term.map(Tensor.detach) for term in mains]).values()
        self._residual, self._places, self._link = values - self._target, _places(mains), mains[0].link

    def curves(
        self, bands: Bands, steps: Tensor, rates: Rates, motion: corrections.Motion, *, noisy: bool
    ) -> KernelCurves:
        """The errors at ``steps``, from the present one on. The last column is the root of loss / present loss.

        Args:
            bands: Those of the main term.
            steps: (S,).
            rates: The learning rates from now on.
            motion: How far the kernel has been moving.
            noisy: Whether the real updates stray from those of the whole probe, as on mini-batches.
        """
        dynamics, momentum = LinearDynamics(self.kernel, self._loss), self._rule.momentum
        growth = corrections.GROWTH_UNDER_ADAM if momentum is None else corrections.GROWTH_UNDER_SGD
        times = rates.clock(steps, motion.kernel * growth)
        if momentum is not None and motion.still:
            changes = dynamics.descend(momentum, rates, steps.tolist())
        else:
            changes = dynamics.flow(times, rates.clock(steps))
        errors = torch.cat(
            [self._errors(bands, islice(changes, len(part))) for part in steps.split(_RESIDUALS_AT_ONCE)]
        )
        settled = None
        if noisy:
            moment = corrections.NOISE_STEPS * rates.values[:1]
            settled = log_of(self._errors(bands, dynamics.flow(moment, moment))[0])
        certain = dynamics.resolves(times) & (momentum is not None and not noisy)
        return KernelCurves(
            Curves(steps, log_of(errors)), motion, settled, torch.where(certain, motion.overall, 1.0)[:, None]
        )

    def _errors(self, bands: Bands, changes: Iterable[Tensor]) -> Tensor:
        start, residuals, losses = self.kernel.residual, [], []
        # The loss is taken as homogeneous in the residual: of degree 2 for a squared error, and 1 for an absolute one.
        degree = float((start.square().sum() / abs(float(self._loss.detach()) or 1)).clamp(0.5, 2))
        for change in changes:
            parts = self.kernel.residual_changes(change)
            mains = torch.cat([part.flatten() for part, main in zip(parts, self._is_main, strict=True) if main])
            residual = self._residual + torch.cat([start.new_zeros(1), mains.cpu().double()])[self._places]
            residuals.append(residual)
            if self._link != "identity":
                losses.append(self._divergence(residual) / self._divergence(self._residual))
            else:
                losses.append(((start + change).norm() / start.norm()) ** degree)
        errors = torch.cat([bands.errors(torch.stack(residuals)), torch.stack(losses).sqrt()[:, None]], dim=1)
        # A descent that diverges overflows. Only a band in which the target has nothing may be NaN.
        present = torch.cat([bands.present, torch.tensor([True])])
        return errors.nan_to_num(1e30).clamp_max(1e30).where(present, torch.nan)

    def _divergence(self, residual: Tensor) -> Tensor:
        """The cross-entropy beyond the targets' entropy, of probabilities that differ from them by ``residual``."""
        sides = [(self._target, residual, self._residual)]
        sides += [(1 - self._target, -residual, -self._residual)] * (self._link == "sigmoid")
        # A probability that is moved along a straight line can leave (0, 1].
        moved = [(y, (y + r).clamp(_LEAST_SHARE * (y + now) + 1e-12, torch.ones_like(y))) for y, r, now in sides]
        return torch.stack([torch.xlogy(y, y / p).sum() for y, p in moved]).sum().clamp_min(0)


def _gradients(loss: Tensor, terms: Sequence[Term]) -> Iterator[tuple[Term, Tensor]]:
    """Each term with the loss's gradient at its prediction. Terms that share a prediction count as one."""
    # A prediction may be a reshaped copy of what the loss saw, and then the gradient arrives further down.
    chains = [list(_reshaped_from(term.prediction)) for term in terms]
    edges = list(dict.fromkeys(edge for chain in chains for edge in chain))
    found = dict(zip(edges, torch.autograd.grad(loss, edges, retain_graph=True, allow_unused=True), strict=True))
    taken = set()
    for term, chain in zip(terms, chains, strict=True):
        edge = next((edge for edge in chain if found[edge] is not None), None)
        if edge is None or found[edge].is_complex():
            raise NotApplicableError("the term that is read is not the tensor that the loss was given")
        if edge not in taken:
            taken.add(edge)
            yield term, plain(found[edge]).reshape(term.prediction.shape)


def _reshaped_from(tensor: Tensor) -> Iterator[GradientEdge]:
    node, index = get_gradient_edge(tensor)[:2]
    yield GradientEdge(node, index)
    while node.name().startswith(_RESHAPES) and (earlier := node.next_functions[0])[0] is not None:
        node = earlier[0]
        yield GradientEdge(node, earlier[1])


def _within_memory(batches: Iterable[Step], gigabytes: float) -> list[Step]:
    kept, predictions, activations = [], 0, 0
    for batch in batches:
        if batch.loss is None or not batch.terms:
            raise NotApplicableError("the training step gave no loss whose terms are known")
        predictions += sum(term.prediction.numel() for term in batch.terms)
        activations += _graph_size(batch.loss)
        if max(predictions / _MOST_PREDICTIONS, activations / _MOST_ACTIVATIONS) > gigabytes:
            raise NotApplicableError(f"the kernel would need over {gigabytes:g} GB. Lower probe_size to use it")
        kept.append(batch)
    return kept


def _graph_size(loss: Tensor) -> int:
    """How many values the operations behind ``loss`` gave, which bounds what its graph holds."""
    pending, seen, size = [loss.grad_fn], set(), 0
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if not node.name().startswith(_FREE):
                size += sum(math.prod(output.shape) for output in NODE_OUTPUTS.of(node))
    return size


def _places(terms: Sequence[Term]) -> Tensor:
    """For each element of the joined term, its place from 1 among the batches' predictions, or 0 for padding."""
    sizes = [term.prediction.numel() for term in terms]
    numbers = torch.arange(1, sum(sizes) + 1).split(sizes)
    on_cpu = [replace(term, inputs=None).map(lambda tensor: tensor.detach().cpu()) for term in terms]
    numbered = [
        replace(term, prediction=part.view(term.prediction.shape), link="identity")
        for term, part in zip(on_cpu, numbers, strict=True)
    ]
    return join(numbered).prediction
