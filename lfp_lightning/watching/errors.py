"""The one set of errors of a probe: each term's, by band, for every diagnostic that shares it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.measure.spectra.neighbours import interpolate
from lfp_lightning.measure.spectra.spectrum import as_rows
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading

MOST_COORDINATES = 4
_TOKEN_COLUMNS = 4096
Axes = int | Sequence[int] | None


class Start(NamedTuple):
    """A term's residual at step 0, and the coordinates at which it was taken, if it has any."""

    residual: Tensor
    points: Tensor | None

    def at(self, points: Tensor | None, shape: torch.Size) -> Tensor | None:
        """The residual at other ``points``, for a step that draws new ones. None if it cannot be carried over."""
        if points is None or self.points is None or torch.equal(points, self.points):
            return self.residual if self.residual.shape == shape else None
        if points.shape[1] != self.points.shape[1] or self.residual.shape[1:] != shape[1:]:
            return None
        return interpolate(self.points, as_rows(self.residual).T, points).T.reshape(shape)


def has_coordinates(term: Term) -> bool:
    """Whether the term's inputs may be positions, as a coordinate network's or a PINN's are."""
    return term.inputs is not None and term.inputs.is_floating_point() and term.inputs[0].numel() <= MOST_COORDINATES


def holds_tokens(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and len(x.unique()) > 2


def coordinates(term: Term) -> Tensor:
    """The term's inputs as points in space; with none, the rows' numbers.

    Token ids have no order, so each (position, token) gets an axis of its own.
    """
    x = torch.arange(float(len(term.target))) if term.inputs is None else term.inputs
    x = torch.view_as_real(x) if x.is_complex() else x
    if not holds_tokens(x):
        return x
    tokens = x.cpu().reshape(len(x), -1).unique(return_inverse=True)[1]
    columns = (tokens * tokens.shape[1] + torch.arange(tokens.shape[1])).unique(return_inverse=True)[1]
    width = min(int(columns.max()) + 1, _TOKEN_COLUMNS)
    return torch.zeros(len(x), width).scatter_add_(1, columns % width, torch.ones(columns.shape))


class ProbeErrors:
    """The errors of each term of a loss.

    Args:
        terms: The terms at the start, or on resuming.
        axes: The axes of the first term's target along which frequencies lie, if the user named them.
        like: Those of the training points, which fix the grid and the yardstick of held-out coordinates.
        starts: By name, the residuals of the run's first reading.

    Attributes:
        terms: By name, the main one first: the first that has a spectrum, which a boundary of two points has not.
        of: Each one's errors, likewise.
        starts: Those of the terms whose errors are relative to their start.
    """

    def __init__(
        self, terms: Sequence[Term], axes: Axes, like: "ProbeErrors | None", starts: Mapping[str, Start]
    ) -> None:
        found, self.starts = {}, dict(starts)
        for term in terms:
            theirs = like and like.of.get(term.name)
            theirs = theirs if theirs and theirs.target.shape[1:] == term.prediction.shape[1:] else None
            found[term.name], start = _errors(term, axes if term is terms[0] else None, theirs, starts.get(term.name))
            self.starts |= {} if start is None else {term.name: start}
        main = next((term for term in terms if len(found[term.name].bands.present)), terms[0])
        self.terms = {term.name: term.map(Tensor.cpu) for term in (main, *terms)}
        self.of: dict[str, TermErrors] = {name: found[name] for name in self.terms}
        self._values: dict[str, Tensor] = {}
        self._readings: dict[tuple[str, float], Reading] = {}

    def values(self, term: Term) -> Tensor:
        """The present prediction of one of the terms, on its target's scale."""
        if term.name not in self._values:
            self._values[term.name] = term.values()[0]
        return self._values[term.name]

    def reading(self, term: Term, threshold: float) -> Reading:
        """Its present errors. Until :meth:`forget`, whoever asks gets the same numbers."""
        if (key := (term.name, threshold)) not in self._readings:
            self._readings[key] = self.of[term.name](self.values(term), threshold)
        return dict(self._readings[key])

    def forget(self) -> None:
        self._values, self._readings = {}, {}


def _errors(term: Term, axes: Axes, like: TermErrors | None, start: Start | None) -> tuple[TermErrors, Start | None]:
    """The term's errors, and its start where they are relative to that. By default the start is the present."""
    values, target = term.values()
    points = as_rows(term.inputs) if term.inputs is not None and has_coordinates(term) else None
    residual = None if start is None else start.at(points, target.shape)
    mask = term.mask
    if mask is not None and term.has_labels:
        mask = mask.unsqueeze(term.class_axis or 0)
    errors = TermErrors(
        None if term.inputs is None else coordinates(term),
        target,
        values if residual is None else target + residual,
        mask,
        axes=axes,
        class_axis=term.class_axis,
        like=like,
    )
    if not errors.constant:
        return errors, None
    return errors, Start(errors.reference, points) if residual is None else start
