"""A loss's terms as the bands read them, and their predictions at the start of the run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lfp_lightning.callbacks.comparison import coordinates
from lfp_lightning.measure.spectra.neighbours import interpolate
from lfp_lightning.measure.spectra.spectrum import as_rows
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.term import Term

MOST_COORDINATES = 4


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


def term_errors(
    term: Term,
    axes: int | Sequence[int] | None = None,
    like: TermErrors | None = None,
    start: Start | None = None,
) -> tuple[TermErrors, Start | None]:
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
