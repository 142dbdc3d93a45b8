"""Finding the terms of a loss: the comparisons for which trials show that it is least where they agree."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.observing.comparisons import Comparison, comparisons
from lfp_lightning.observing.parts import parts_of, unweighted
from lfp_lightning.observing.recording import Recorder
from lfp_lightning.observing.tape import SUMS, Tail, Value, below
from lfp_lightning.observing.trials import Scale, Trial

Key = tuple[object, int]  # a site, and which of the terms there

_MOST_TRIALS = 64  # that fail, in one part of a loss
_SAME_LEVEL = 0.01


@dataclass(frozen=True)
class Recipe:
    """Where a term lies in any tail with the same signature, and how it is read. Values are given by position.

    Attributes:
        result: The value in which prediction and target meet, and ``choice`` which of its comparisons this is.
        parts: The parts of the loss that the term explains. A trial holds the others still.
        alone: Whether its part stands for the loss in trials, because its weight is zero.
        masking: What can leave an element out: nothing, a label that is ignored, or anything.
        level: The share of the pull that comes from below the target. With ``is_quantile``, that is a quantile.
        median: Of several quantiles along one axis, that axis and the place of the middle one.
    """

    result: int
    choice: int
    scale: Scale
    axis: int
    parts: tuple[int, ...]
    others: tuple[int, ...]
    alone: bool = False
    masking: Literal["nothing", "label", "anything"] = "anything"
    level: float = 0.5
    is_quantile: bool = True
    median: tuple[int, int] | None = None
    key: Key = (None, 0)

    def comparison(self, tail: Tail, recorder: Recorder) -> Comparison | None:
        return next(islice(comparisons(tail.values[self.result], recorder), self.choice, None), None)

    def trial(self, tail: Tail, comparison: Comparison) -> Trial:
        held = {*comparison.given, *(tail.values[at] for at in self.others)}
        return Trial(tail, comparison.varied, held, unweighted(tail.values[self.parts[0]]) if self.alone else None)


def find_recipes(tail: Tail, recorder: Recorder, declared: Sequence[Value] = ()) -> list[Recipe]:
    """The terms of a loss, in the order in which it computes them, besides those whose predictions were declared."""
    parts, places = parts_of(tail), {value: at for at, value in enumerate(tail.values)}
    found: list[tuple[Recipe, Comparison]] = []
    with torch.enable_grad(), borrowed_randomness():
        for part in parts:
            inside, failures = set(below([part])), 0
            known = [*declared, *(one.varied for recipe, one in found if places[part] in recipe.parts)]
            settled = _around(tail, [value for value in known if value in inside])
            for choice, comparison in _candidates(part, recorder):
                if comparison.result in settled or failures > _MOST_TRIALS:
                    continue
                blank = Recipe(places[comparison.result], choice, "real", -1, (places[part],), ())
                if (recipe := _tried(tail, [places[one] for one in parts], blank, comparison)) is None:
                    failures += 1
                    continue
                found.append((recipe, comparison))
                settled |= _around(tail, [comparison.varied])
    return _keyed(_medians(found))


def _around(tail: Tail, predictions: Sequence[Value]) -> set[Value]:
    """The values that led to these predictions, which are the network, and those that follow, which are their terms."""
    return {*below(predictions), *tail.above(predictions)}


def _candidates(part: Value, recorder: Recorder) -> list[tuple[int, Comparison]]:
    """The comparisons in one part of a loss, in the order in which to try them.

    Those nearest to the loss come first. Products come late, since they are more often masks, and targets of zero last,
    since they may hide a real one.
    """

    def rank(candidate: tuple[int, Comparison]) -> int:
        form = candidate[1].form
        if form in ("size", "sum", "pair") and not candidate[1].target.any():
            return 3
        return {"likelihood": 0, "product": 2}.get(form, 1)

    values = reversed(below([part]))
    found = (each for value in values for each in enumerate(comparisons(value, recorder)))
    return sorted((each for each in found if each[1].varied.tensor.numel()), key=rank)  # No point may meet a condition.


def _tried(tail: Tail, parts: Sequence[int], blank: Recipe, comparison: Comparison) -> Recipe | None:
    """The recipe that trials bear out: on its own part of the loss, or else on all that use its prediction."""
    above = set(tail.above([comparison.varied]))
    sharing = tuple(at for at in parts if at in blank.parts or tail.values[at] in above)
    for own in dict.fromkeys([blank.parts, sharing]):
        recipe = replace(blank, parts=own, others=tuple(at for at in parts if at not in own))
        trial = recipe.trial(tail, comparison)
        found = judged(trial, recipe, comparison)
        if found is None and len(parts) > 1 == len(own) and _is_idle(trial, comparison):
            recipe = replace(recipe, alone=True)
            found = judged(recipe.trial(tail, comparison), recipe, comparison)
        if found is not None:
            return found
    return None


def _is_idle(trial: Trial, comparison: Comparison) -> bool:
    return not trial.gradient(torch.full(comparison.varied.tensor.shape, 0.3, device="cpu")).any()


def judged(trial: Trial, recipe: Recipe, comparison: Comparison) -> Recipe | None:
    """``recipe`` with the scale on which the loss pulls the prediction to its target, or None if there is none."""
    goal = comparison.goal.cpu()
    if comparison.form in ("labels", "likelihood"):
        if comparison.form == "likelihood":
            pull = trial.gradient(goal) if comparison.prediction.isfinite().all() else goal.abs()
        else:
            pull = trial.label_pull(valid_labels(comparison)[0].cpu(), comparison.axis)
        if not ((pull <= 0).all() and pull.any()):
            return None
        scale: Scale = "softmax" if comparison.form == "labels" else "real"
        return replace(recipe, scale=scale, axis=comparison.axis, masking=_masking(trial, comparison))
    both_sides = comparison.form == "product" or bool((goal != goal.flatten()[0]).any())
    # An overlap may be written with a difference. It then uses the prediction elsewhere too.
    is_reused = sum(comparison.varied in value.operands for value in trial.path) > 1
    for scale, axis in comparison.scales(is_reused=is_reused):
        if trial.pulls_towards(goal, scale, axis, from_both_sides=both_sides):
            recipe = replace(recipe, scale=scale, axis=axis, masking=_masking(trial, comparison))
            if scale != "real" or goal.is_complex():
                return recipe
            recipe = _with_level(recipe, trial.levels(goal).reshape(comparison.target.shape), comparison.target)
            return recipe if recipe.level == 0.5 or trial.is_linear(goal) else replace(recipe, is_quantile=False)
    return None


def valid_labels(comparison: Comparison) -> tuple[Tensor, Tensor]:
    """The labels, with class 0 for those that name no class, and where they do name one."""
    labels = comparison.target
    valid = (labels >= 0) & (labels < comparison.prediction.shape[comparison.axis])
    return labels.where(valid, 0), valid


def _masking(trial: Trial, comparison: Comparison) -> Literal["nothing", "label", "anything"]:
    """What may keep elements out of a term: nothing, an ignored label, or anything.

    Most losses use nothing but a prediction and a target, and their readings then need no trial.
    """
    for value in trial.path:
        is_own = value.name in SUMS or (value is comparison.result and comparison.form != "product")
        own = comparison.given if is_own else ()
        given = [one for one in value.operands if one.kind == "data" and one.tensor.ndim and one not in own]
        if given or value.name in ("getitem", "setitem", "narrow", "split", "chunk", "triu", "tril", "diagonal"):
            return "anything"
    return "label" if comparison.form == "labels" else "nothing"


def _with_level(recipe: Recipe, levels: Tensor, target: Tensor) -> Recipe:
    """``recipe`` with the quantile that it reads: where an axis holds several, the one nearest to the median."""
    for axis in range(1, levels.ndim):
        along = levels.movedim(axis, 0).flatten(1).nanmedian(1).values
        repeats = torch.equal(target.nan_to_num(), target.narrow(axis, 0, 1).expand_as(target).nan_to_num())
        if repeats and along.max() - along.min() > _SAME_LEVEL:
            place = int((along - 0.5).abs().argmin())
            return replace(recipe, median=(axis, place), level=round(float(along[place]), 3))
    known = levels[levels.isfinite()]
    is_one = len(known) > 0 and known.std(correction=0) < _SAME_LEVEL
    return replace(recipe, level=round(float(known.median()), 3)) if is_one else recipe


def _medians(found: Sequence[tuple[Recipe, Comparison]]) -> Iterator[tuple[Recipe, Comparison]]:
    """The terms, with those that are quantiles of one target merged into the one nearest to the median."""
    if all(recipe.level == 0.5 for recipe, _ in found):
        yield from found
        return
    for recipe, comparison in found:
        family = [one for one, other in found if other is comparison or torch.equal(other.target, comparison.target)]
        if len({one.level for one in family}) == 1:
            yield recipe, comparison
        elif recipe is min(family, key=lambda one: abs(one.level - 0.5)):
            yield replace(recipe, parts=(*recipe.parts, *(at for one in family for at in one.parts))), comparison


def _keyed(found: Iterator[tuple[Recipe, Comparison]]) -> list[Recipe]:
    counts: Counter[object] = Counter()
    keyed = []
    operations = [(one.result.operation, recipe) for recipe, one in found if one.result.operation]
    for operation, recipe in sorted(operations, key=lambda pair: pair[0].order):
        site = (*operation.site[:2], operation.name)
        keyed.append(replace(recipe, key=(site, counts[site])))
        counts[site] += 1
    return keyed
