"""From a replayed step to its terms, with the elements that count in that very step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import plain
from lfp_lightning.observing.comparisons import Comparison
from lfp_lightning.observing.declaring import Declaration, Link
from lfp_lightning.observing.finding import Key, Recipe, find_recipes, judged, valid_labels
from lfp_lightning.observing.parts import parts_of, shares_of
from lfp_lightning.observing.replaying import Replay
from lfp_lightning.observing.reshaping import restored
from lfp_lightning.observing.tape import Operation, Tail, Value, below
from lfp_lightning.observing.term import Term, term_from_shapes
from lfp_lightning.observing.trials import Trial, linked, real

_SIMILARITIES = {"matmul", "mm", "bmm", "einsum", "cosine_similarity", "cdist"}
_LINKS: dict[str, Link] = {"sigmoid": "sigmoid", "softmax": "softmax"}


@dataclass(frozen=True, eq=False)
class Found:
    """A term in one replay.

    Attributes:
        source: The value that its prediction is, or was made of.
        result: The value in which that met the target. For a declared term, the prediction itself.
        parts: The parts of the loss that it explains.
        reads: What its prediction stands for, such as "the median", where that is not just the target.
    """

    key: Key
    term: Term
    source: Value
    result: Value
    parts: tuple[Value, ...]
    reads: str | None = None

    @property
    def operation(self) -> Operation | None:
        """The operation that compares the prediction with the target; None for a declared term."""
        return None if self.key[0] == "declared" else self.result.operation


class TermReader:
    """Reads the terms of one step's replays. It searches once for each way that the step takes through its source."""

    def __init__(self) -> None:
        self._recipes: dict[tuple[object, ...], list[Recipe]] = {}
        self._declared: dict[int, Recipe] = {}

    def __call__(self, run: Replay) -> list[Found]:
        """The terms of a replay: those that the step declared, and then those that its loss compares."""
        with torch.enable_grad():
            found = [self._declared_term(run, index, one) for index, one in enumerate(run.declarations)]
            if (tail := run.tail) is None:
                return found
            if (recipes := self._recipes.get(signature := (len(found), *tail.signature))) is None:
                recipes = find_recipes(tail, run.recorder, [one.source for one in found])
                if recipes or found:  # Otherwise this batch may have had nothing to compare.
                    self._recipes[signature] = recipes
            return [*found, *(one for recipe in recipes for one in _cooked(recipe, tail, run))]

    def _declared_term(self, run: Replay, index: int, declaration: Declaration) -> Found:
        term, value, tail = _as_declared(declaration), run.recorder.tape.value(declaration.prediction), run.tail
        parts: tuple[Value, ...] = ()
        if tail is not None and value in tail.values and not value.tensor.is_complex():
            above = {value, *tail.above([value])}
            parts = tuple(part for part in parts_of(tail) if part in above)
            target = term.target if term.has_labels else term.target.to(term.prediction.dtype)
            form, axis = "labels" if term.has_labels else "pair", term.class_axis or -1
            comparison = Comparison(form, value, value, target, term.prediction, target, value, (), axis)  # type: ignore[arg-type]
            trial = Trial(tail, value, ())
            if index not in self._declared and (recipe := judged(trial, Recipe(0, 0, "real", -1, (), ()), comparison)):
                self._declared[index] = recipe
            # A declared target need not be what the loss compares: it may be a PINN's exact solution.
            if (recipe := self._declared.get(index)) is not None:
                if declaration.link is None and not term.has_labels and recipe.scale in _LINKS:
                    term = replace(term, link=_LINKS[recipe.scale], class_axis=recipe.axis % term.prediction.ndim)
                if term.mask is None and recipe.masking != "nothing":
                    term = replace(term, mask=_counted(trial, recipe, comparison).to(target.device))
        if not term.has_labels and term.mask is None and not term.target.isfinite().all():
            term = replace(term, mask=term.target.isfinite())
        return Found(("declared", index), term, value, value, parts)


def shares(run: Replay, found: list[Found]) -> tuple[dict[Key, float], float]:
    """Each term's share of the loss, and the share that is explained: by them, or as a penalty on the weights."""
    if run.tail is None:
        return {}, 1.0
    parts = parts_of(run.tail)
    sizes = dict(zip(parts, shares_of(run.tail, parts), strict=True))
    known = {part for one in found for part in one.parts}
    explained = sum(size for part, size in sizes.items() if part in known or part.kind == "weights")
    return {one.key: sum(sizes[part] for part in set(one.parts)) for one in found}, explained


def _cooked(recipe: Recipe, tail: Tail, run: Replay) -> Iterator[Found]:
    if (comparison := recipe.comparison(tail, run.recorder)) is None:
        return
    prediction, target, scale, axis = comparison.prediction, comparison.target, recipe.scale, recipe.axis
    mask = None
    if recipe.masking == "anything":
        mask = _counted(recipe.trial(tail, comparison), recipe, comparison).to(target.device)
    if comparison.form == "labels":
        assert comparison.result.operation is not None
        target, valid = valid_labels(comparison)
        ignored = comparison.result.operation.kwargs.get("ignore_index", -100)
        mask = valid & (comparison.target != ignored if mask is None else mask)
    else:
        if scale in ("exp", "direction"):
            prediction = linked(prediction, scale, axis)
            target = F.normalize(target, dim=axis) if scale == "direction" else target
        if target.requires_grad:  # Both sides are learned, and only their difference is asked to vanish.
            prediction, target = prediction - target, torch.zeros_like(target)
        prediction, target = real(prediction), real(target)
        if not (finite := target.isfinite()).all():
            mask = finite if mask is None else mask & finite
    class_axis = axis % prediction.ndim if scale == "softmax" else None
    class_axis = min(1, prediction.ndim - 1) if scale in ("sigmoid", "probability") else class_axis
    term = Term("", prediction, target, mask, None, _LINKS.get(scale, "identity"), class_axis)
    if recipe.median is not None:
        term = term.map(lambda tensor: tensor.select(*recipe.median))  # type: ignore[misc]
        term = term.map(lambda tensor: tensor[:, None]) if term.target.ndim == 1 else term
    elif comparison.form != "likelihood":
        term = restored(term, comparison.source, run.recorder)
    parts = tuple(tail.values[at] for at in recipe.parts)
    yield Found(recipe.key, term, comparison.source, comparison.result, parts, _reads(recipe, comparison))


def _counted(trial: Trial, recipe: Recipe, comparison: Comparison) -> Tensor:
    """The elements of the target that the step's masks and weights leave in the loss."""
    with borrowed_randomness():
        if comparison.form == "labels":
            labels = valid_labels(comparison)[0].cpu()
            return trial.label_pull(labels, recipe.axis, choosing=True) != 0
        goal, shape = comparison.goal.cpu(), real(comparison.target).shape
        if comparison.form == "likelihood":
            return trial.counted(goal).reshape(*goal.shape, *[1] * (len(shape) - goal.ndim)).expand(shape)
        counted = trial.counted(trial.point(goal, recipe.scale)).reshape(shape)
    return counted.any(recipe.axis, keepdim=True).expand(shape) if recipe.scale in ("softmax", "direction") else counted


def _reads(recipe: Recipe, comparison: Comparison) -> str | None:
    if not recipe.is_quantile:
        return "a prediction that the loss skews to one side"
    if recipe.median is not None or len(recipe.parts) > len(set(recipe.parts)) or recipe.level != 0.5:
        return "the median" if recipe.level == 0.5 else f"the {100 * recipe.level:g}% quantile"
    if comparison.form == "likelihood" or recipe.scale in ("exp", "positive"):
        return "the mean"
    if recipe.scale == "direction":
        return "the direction"
    if recipe.scale == "softmax":
        products = (value for value in below([comparison.source]) if value.name in _SIMILARITIES)
        return PAIRS if any(len(value.learned_operands) > 1 for value in products) else None
    return None


PAIRS = "the match of each pair within its batch"


def _as_declared(declaration: Declaration) -> Term:
    prediction, target = plain(declaration.prediction), declaration.target
    if not isinstance(target, Tensor) or target.ndim == 0:
        target = torch.zeros_like(prediction) + (0 if target is None else target)
    try:
        term = term_from_shapes(declaration.name or "", prediction, plain(target).detach(), declaration.link)
        if declaration.mask is not None:
            mask = plain(declaration.mask).bool()
            mask = mask.reshape(*mask.shape, *[1] * (term.target.ndim - mask.ndim))
            term = replace(term, mask=mask.expand_as(term.target))
    except (UsageError, RuntimeError) as error:
        raise UsageError(
            f"observe() cannot compare a prediction of shape {tuple(prediction.shape)} with a target of shape "
            f"{tuple(target.shape)}. Give values in the same shape, or class labels, and a mask like the target."
        ) from error
    return replace(term, inputs=None if declaration.inputs is None else plain(declaration.inputs).detach())
