"""Telling a loss's terms from other candidates, by the loss's own gradient."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.structures import plain
from lfp_lightning.observing.declaring import Declaration, Link
from lfp_lightning.observing.finding import Candidate, Key
from lfp_lightning.observing.term import Term

# The share of gradient × residual that may have the wrong sign, which leaves room for rounding alone.
_DISAGREEMENT = 1e-3


@dataclass(frozen=True)
class Verdict:
    """What the gradient showed of a term in one batch. It is kept for later readings, which take no gradient."""

    mask: Tensor | None
    link: Link
    class_axis: int | None


def check(loss: Tensor | None, found: dict[Key, Candidate]) -> dict[Key, Verdict]:
    """The candidates that are terms: the loss must pull each element towards its target, or not depend on it."""
    wanted = {key: c.witness for key, c in found.items() if c.witness.requires_grad}
    gradients = {}
    if wanted and loss is not None and loss.requires_grad:
        parts = torch.autograd.grad(
            loss, [*wanted.values()], torch.ones_like(loss), allow_unused=True, retain_graph=True
        )
        gradients = dict(zip(wanted, parts, strict=True))
    verdicts = {key: _verdict(candidate, gradients.get(key)) for key, candidate in found.items()}
    passed = {key: verdict for key, verdict in verdicts.items() if verdict is not None}
    # A bare difference of one sign may be a constant that was added to the loss.
    doubtful = [key for key in passed if found[key].bare and len(found[key].witness.sign().unique()) == 1]
    return passed if len(doubtful) == len(passed) else {key: passed[key] for key in passed if key not in doubtful}


@torch.no_grad()
def _verdict(candidate: Candidate, gradient: Tensor | None) -> Verdict | None:
    term, declared = candidate.term, isinstance(candidate.origin, Declaration)
    if gradient is None or not gradient.any():
        return Verdict(term.mask, term.link, term.class_axis) if declared or gradient is not None else None
    gradient = plain(gradient)
    gradient = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(term.prediction.shape)
    if term.has_labels:
        return _label_verdict(term, gradient, declared)
    if getattr(candidate.origin, "kind", None) == "difference":
        result = plain(candidate.witness)
        residuals = {term.link: (torch.view_as_real(result) if result.is_complex() else result).view_as(gradient)}
    else:
        residuals = {link: _residual(term, link) for link in _links(candidate, gradient)}
    for link, residual in residuals.items():
        work = (gradient * residual).nan_to_num(0.0)
        is_divergence = getattr(candidate.origin, "function", None) is F.kl_div
        if is_divergence or -work.clamp(max=0).sum() <= _DISAGREEMENT * work.abs().sum():
            counts = (
                (gradient.nan_to_num(0.0) != 0) | (residual.abs() <= _rounding(term, link))
            ) & term.target.isfinite()
            if link == "softmax":
                counts = counts.any(term.class_axis or -1, keepdim=True).expand_as(counts)
            axis = term.class_axis if link == term.link else term.prediction.ndim - 1
            return Verdict(counts if term.mask is None else term.mask, link, axis)
    # A declared target need not be what the loss compares: it may be a PINN's exact solution.
    return Verdict(term.mask, term.link, term.class_axis) if declared else None


def _rounding(term: Term, link: Link) -> float:
    """A residual so small that its gradient may be exactly zero although the element counts."""
    return 0.0 if link == "identity" else torch.finfo(term.prediction.dtype).eps


def _links(candidate: Candidate, gradient: Tensor) -> list[Link]:
    term = candidate.term
    if not isinstance(candidate.origin, Declaration) or candidate.origin.link is not None:
        return [term.link]
    if term.target.min() < 0 or term.target.max() > 1:
        return ["identity"]
    sums_to_zero = gradient.ndim > 1 and gradient.sum(-1).abs().max() <= 1e-3 * gradient.abs().max()
    return ["identity", "softmax" if sums_to_zero else "sigmoid"]


def _residual(term: Term, link: Link) -> Tensor:
    if link == "softmax":
        return term.prediction.softmax(term.class_axis or -1) - term.target
    return (term.prediction.sigmoid() if link == "sigmoid" else term.prediction) - term.target.to(term.prediction)


def _label_verdict(term: Term, gradient: Tensor, declared: bool) -> Verdict | None:
    """No one-hot target is built: a language model's would take gigabytes."""
    axis = term.class_axis or 0
    at_label = term.target.unsqueeze(axis)
    pull = gradient.gather(axis, at_label).squeeze(axis)
    if pull.sum() > 0 and not declared:
        return None  # the loss pushes the label's probability down, as an adversary's does
    own = term.prediction.gather(axis, at_label).squeeze(axis)
    doubt = 1 - own if term.link == "identity" else term.prediction.logsumexp(axis) - own
    counts = (pull != 0) | (doubt <= _rounding(term, "softmax"))
    return Verdict(counts if term.mask is None else counts & term.mask, term.link, term.class_axis)
